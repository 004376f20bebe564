"""Writes golden-keys.txt: the config keys that a family's config class declares and that its modelling code reads."""

import ast
import dataclasses
import importlib
import inspect
from pathlib import Path

import transformers as hf


def is_config(node: ast.expr) -> bool:
    """`config`, `self.config`, `decoder_config` and the like."""
    name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
    return name.endswith("config")


def keys_read(source: str) -> set[str]:
    keys = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=owner, attr=key) if is_config(owner):
                keys.add(key)
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(value=str(key)), *_]):
                if is_config(owner):
                    keys.add(key)
    return keys


def write(family: str, home: Path) -> None:
    config_class = hf.CONFIG_MAPPING[family]
    modelling = importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    keys = {field.name for field in dataclasses.fields(config_class)} | set(config_class.attribute_map)
    keys |= keys_read(inspect.getsource(modelling))
    # Private attributes and methods are not keys of the file.
    public = [key for key in keys if not key.startswith("_") and not callable(getattr(config_class, key, None))]
    (home / "golden-keys.txt").write_text("".join(f"{key}\n" for key in sorted(public)))
