"""Hashable descriptions of Functions, by which equal calls share traces, plans and results."""

from __future__ import annotations

import enum
import types
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from nnlayers.graph.context import Context
from nnlayers.graph.spec import Spec
from nnlayers.ir.expression import Expr
from nnlayers.ir.symbols import Symbol

_COMMONEST = frozenset((int, str, type(None), type))
_PLAIN = (int, str, bytes, type(None), type, enum.Enum, Spec, Context)


class Identity:
    """Stands for an object that is equal only to itself."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.target is self.target


class Key:
    """`shareable` is False if it holds a mutable object, which no global cache may keep alive."""

    __slots__ = ("_hash", "_parts", "shareable")

    def __init__(self, value: object) -> None:
        self.shareable = True
        self._parts = self._freeze(value)
        self._hash = hash(self._parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and other._parts == self._parts

    def _freeze(self, value: Any) -> object:
        if type(value) is not tuple and hasattr(type(value), "_identity"):
            value = value._identity()
        if isinstance(value, tuple):
            if _COMMONEST.issuperset(map(type, value)):
                return tuple(value)
            parts = []
            for x in value:  # Not a comprehension, which would be one more call.
                parts.append(x if type(x) in _COMMONEST else self._freeze(x))
            return tuple(parts)
        if type(value) is Expr:
            return Identity(value)
        if isinstance(value, Symbol):
            return value if isinstance(value, int) else (float, value)
        if isinstance(value, np.dtype):
            return value
        if isinstance(value, (float, bool, np.generic)):
            return (type(value), repr(value))
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, (slice, range)):
            return (type(value), value.start, value.stop, value.step)
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return (value.dtype, value.shape, value.tobytes())
        closed = isinstance(value, types.FunctionType) and value.__closure__ is None
        if not closed:
            self.shareable = False
        return Identity(value)


def hashed_once(value: Hashable) -> Hashable:
    """Stands for a large key that is hashed often. A frozenset keeps its hash, unlike a tuple."""
    return frozenset((value,))


def immutable(value: Any) -> Any:
    """A call's argument as a value that later changes by the caller cannot reach."""
    if isinstance(value, (list, Iterator)) or type(value) is tuple:
        return tuple(map(immutable, value))
    if isinstance(value, np.ndarray):
        value = value.copy()
        value.flags.writeable = False
    return value
