"""What `==` and `if` mean for Variables and NdArrays.

`a == b` compares elements, yet `in`, `index`, sets and dicts must find an array by identity.
Python routes both through `__eq__` and then `__bool__`, so the two are told apart by who asks: a
container wants the truth within the very instruction that made the comparison.
"""

from __future__ import annotations

import dis
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from nnlayers.graph.formula_errors import is_ours
from nnlayers.graph.storage import ClearedError

_COMPARE, _CONTAINS = dis.opmap["COMPARE_OP"], dis.opmap["CONTAINS_OP"]


class Comparison(NamedTuple):
    """Marks an array of truth values that a function computed."""

    #: For `==` and `!=`: the answer by identity, and the instruction that asked.
    by_identity: bool | None = None
    place: tuple[int, int] | None = None
    is_between_arrays: bool = False


class _NoElements:
    """An `==` that can be answered only by identity. Any other use raises the reason."""

    def __init__(self, by_identity: bool, error: Exception) -> None:
        self._by_identity, self._reason = by_identity, str(error)

    def __bool__(self) -> bool:
        return self._by_identity

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(self._reason)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self._reason)


def _place(frame: FrameType) -> tuple[int, int]:
    return id(frame.f_code), frame.f_lasti


def _opcode(frame: FrameType) -> int:
    return frame.f_code.co_code[frame.f_lasti]


def compare(
    caller: FrameType, by_identity: bool, elementwise: Callable[[], Any], is_between_arrays: bool
) -> Any:
    """The result of `==` or `!=` in the frame `caller`."""
    if _opcode(caller) == _CONTAINS:
        return by_identity
    try:
        result = elementwise()
    except (ValueError, TypeError, ClearedError) as error:
        return _NoElements(by_identity, error)
    result._array._comparison = Comparison(by_identity, _place(caller), is_between_arrays)
    return result


def truth(x: Any, is_result: bool, caller: FrameType) -> bool:
    """`bool(x)`. Only truth values are read: any other array counts as "is not None"."""
    array = x._array
    if array.dtype != bool or is_ours(caller.f_code.co_filename):
        return True
    found: Comparison | None = array._comparison
    if found is not None and found.by_identity is not None:
        by_container = found.place == _place(caller) and _opcode(caller) != _COMPARE
        # Two whole arrays have no one truth value, so this can only mean what it does in nnabla.
        if by_container or (found.is_between_arrays and x.size != 1):
            return found.by_identity
    if x.size != 1:
        if not is_result and found is None:
            return True
        raise ValueError(
            f"truth values of shape {x.shape} are neither true nor false: use .d.any() or "
            ".d.all(), or ask `is not None`"
        )
    if is_result and not array._storage.written:
        raise RuntimeError(
            "this comparison has no value yet, so `if` cannot use it: call forward on it first, "
            "compare values as in `loss.d < 0.1`, or use auto_forward. To ask whether two "
            "Variables are the same one, write `is`"
        )
    return bool(array.get_data("r").item())
