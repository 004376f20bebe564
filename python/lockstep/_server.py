"""Answers the `lockstep` program's requests for a model's tensors. The program decides what to run, and judges it."""

import itertools
import sys
import traceback
from pathlib import Path
from typing import Any

from ._channel import Message, Tensors, message_of, tensors_of


class Server:
    def __init__(self, live: object = None) -> None:
        """`live` is the caller's own module, if the program was started from Python."""
        self.live = live
        self.loaded: Message | None = None
        self.model: Any = None

    def serve(self, data: bytes) -> tuple[Message, Tensors]:
        try:
            request = message_of(data)
            return getattr(self, request.pop("call"))(request, tensors_of(data))
        # A script may call sys.exit, as argparse does.
        except (Exception, SystemExit) as error:
            return {"exception": describe(error)}, {}

    def load(self, request: Message, _: Tensors) -> tuple[Message, Tensors]:
        # torch is imported only here, so that its absence is reported like any other error.
        from . import _load, _model

        if request != self.loaded:
            self.loaded = self.model = None
            self.model = _model.Model(_load.load(request["source"], self.live), request["threads"])
            self.loaded = request
        return self.model.describe(), {}

    def run(self, request: Message, inputs: Tensors) -> tuple[Message, Tensors]:
        return self.model.run(request, inputs)

    def tables(self, _request: Message, _: Tensors) -> tuple[Message, Tensors]:
        return {}, self.model.tables()

    def weights(self, _request: Message, _: Tensors) -> tuple[Message, Tensors]:
        return {"weights": self.model.weights()}, {}

    def tokenize(self, request: Message, _: Tensors) -> tuple[Message, Tensors]:
        from . import _transformers

        return {"rows": _transformers.tokenize(request)}, {}


def describe(error: BaseException) -> Message:
    shown = traceback.TracebackException.from_exception(error)
    ours = {getattr(module, "__file__", None) for name, module in list(sys.modules.items()) if is_ours(name)}
    frames = [frame for frame in shown.stack if frame.filename not in ours]
    # The frames of torch that lead to the user's code say nothing.
    theirs = itertools.dropwhile(lambda frame: "torch" in Path(frame.filename).parts, frames)
    shown.stack[:] = list(theirs) or frames
    return {
        "summary": f"{type(error).__name__}: {error}",
        "traceback": "".join(shown.format()).rstrip(),
        "types": [kind.__name__ for kind in type(error).__mro__],
    }


def is_ours(module: str) -> bool:
    return module.startswith(f"{__package__}.")
