"""Operations' arguments as nnabla names and fills them, for `parent.info` and for .nnp files."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from nnlayers.graph.node import Node
    from nnlayers.graph.variable import Variable

#: Where the Python functions spell an argument in another way.
PYTHON_NAMES = {"axes": "axis", "keep_dims": "keepdims"}
_SCALARS: dict[str, type] = {"int": int, "float": float, "double": float, "bool": bool, "str": str}


class Argument(NamedTuple):
    name: str
    kind: str
    #: What None stands for: JSON, the name of a rule, or "" for zero.
    fill: str

    @property
    def is_list(self) -> bool:
        return self.kind == "shape" or self.kind.endswith("*")


class Entry(NamedTuple):
    field: str
    number: int
    arguments: tuple[Argument, ...]


@functools.cache
def catalog() -> dict[str, Entry]:
    """By type name. An operation with no arguments is not listed."""
    entries = {}
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if line and not line.startswith("#"):
            type_name, field, number, *words = line.split()
            parts = ([*word.replace("=", ":").split(":"), ""][:3] for word in words)
            arguments = tuple(Argument(*part) for part in parts)
            entries[type_name] = Entry(f"{field}_param", int(number), arguments)
    return entries


def input_names(node: Node) -> tuple[str, ...] | None:
    """The parameter that each input fills, if the node keeps track of that."""
    return getattr(node.function, "given", None)


def for_each_axis(
    type_name: str, argument: Argument, given: Mapping[str, Any], inputs: Sequence[Variable]
) -> Any:
    """The value of `argument` among those `given`, with a lone number repeated for each axis."""
    value = given[argument.name]
    if not argument.is_list or len(value) != 1:
        return value
    if type_name in ("RoiAlign", "PatchCorrelation"):
        return value * (4 if argument.name == "padding" else 2)
    if argument.fill not in ("zeros", "ones", "kernel"):
        return value
    if "kernel" in given:
        return value * len(given["kernel"])
    return value * (inputs[1].ndim - (1 if type_name.startswith("Depthwise") else 2))


def _resized(node: Node) -> list[int]:
    shape = node.outputs[0].shape
    sizes = shape[:-1] if node.arguments["channel_last"] else shape
    return list(sizes[-len(node.arguments["scale"]) :])


_RULES: dict[str, Callable[[Node], Any]] = {
    "zeros": lambda node: 0,
    "ones": lambda node: 1,
    "kernel": lambda node: node.arguments["kernel"],
    "all": lambda node: range(node.inputs[0].ndim),
    "last": lambda node: node.inputs[0].ndim - 1,
    "unmoved": lambda node: [0] * node.inputs[0].ndim,
    "output": lambda node: node.outputs[0].shape,
    "resized": _resized,
    "no_beta": lambda node: "beta" not in (input_names(node) or ()),
    "no_gamma": lambda node: "gamma" not in (input_names(node) or ()),
}


def nnabla_arguments(node: Node) -> dict[str, Any]:
    """The node's arguments, with no None and with lists for sequences."""
    given, entry = node.arguments, catalog().get(node.name)
    if entry is None:
        return given
    arguments = {}
    for argument in entry.arguments:
        value = given.get(argument.name, given.get(PYTHON_NAMES.get(argument.name, "")))
        if value is None and argument.fill:
            rule = _RULES.get(argument.fill)
            value = json.loads(argument.fill) if rule is None else rule(node)
        arguments[argument.name] = _converted(argument, value)
        arguments[argument.name] = for_each_axis(node.name, argument, arguments, node.inputs)
    return arguments


def _converted(argument: Argument, value: Any) -> Any:
    if argument.name == "comm":
        return value
    if argument.name == "dtype":
        return np.dtype(value).num
    scalar = _SCALARS.get(argument.kind.removesuffix("*"), int)
    if not argument.is_list:
        return scalar() if value is None else scalar(value)
    return [] if value is None else [scalar(v) for v in (value if np.iterable(value) else [value])]
