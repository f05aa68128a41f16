"""The classes of the messages in nnabla.proto."""

from __future__ import annotations

import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nnlayers.io.schema.catalog import catalog

# Descriptors, since generated Python would tie us to protobuf's versions and clash with nnabla's.
_COMPILED = Path(__file__).with_name("nnabla.binpb")
_ARGUMENT_TYPES = {
    "bool": {"type": "TYPE_BOOL"},
    "double": {"type": "TYPE_DOUBLE"},
    "float": {"type": "TYPE_FLOAT"},
    "int": {"type": "TYPE_INT64"},
    "shape": {"type": "TYPE_MESSAGE", "type_name": ".Shape"},
    "str": {"type": "TYPE_STRING"},
}


@functools.cache
def messages() -> SimpleNamespace:
    """The message classes, as attributes."""
    try:
        from google.protobuf import descriptor_pb2, message_factory
    except ImportError as error:
        raise ImportError("this format needs protobuf: pip install 'nnlayers[protobuf]'") from error
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(_COMPILED.read_bytes()).file
    _add_operations(file)
    return SimpleNamespace(**message_factory.GetMessages([file]))


def _add_operations(file: Any) -> None:
    """Give Function a field for each operation in the catalog, which holds its arguments."""
    function = next(message for message in file.message_type if message.name == "Function")
    for type_name, entry in catalog().items():
        arguments = file.message_type.add(name=f"{type_name}Parameter")
        for number, (name, kind, _) in enumerate(entry.arguments, 1):
            label = "LABEL_REPEATED" if kind.endswith("*") else "LABEL_OPTIONAL"
            types = _ARGUMENT_TYPES[kind.removesuffix("*")]
            arguments.field.add(name=name, number=number, label=label, **types)
        function.field.add(
            name=entry.field,
            number=entry.number,
            label="LABEL_OPTIONAL",
            type="TYPE_MESSAGE",
            type_name=f".{arguments.name}",
        )
