"""Remembers the Function that a call's arguments gave, since a rebuilt graph repeats its calls."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from nnlayers.graph.function import Function
from nnlayers.graph.keys import Key
from nnlayers.graph.variable import Variable

#: The keywords of a call, and then what stands for each of its values.
Form: TypeAlias = tuple[Hashable, ...]

_CAPACITY = 256
_EXACT = frozenset((int, str, type(None)))
_SIMPLE = _EXACT | {bool}


def split_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Form | None, list[Any]]:
    """The form of a call and its Variables. The form is None unless all else is a plain value."""
    form: list[Any] = [tuple(kwargs)]
    variables = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is Variable:
            variables.append(value)
            form.append(kind)
        elif kind in _EXACT:
            form.append(value)
        elif kind is bool or kind is float:  # Python takes True for 1, and -0.0 for 0.
            form.append((kind, value.hex() if kind is float else value))
        elif (kind is tuple or kind is list) and _SIMPLE.issuperset(kinds := [*map(type, value)]):
            form.append((kind, *value, *kinds))
        else:
            return None, variables
    return tuple(form), variables


class KnownCalls(dict[Form | None, Function]):
    """For each form of call, the Function to apply to its Variables as they were passed."""

    def add(
        self, form: Form | None, variables: Sequence[Any], function: Function, inputs: Sequence[Any]
    ) -> None:
        in_order = len(inputs) == len(variables) and all(map(operator.is_, inputs, variables))
        # A Variable that is passed twice would hide that keywords have changed the order.
        if form is None or not in_order or (form[0] and len(set(map(id, inputs))) < len(inputs)):
            return
        key = Key(function)
        if key.shareable:
            if len(self) >= _CAPACITY:
                self.clear()
            function._known_key = key
            self[form] = function
