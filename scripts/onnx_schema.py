"""Rewrites crates/onnx/src/proto/generated.rs, and the model that tests it, from the schema in the onnx package.

    pip install onnx==1.24.0
    cargo install --locked protoc-gen-prost@0.5.0
    python scripts/onnx_schema.py

prost's generator gets the schema restated in proto3, so that common fields are plain Rust values. No field's number or
encoding changes.
"""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.compiler.plugin_pb2 import CodeGeneratorRequest, CodeGeneratorResponse
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

FOLDER = Path(__file__).resolve().parent.parent / "crates/onnx/src/proto"
HEADER = f"""\
// Written by scripts/onnx_schema.py. Do not edit.
//
// Generated from onnx-ml.proto of ONNX {onnx.__version__}, copyright the ONNX Project Contributors.
// SPDX-License-Identifier: Apache-2.0

"""

# Any other message takes the last part of its name, without "Proto".
NAMES = {
    "OperatorSetIdProto": "OperatorSet",
    "StringStringEntryProto": "Entry",
    "TensorShapeProto": "Shape",
    "TypeProto.Map": "MapType",
    "TypeProto.Opaque": "OpaqueType",
    "TypeProto.Optional": "OptionalType",
    "TypeProto.Sequence": "SequenceType",
    "TypeProto.SparseTensor": "SparseTensorType",
    "TypeProto.Tensor": "TensorType",
}
# In these messages, zero or an empty string means the same as no value, so their scalars need no Option...
PLAIN_MESSAGES = {"Entry", "Graph", "Model", "Node", "Tensor", "TensorType", "ValueInfo"}
PLAIN_FIELDS = {"Attribute.name", "Attribute.type", "OperatorSet.version"}
# ...but for this one, where an empty tensor differs from one whose data is elsewhere.
OPTIONAL_FIELDS = {"Tensor.raw_data"}
# Large and rare, so they are kept out of every attribute's own size.
BOXED_FIELDS = ["Attribute.t", "Attribute.tp", "Attribute.sparse_tensor"]


def rust_name(schema_name: str) -> str:
    return NAMES.get(schema_name, schema_name.split(".")[-1].removesuffix("Proto"))


def with_nested(messages: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for message in messages:
        yield prefix + message.name, message
        yield from with_nested(message.nested_type, f"{prefix}{message.name}.")


def restate_field(source: Any, message: Any) -> None:
    """Adds a field to `message`. The members of a oneof become optional fields, and an enum becomes its number."""
    field = message.field.add(name=source.name, number=source.number, label=source.label, type=source.type)
    if field.type == FieldDescriptorProto.TYPE_MESSAGE:
        field.type_name = ".onnx." + rust_name(source.type_name.removeprefix(".onnx."))
        return
    if field.type == FieldDescriptorProto.TYPE_ENUM:
        field.type = FieldDescriptorProto.TYPE_INT32
    path = f"{message.name}.{field.name}"
    is_plain = (message.name in PLAIN_MESSAGES or path in PLAIN_FIELDS) and path not in OPTIONAL_FIELDS
    if field.label == FieldDescriptorProto.LABEL_REPEATED:
        # proto3 packs numbers unless it is told not to, and proto2 only when it is told to.
        field.options.packed = source.options.packed
    elif not is_plain:
        field.proto3_optional = True


def restated_schema() -> Any:
    source = FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    schema = FileDescriptorProto(name="onnx.proto", package="onnx", syntax="proto3")
    for name, source_message in with_nested(source.message_type):
        message = schema.message_type.add(name=rust_name(name))
        for field in source_message.field:
            restate_field(field, message)
    return schema


def routes_to_fields() -> Iterator[list[Any]]:
    """For each field of the schema, the fields that lead to it from a model."""
    pending: list[tuple[Any, list[Any]]] = [(onnx.ModelProto.DESCRIPTOR, [])]
    seen = {onnx.ModelProto.DESCRIPTOR}
    while pending:
        message, route = pending.pop(0)
        for field in message.fields:
            yield [*route, field]
            if field.message_type and field.message_type not in seen:
                seen.add(field.message_type)
                pending.append((field.message_type, [*route, field]))


def model_with_every_field() -> Any:
    """Each route adds an item to every list on its way, so the members of a oneof never displace each other."""
    values = {FieldDescriptorProto.TYPE_STRING: "text", FieldDescriptorProto.TYPE_BYTES: b"\xff"}
    model = onnx.ModelProto()
    for route in routes_to_fields():
        message = model
        for field in route:
            if field.message_type:
                inner = getattr(message, field.name)
                message = inner.add() if field.is_repeated else inner
                message.SetInParent()
            elif field.is_repeated:
                getattr(message, field.name).extend([values.get(field.type, 1)] * 2)
            else:
                setattr(message, field.name, values.get(field.type, 1))
    return model


def main() -> None:
    schema = restated_schema()
    options = ["bytes=.", *(f"boxed=.onnx.{path}" for path in BOXED_FIELDS)]
    request = CodeGeneratorRequest(file_to_generate=[schema.name], proto_file=[schema], parameter=",".join(options))
    answer = subprocess.check_output(["protoc-gen-prost"], input=request.SerializeToString())
    response = CodeGeneratorResponse.FromString(answer)
    if response.error:
        raise SystemExit(response.error)
    [file] = response.file
    code = [line for line in file.content.splitlines(keepends=True) if not line.startswith("//")]
    (FOLDER / "generated.rs").write_text(HEADER + "".join(code))
    subprocess.run(["rustfmt", FOLDER / "generated.rs"], check=True)
    (FOLDER / "every_field.onnx").write_bytes(model_with_every_field().SerializeToString())


if __name__ == "__main__":
    main()
