"""Runs a module on the CPU in evaluation mode, and leaves it as it was."""

import contextlib
import dataclasses
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from . import _transformers
from ._channel import Message, Tensors
from ._load import FlatProgram, Loaded
from ._trace import Trace


class Model:
    def __init__(self, loaded: Loaded, threads: int | None) -> None:
        self.loaded, self.module, self.threads = loaded, loaded.module, threads
        # Copies of the parameters that are of another type, or on another device, than a run needs.
        self.converted: dict[Any, Tensors] = {}

    def describe(self) -> Message:
        return {
            "torch": torch.__version__.split("+")[0],
            "parameters": self.parameters(),
            "table_rows": [table.num_embeddings for table in self.embeddings().values()],
            "missing": self.loaded.missing,
            "unexpected": self.loaded.unexpected,
            **_transformers.describe(self.module),
        }

    def parameters(self) -> list[Message]:
        """Those of its forward that have a name."""
        if isinstance(self.module, FlatProgram):
            return [{"name": name, "required": True} for name in self.module.names]
        if isinstance(self.module, torch.jit.ScriptModule):
            arguments = self.module.forward.schema.arguments[1:]
            return [{"name": each.name, "required": not each.has_default_value()} for each in arguments]
        parameters = inspect.signature(self.module.forward).parameters.values()
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        described = [{"name": each.name, "required": each.default is each.empty} for each in named]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return described + [{"name": None, "required": False}] * takes_any

    def embeddings(self) -> dict[str, Any]:
        return {name: each for name, each in self.module.named_modules() if isinstance(each, torch.nn.Embedding)}

    def tables(self) -> Tensors:
        unique: dict[int, tuple[str, Any]] = {}
        for name, table in self.embeddings().items():
            # Tied tables count once, and one with a max_norm changes as it is read.
            if table.max_norm is None:
                unique.setdefault(id(table.weight), (f"{name}.weight", table.weight))
        return {name: for_pipe(weight, torch.float32) for name, weight in unique.values()}

    def weights(self) -> list[Message]:
        summaries = []
        for name, weight in self.module.named_parameters():
            if weight.is_floating_point() and not torch.nn.parameter.is_lazy(weight):
                values = for_pipe(weight, torch.float64).nan_to_num(0, 0, 0).flatten()
                sums = {"count": len(values), "sum": float(values.sum()), "squares": float(values @ values)}
                summaries.append({"name": name, "shape": list(weight.shape), **sums})
        return summaries

    def run(self, request: Message, inputs: Tensors) -> tuple[Message, Tensors]:
        dtype = torch.float64 if request["double"] else torch.float32
        for name, value in inputs.items():
            declared = "float" if value.is_floating_point() else request["integer_types"].get(name, "int64")
            inputs[name] = value.to(dtype if declared == "float" else getattr(torch, declared))

        def forward() -> Any:
            if (arguments := request["arguments"]) is None:
                return _transformers.forward(self.module, request, inputs)
            if arguments["in_one_dict"]:
                return self.module({key: inputs[name] for key, name in arguments["in_one_dict"].items()})
            keywords = {parameter: inputs[name] for parameter, name in arguments["keywords"].items()}
            return self.module(*(inputs[name] for name in arguments["positional"]), **keywords)

        if request["trace"]:
            with self.evaluating(dtype), Trace(self.module) as trace:
                self.with_weights_in(dtype, forward)
            return {"modules": trace.modules}, {name: for_pipe(value, dtype) for name, value in trace.values.items()}
        with self.evaluating(dtype):
            outputs = dict(flatten(self.with_weights_in(dtype, forward), ""))
        wanted = [name for name in outputs if request["wanted"] is None or name in request["wanted"]]
        return {"outputs": wanted}, {name: for_pipe(outputs[name], dtype) for name in wanted}

    @contextlib.contextmanager
    def evaluating(self, dtype: Any) -> Iterator[None]:
        # A module may keep what it computes, such as a table of positions, which would then stay in f64. Its buffers
        # and hooks are in dicts among its attributes.
        held = (each for module in self.module.modules() for each in (vars(module), *vars(module).values()))
        states = [(attributes, dict(attributes)) for attributes in held if type(attributes) in (dict, OrderedDict)]
        default_dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        try:
            # An exported program refuses, since its mode was fixed when it was exported.
            with contextlib.suppress(NotImplementedError):
                self.module.eval()
            torch.set_default_dtype(dtype)
            torch.set_num_threads(self.threads or threads)
            # That path zeroes the padding of torch's own encoder layers, and no exporter takes it.
            torch.backends.mha.set_fastpath_enabled(False)
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
                # Each run draws other numbers, so that the program can tell a module that draws any.
                torch.default_generator.seed()
                yield
        finally:
            torch.set_default_dtype(default_dtype)
            torch.set_num_threads(threads)
            torch.backends.mha.set_fastpath_enabled(had_fast_path)
            for attributes, original in states:
                attributes.clear()
                attributes.update(original)

    def with_weights_in(self, dtype: Any, forward: Callable[[], Any]) -> Any:
        """Calls `forward` while the module has weights of this type, and buffers that it is free to change."""
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.module.modules()):
            return forward()

        def convert(tensor: Any, copy: bool) -> Any:
            return tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype, copy=copy)

        holder = Holder(self.module, forward)
        if dtype not in self.converted:
            self.converted[dtype] = {name: convert(tensor, False) for name, tensor in holder.named_parameters()}
        buffers = {name: convert(tensor, True) for name, tensor in holder.named_buffers()}
        return torch.func.functional_call(holder, self.converted[dtype] | buffers)


class Holder(torch.nn.Module):
    """functional_call swaps a module's tensors only for its forward, and an encoder is called apart from that."""

    def __init__(self, module: Any, function: Callable[[], Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self) -> Any:
        return self.function()


def flatten(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each tensor in a result, in order, by its keys and places joined with dots."""
    if isinstance(value, torch.Tensor | int | float):
        yield name, torch.as_tensor(value)
        return
    if (cache := _transformers.cache_outputs(value)) is not None:
        yield from cache.items()
        return
    if isinstance(value, Mapping):
        items: Any = value.items()
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        items = []
    for key, item in items:
        yield from flatten(item, f"{name}.{key}" if name else str(key))


def for_pipe(tensor: Any, dtype: Any) -> Any:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.detach().to("cpu", dtype).contiguous()
