"""Loads the model that the program names."""

import importlib.util
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from . import _transformers
from ._channel import Message


@dataclass
class Loaded:
    module: Any
    # What transformers did not find in the checkpoint, and what it had no use for.
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)


def load(source: Message, live: object) -> Loaded:
    match source["kind"]:
        case "checkpoint":
            module, found = _transformers.load(source)
            return Loaded(module, missing=sorted(found["missing_keys"]), unexpected=sorted(found["unexpected_keys"]))
        case "program":
            return Loaded(FlatProgram(torch.export.load(source["file"])))
        case "function":
            module = call_function(Path(source["file"]), source["function"])
        case _:
            module = live
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, and is a {type(module).__name__}")
    return Loaded(unwrap(module))


def call_function(file: Path, function: str) -> object:
    """Imports the file as `python FILE` would find its neighbours, but without running its main block."""
    file = file.absolute()
    sys.path[:0] = [str(file.parent), str(Path.cwd())]
    sys.argv = [str(file)]
    # A file in a package may import its siblings relatively.
    root, parts = file.parent, [file.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    sys.path.append(str(root))
    name = ".".join(parts)
    if name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ValueError(f"{file} cannot be imported")
    script = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return getattr(script, function)()


def unwrap(module: Any) -> Any:
    """Without the wrappers that only change how it is trained or how fast it runs."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    if hasattr(module, "_orig_mod"):
        return unwrap(module._orig_mod)
    return _transformers.without_peft_wrapper(module)


class FlatProgram(torch.nn.Module):
    """An exported program that takes its tensors one by one, as an ONNX graph does."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self.program = program.module()
        self.structure = program.call_spec.in_spec
        # An input that was no tensor when it was exported is stored as its value.
        inputs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
        self.names = [argument.name for argument in inputs if not hasattr(argument, "value")]
        self.constants = {place: argument.value for place, argument in enumerate(inputs) if hasattr(argument, "value")}

    def forward(self, *tensors: Any, **named: Any) -> Any:
        values = [*tensors, *(named[name] for name in self.names[len(tensors) :])]
        for place, value in self.constants.items():
            values.insert(place, value)
        arguments, keywords = self.structure.unflatten(values)
        return self.program(*arguments, **keywords)
