"""The protobuf messages that describe networks. Each operation's own comes from the catalog."""

from __future__ import annotations

import functools
from types import SimpleNamespace

from nnlayers.graph.catalog import catalog
from nnlayers.io.schema import SCHEMA, build_messages

_NETWORKS = {
    "NNablaProtoBuf": """network = 100: repeated Network; parameter = 200: repeated Parameter;
        executor = 600: repeated Executor""",
    "Network": """name = 1: string; batch_size = 10: int64; repeat_info = 11: repeated RepeatInfo;
        variable = 100: repeated Variable; function = 200: repeated Function""",
    "RepeatInfo": "id = 1: string; times = 2: int64",
    "Variable": "name = 1: string; type = 2: string; shape = 20: Shape",
    # `nnlayers` is JSON, for the arguments and inputs that nnabla's fields cannot express.
    "Function": """name = 1: string; type = 2: string; input = 20: repeated string;
        output = 30: repeated string; nnlayers = 5000: string""",
    "Executor": """name = 1: string; network_name = 10: string;
        data_variable = 50: repeated NamedVariable; output_variable = 80: repeated NamedVariable;
        parameter_variable = 90: repeated NamedVariable; no_image_normalization = 101: bool""",
    "NamedVariable": "variable_name = 1: string; data_name = 3: string",
}
_TYPES = {"int": "int64", "str": "string", "shape": "Shape"}


def _field_type(kind: str) -> str:
    scalar = kind.removesuffix("*")
    return ("" if kind == scalar else "repeated ") + _TYPES.get(scalar, scalar)


@functools.cache
def messages() -> SimpleNamespace:
    """The message classes, as attributes."""
    schema = SCHEMA | _NETWORKS
    for type_name, entry in catalog().items():
        schema["Function"] += f"; {entry.field} = {entry.number}: {type_name}Parameter"
        schema[f"{type_name}Parameter"] = "; ".join(
            f"{argument.name} = {number}: {_field_type(argument.kind)}"
            for number, argument in enumerate(entry.arguments, 1)
        )
    return build_messages(schema)
