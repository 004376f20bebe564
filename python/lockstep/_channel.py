"""Messages between Python and the `lockstep` program: a safetensors file each, with JSON in its metadata."""

import ctypes
import json
import re
import struct
from collections.abc import Iterator, Mapping
from typing import IO, Any

Message = dict[str, Any]
Tensors = dict[str, Any]

# Starts each message, so that whatever else gets printed into a pipe can be skipped.
START = re.compile(rb"lockstep-message (\d+)\n")
DTYPES = {"F32": "float32", "F64": "float64", "I64": "int64"}


def encode(message: Message, tensors: Mapping[str, Any]) -> Iterator[memoryview]:
    """The pieces of a safetensors file. The tensors are contiguous, on the CPU, and of one of DTYPES."""
    header: dict[str, Any] = {"__metadata__": {"message": json.dumps(message)}}
    codes = {f"torch.{name}": code for code, name in DTYPES.items()}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": codes[str(tensor.dtype)], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    yield memoryview(struct.pack("<Q", len(text)) + text)
    for tensor in tensors.values():
        # torch has no other way to its bytes without NumPy.
        yield memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def send(pipe: IO[bytes], message: Message, tensors: Mapping[str, Any]) -> None:
    pieces = list(encode(message, tensors))
    pipe.write(b"\nlockstep-message %d\n" % sum(piece.nbytes for piece in pieces))
    for piece in pieces:
        pipe.write(piece)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes | None:
    """The next message, or None once the other end has gone."""
    for line in iter(pipe.readline, b""):
        if start := START.fullmatch(line):
            data = pipe.read(int(start[1]))
            return data if len(data) == int(start[1]) else None
    return None


def split(data: bytes) -> tuple[Message, memoryview]:
    """A safetensors file's header and its body."""
    (length,) = struct.unpack_from("<Q", data)
    return json.loads(data[8 : 8 + length]), memoryview(data)[8 + length :]


def message_of(data: bytes) -> Message:
    return json.loads(split(data)[0]["__metadata__"]["message"])


def tensors_of(data: bytes) -> Tensors:
    header, body = split(data)
    return {name: decode_tensor(entry, body) for name, entry in header.items() if name != "__metadata__"}


def decode_tensor(entry: Message, body: memoryview) -> Any:
    # Only here, since a caller who passes paths needs no torch.
    import torch

    start, end = entry["data_offsets"]
    dtype = getattr(torch, DTYPES[entry["dtype"]])
    if start == end:
        return torch.empty(entry["shape"], dtype=dtype)
    return torch.frombuffer(bytearray(body[start:end]), dtype=dtype).reshape(entry["shape"])
