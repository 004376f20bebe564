"""Converts PyTorch checkpoints to ONNX, and proves an export against a checkpoint, a module or another export.

Each function takes its command's flags as keywords: `--min-share 0.99` is `min_share=0.99`, a flag that can be
repeated takes a list, and one of NAME=VALUE takes a dict. `texts` is `--text`.
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from . import _command, _live
from ._command import EnvironmentFailure, Error, InputError
from ._report import Report

if TYPE_CHECKING:
    import torch

__all__ = ["EnvironmentFailure", "Error", "InputError", "Report", "compare", "convert", "record", "verify"]

StrPath = str | os.PathLike[str]
Model = Union[StrPath, "torch.nn.Module"]


def convert(model: Model, out: StrPath, **options: Any) -> Report | None:
    """Exports a checkpoint, or a module that has `save_pretrained`, into the folder `out`.

    Returns the report of the check, or None with `no_verify=True`. If the check fails, nothing is written.
    """
    result = _run("convert", model, out, options)
    return None if result["report"] is None else Report(**result["report"])


def verify(model: Model, export: StrPath, **options: Any) -> Report:
    """Holds an export to a module, a checkpoint or a recording."""
    return Report(**_run("verify", model, export, options)["report"])


def record(model: Model, file: StrPath, **options: Any) -> None:
    """Saves what `verify` needs of a model in `file`. A module needs `export=`, whose signature is recorded."""
    _run("record", model, file, options)


def compare(old: Model, new: StrPath, **options: Any) -> Report:
    """Holds the export `new` to the export `old`, or to a module."""
    return Report(**_run("compare", old, new, options)["report"])


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _run(command: str, model: Model, path: StrPath, options: dict[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in options.items() if value is not None}
    live: Any = None if _is_path(model) else model
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        if not _is_path(options.get("tokenizer", "")):
            options["tokenizer"] = _live.save_tokenizer(options["tokenizer"], Path(scratch, "tokenizer"))
        if "tensors" in options:
            cases = options["tensors"] if isinstance(options["tensors"], list | tuple) else [options["tensors"]]
            options["tensors"] = [
                case if _is_path(case) else _live.save_tensors(case, Path(scratch, f"tensors {number}"))
                for number, case in enumerate(cases, 1)
            ]
        name: Any = model if live is None else type(live).__name__
        if live is not None and (command == "convert" or (command == "record" and "export" not in options)):
            name = _live.save_checkpoint(live, Path(scratch, name))
        request = {"command": command, "model": name, "path": path, "options": options}
        result = _command.call(request | {"is_live": live is not None, "python": sys.executable}, live)
    for warning in result["warnings"]:
        warnings.warn(warning, stacklevel=3)
    return result
