"""nnabla's protobuf messages, as classes built at run time from a table."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

#: Each message's fields, as "name = number: type". A type is a protobuf scalar or a message,
#: "repeated TYPE", or "map TYPE" with strings for keys. Semicolons part the fields.
Schema: TypeAlias = Mapping[str, str]

SCHEMA: dict[str, str] = {
    "NNablaProtoBuf": "parameter = 200: repeated Parameter; optimizer = 400: repeated Optimizer",
    "Shape": "dim = 1: repeated int64",
    "Parameter": """variable_name = 1: string; shape = 20: Shape; data = 100: repeated float;
        need_grad = 101: bool""",
    "Optimizer": "name = 1: string; solver = 30: Solver",
    "Solver": "type = 2: string; states = 40: map SolverState",
    "SolverState": "t = 1: uint32; state_parameter = 2: map SolverStateParameter",
    "SolverStateParameter": "shape = 20: Shape; data = 100: repeated float",
    # Packed floats and bytes are the same on the wire, so NumPy needs no loop over the values.
    "RawData": "data = 100: bytes",
}


@functools.cache
def messages() -> SimpleNamespace:
    """The classes of `SCHEMA`, as attributes."""
    return build_messages(SCHEMA)


def build_messages(schema: Schema) -> SimpleNamespace:
    """One class for each message, in a pool of its own."""
    try:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    except ImportError as error:
        raise ImportError("this format needs protobuf: pip install 'nnlayers[protobuf]'") from error
    file = descriptor_pb2.FileDescriptorProto(name="nnabla.proto", syntax="proto3")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for field in filter(str.strip, fields.split(";")):
            field_name, _, number, *kind = field.replace(":", " ").split()
            _add_field(message, field_name, int(number), kind)
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = {name: pool.FindMessageTypeByName(name) for name in schema}
    return SimpleNamespace(**{k: message_factory.GetMessageClass(v) for k, v in found.items()})


def _add_field(message: Any, name: str, number: int, kind: list[str]) -> None:
    field = message.field.add(name=name, number=number)
    *label, type_name = kind
    field.label = field.LABEL_REPEATED if label else field.LABEL_OPTIONAL
    if label == ["map"]:
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(entry, "key", 1, ["string"])
        _add_field(entry, "value", 2, [type_name])
        type_name = f"{message.name}.{entry.name}"
    if type_name.islower():
        field.type = getattr(field, f"TYPE_{type_name.upper()}")
    else:
        field.type, field.type_name = field.TYPE_MESSAGE, f".{type_name}"
