"""Finds the keys that a library reads, and values to try for a key that nobody has listed."""

import inspect
import re
from collections.abc import Callable
from typing import Any

# How code takes a key out of a dict of settings.
TAKEN_FROM_DICT = r"""(?:kwargs|config|config_dict)(?:\.pop\(|\.get\(|\[)\s*["'](\w+)["']"""
# For a key whose type is unknown.
ANY_VALUES: list[Any] = [True, False, 3, 0.5]


def parameters(function: Callable[..., Any]) -> set[str]:
    named = inspect.signature(function).parameters.values()
    return {each.name for each in named if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)} - {"self"}


def taken_from_dicts(source: str) -> set[str]:
    return set(re.findall(TAKEN_FROM_DICT, source))


def values_like(key: str, current: Any, source: str = "") -> list[Any]:
    """Other values of the current one's type. Strings are those that `source` has on a line with the key."""
    if isinstance(current, bool):
        return [not current]
    if isinstance(current, int):
        return [current // 2 if current > 1 else current + 1, None, current + 2, 0, -1]
    if isinstance(current, float):
        return [current * 3 + 0.2]
    lines = "\n".join(line for line in source.splitlines() if re.search(rf"\b{key}\b", line))
    strings = sorted(set(re.findall(r'"([\w.|-]+)"', lines)) - {key, str(current)})
    if isinstance(current, str):
        return strings or ["other"]
    return [*ANY_VALUES, *strings]
