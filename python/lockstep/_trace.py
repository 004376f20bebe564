"""Records each submodule's output during one call, and which others it is computed from."""

import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from ._channel import Message, Tensors


class Trace(TorchFunctionMode):
    def __init__(self, root: Any) -> None:
        super().__init__()
        self.root = root
        self.hooks: list[Any] = []
        # In the order in which they end. `sources` are places in this list.
        self.modules: list[Message] = []
        self.values: Tensors = {}
        # For each tensor, the places of the nearest modules that it is, or is computed from.
        self.nearest = WeakTensorKeyDictionary()

    def __enter__(self) -> "Trace":
        for name, module in self.root.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                self.hooks.append(module.register_forward_hook(functools.partial(self.record, name)))
        super().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for hook in self.hooks:
            hook.remove()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sources = frozenset().union(*(self.nearest.get(tensor, ()) for tensor in tensors_in((args, kwargs))))
        result = function(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            self.nearest[tensor] = sources
        return result

    def record(self, name: str, _module: Any, _inputs: Any, output: Any) -> None:
        first = next(iter(tensors_in(output)), None)
        if first is None or not first.is_floating_point():
            return
        # A module may be called several times, and a later operator may change its output in place.
        key = name if name not in self.values else f"{name} ({len(self.modules)})"
        self.values[key] = first.clone()
        self.modules.append({"name": key, "sources": sorted(self.nearest.get(first, ()))})
        self.nearest[first] = frozenset([len(self.modules) - 1])


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
