"""Saves the objects that a caller passes in place of paths, for the program to read."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import _channel
from ._command import InputError


def save_tokenizer(tokenizer: Any, folder: Path) -> Path:
    folder.mkdir()
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(str(folder))
    elif hasattr(tokenizer, "to_str"):
        (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    else:
        raise InputError(f"tokenizer must be a path or a tokenizer, and is a {type(tokenizer).__name__}")
    return folder


def save_tensors(tensors: Any, file: Path) -> Path:
    """`tensors` are by their inputs' names, or are a single one."""
    import torch

    widened = {}
    for name, value in (tensors if isinstance(tensors, Mapping) else {"tensor": tensors}).items():
        try:
            # torch takes no view of a NumPy array that runs backwards.
            tensor = torch.as_tensor(value.copy() if hasattr(value, "copy") else value).detach()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"tensors: {name} is not an array of numbers: {error}") from None
        widened[name] = tensor.to("cpu", torch.float32 if tensor.is_floating_point() else torch.int64).contiguous()
    with file.open("wb") as opened:
        opened.writelines(_channel.encode({}, widened))
    return file


def save_checkpoint(model: Any, folder: Path) -> Path:
    if not hasattr(model, "save_pretrained"):
        raise InputError(
            f"a {type(model).__name__} has no save_pretrained, so it cannot be converted; "
            "export it with torch.onnx.export, and pass it to verify"
        )
    # Saving writes the class and the dtype into each config.
    configs = [each.config for each in model.modules() if hasattr(getattr(each, "config", None), "to_dict")]
    originals = [copy.copy(vars(config)) for config in configs]
    try:
        model.save_pretrained(str(folder))
    finally:
        for config, original in zip(configs, originals, strict=True):
            vars(config).clear()
            vars(config).update(original)
    return folder
