"""Runs the `lockstep` program for one call, and serves it the caller's module meanwhile."""

import importlib.metadata
import json
import os
import shutil
import subprocess
from pathlib import Path

from . import _channel
from ._channel import Message
from ._server import Server

# Of the messages. The program refuses a package with another.
VERSION = 1


class Error(Exception):
    """A call could not be carried out. An export that is not in parity is no error."""


class InputError(Error, ValueError):
    """An option, a file or the model is wrong. The command exits with 2 for these."""


class EnvironmentFailure(Error, RuntimeError):
    """The network, the disk or a runtime failed, or a package is missing. The command exits with 3 for these."""


def find_program() -> str:
    """The one that was installed with this package, or else the one on PATH."""
    for distribution in importlib.metadata.distributions(name="lockstep-onnx", path=[str(Path(__file__).parents[1])]):
        for file in distribution.files or []:
            if file.name in ("lockstep", "lockstep.exe") and Path(file.locate()).is_file():
                return str(file.locate())
    if program := shutil.which("lockstep"):
        return program
    raise EnvironmentFailure("the lockstep program is not installed beside this package, and is not on PATH")


def call(request: Message, live: object) -> Message:
    try:
        # A round trip turns paths into text, and refuses what is no option's value.
        request = json.loads(json.dumps(request | {"version": VERSION}, default=os.fspath, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"an option's value is not text, a path, a finite number, a list or a dict: {error}") from None

    with subprocess.Popen([find_program(), "python-call"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        try:
            result = serve(program, request, Server(live))
        except BaseException:
            # It removes what is unfinished, and ends.
            program.terminate()
            raise
    if result is None:
        raise EnvironmentFailure(f"the lockstep program stopped with status {program.returncode}")
    if "error" in result:
        raise (InputError if result["is_input"] else EnvironmentFailure)(result["error"])
    return result


def serve(program: "subprocess.Popen[bytes]", request: Message, server: Server) -> Message | None:
    """The program's result, or None if it ends without one."""
    if program.stdin is None or program.stdout is None:
        return None
    _channel.send(program.stdin, request, {})
    while (data := _channel.receive(program.stdout)) is not None:
        message = _channel.message_of(data)
        if "call" not in message:
            return message
        _channel.send(program.stdin, *server.serve(data))
    return None
