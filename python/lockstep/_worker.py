"""The main loop of the Python that the `lockstep` program starts."""

import os
import queue
import signal
import sys
import threading
from typing import IO

from . import _channel
from ._server import Server


def main(requests: IO[bytes]) -> None:
    """`requests` is a copy of standard input."""
    replies = os.fdopen(os.dup(1), "wb")
    # The user's code may print and read, so it gets other streams.
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(2, 1)
    os.dup2(nothing, 0)
    if hasattr(os, "register_at_fork"):
        # A forked process that kept the pipe open would hide this one's death from the program.
        os.register_at_fork(after_in_child=lambda: os.dup2(nothing, replies.fileno()))

    waiting: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=read_until_closed, args=(requests, waiting), daemon=True).start()
    server = Server()
    while True:
        reply = server.serve(waiting.get())
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        _channel.send(replies, *reply)


def read_until_closed(requests: IO[bytes], waiting: "queue.SimpleQueue[bytes]") -> None:
    """On a thread of its own, so that the end of the program is noticed even while the user's code runs."""
    while (data := _channel.receive(requests)) is not None:
        waiting.put(data)
    if sys.platform != "win32":
        # The program made a process group for this process and all that it starts.
        os.killpg(0, signal.SIGKILL)
    os._exit(0)
