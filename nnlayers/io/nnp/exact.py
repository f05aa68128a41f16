"""What nnabla's float fields lose: that a number or a stored input is an integer or a truth value.

nnabla refuses text with a field that it does not know, and takes any name. So these notes end the
function's name, as in `@main/AddScalar;val=1` or `@main/Where;0=bool` for its first input.
"""

from __future__ import annotations

import json
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnlayers.graph.node import Node
from nnlayers.graph.spec import DType, is_float
from nnlayers.graph.variable import Variable
from nnlayers.io.schema.catalog import catalog

_NUMBER = re.compile(r";([a-z_]+)=(0|-?[1-9]\d{0,18}|true|false)(?=;|$)")
_INPUT = re.compile(r";(\d{1,9})=(bool|u?int(?:8|16|32|64))(?=;|$)")


def notes(node: Node, stored: Mapping[int, DType]) -> Iterator[str]:
    """`stored` has the types of the inputs that the file holds and that are no reals."""
    entry = catalog().get(node.name)
    for argument in entry.arguments if entry else ():
        value = node.arguments.get(argument.name)
        if argument.kind in ("float", "double") and isinstance(value, numbers.Integral):
            yield f";{argument.name}={json.dumps(value if isinstance(value, bool) else int(value))}"
    for position, dtype in stored.items():
        yield f";{position}={dtype}"


def restore_numbers(name: str, settings: dict[str, Any]) -> None:
    for key, text in _NUMBER.findall(name):
        stored, number = settings.get(key), json.loads(text)
        # The field decides if it was edited since.
        if isinstance(stored, float) and np.float32(stored) == np.float32(number):
            settings[key] = number


def restore_inputs(name: str, inputs: Sequence[Variable]) -> None:
    for digits, dtype in _INPUT.findall(name):
        for x in inputs[int(digits) :][:1]:
            if x._parent is None and is_float(x.dtype) and x._data._storage.has_value:
                values = x.data.get_data("r")
                with np.errstate(invalid="ignore"):
                    exact = values.astype(dtype)
                if np.array_equal(exact, values):
                    x.d = exact
