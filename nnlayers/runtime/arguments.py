"""The arguments and results of a compiled function: arrays, among nested Python values."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import numbers
import weakref
from collections.abc import Callable, Hashable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnlayers.graph.keys import Identity
from nnlayers.graph.ndarray import NdArray, as_numeric
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable

#: The values of one argument: on the host, or wherever they now lie.
Values = np.ndarray | NdArray
_EXACT = frozenset((int, bool, str, bytes, type(None)))
#: The arguments that a call had to compute, and when. The next call computes them again.
_computed: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()


def is_plain(value: Any) -> bool:
    """Whether it is a number, a string or None, or a tuple of those."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return type(value) in _EXACT or isinstance(value, (numbers.Number, np.generic))


def plain_key(value: Any) -> object:
    """As a key, text keeps 1 apart from 1.0 and 0.0 from -0.0, and NaN is equal to itself."""
    return type(value), repr(value)


def is_array(value: Any) -> bool:
    """A leaf that needs a gradient is no mere array: the graph must hold it, as a parameter."""
    if isinstance(value, Variable):
        return not (value.need_grad and value.parent is None)
    kind = type(value)
    is_array_like = hasattr(kind, "__dlpack__") or hasattr(kind, "__array__")
    return is_array_like and not isinstance(value, np.generic)


def describe(value: Any, arrays: list[Values]) -> object:
    """All that a trace may depend on. The arrays that it finds are added to `arrays`."""
    kind = type(value)
    if kind in _EXACT:
        return kind, value
    if kind is np.ndarray or is_array(value):
        arrays.append(values := _values_of(value))
        return values.shape, values.dtype
    if isinstance(value, (tuple, list)):
        return kind, *[describe(item, arrays) for item in value]
    if (items := _named_items(value)) is not None:
        return kind, *[(plain_key(name), describe(x, arrays)) for name, x in items.items()]
    if is_plain(value):
        return plain_key(value)
    if isinstance(value, (set, frozenset)):
        return kind, frozenset(value)
    if isinstance(value, Variable):
        return Identity(value)
    if not isinstance(value, Hashable):
        raise TypeError(
            f"a compiled function cannot tell when a {kind.__name__} changes: pass arrays, "
            "hashable values, and tuples, lists, dicts or dataclasses of those"
        )
    settings = getattr(value, "__dict__", {}).items()
    return kind, value, *[(name, plain_key(x)) for name, x in settings if is_plain(x)]


def replaced(value: Any, is_wanted: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """`value` with `change(x)` for each wanted `x`, in the order in which `describe` goes."""
    if is_wanted(value):
        return change(value)
    if isinstance(value, (tuple, list)):
        parts = [replaced(item, is_wanted, change) for item in value]
        return getattr(type(value), "_make", type(value))(parts)
    if (items := _named_items(value)) is None:
        return value
    changed = {name: replaced(item, is_wanted, change) for name, item in items.items()}
    if not isinstance(value, Mapping):
        record = copy.copy(value)
        for name, item in changed.items():
            object.__setattr__(record, name, item)  # It may be frozen.
        return record
    mapping = copy.copy(value) if isinstance(value, dict) else {}
    mapping.update(changed)
    return mapping


def leaves_of(value: Any) -> list[Any]:
    """All that it holds, apart from the containers that `describe` looks into."""
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in leaves_of(item)]
    items = _named_items(value)
    return [value] if items is None else leaves_of(list(items.values()))


def _named_items(value: Any) -> Mapping[Any, Any] | None:
    """The contents of a mapping or a record. A dataclass that can be called is a layer."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (SimpleNamespace, argparse.Namespace)):
        return vars(value)
    if dataclasses.is_dataclass(value) and not callable(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _values_of(array: Any) -> Values:
    if isinstance(array, Variable):
        storage = array.data._storage
        if array.parent is not None and storage.written in (0, _computed.get(storage)):
            array.forward()
            _computed[storage] = storage.written
        return array.data
    if isinstance(array, NdArray):
        return array
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
        return as_numeric(array)
    return NdArray.from_dlpack(array)
