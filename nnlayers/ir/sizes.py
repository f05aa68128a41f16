"""Size: an integer that reaches a kernel at launch, so that other shapes can share its code.

A schedule computes and decides with a Size as with any integer, and prints it into its source.
`lifted` then puts a launch argument in each such place. The kernel does just what the one with
constants would, so a schedule that knows nothing of Sizes is still right. It only compiles more
often, since each decision that it takes by a Size's value gives another source.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any, cast

from nnlayers.ir.symbols import Symbol, divisor, symbol_named

_MARK = re.compile(r"«(\d+):([-v]?\d+)»")
_LARGEST_ACCESS = 16
_serials = itertools.count()


def _giving_a_size(operation: Any) -> Any:
    def method(*operands: Any) -> Any:
        result = operation(*operands)
        return Size(result) if type(result) is int else result

    return method


class Size(int):
    #: It divides this value, and every other that has stood in its place.
    divisor: int
    _serial: int

    def __new__(cls, value: int, divisor: int | None = None) -> Size:
        if isinstance(value, Symbol):
            return cast(Size, _SymbolicSize(value, divisor))
        size = super().__new__(cls, value)
        size.divisor, size._serial = divisor or int(value), next(_serials)
        return size

    def __str__(self) -> str:
        return f"«{self._serial}:{int(self)}»"

    def __format__(self, spec: str) -> str:
        return str(self)

    @staticmethod
    def spread(value: int) -> Size:
        return Size(value)

    __add__ = __radd__ = _giving_a_size(int.__add__)
    __mul__ = __rmul__ = _giving_a_size(int.__mul__)
    __sub__, __rsub__ = map(_giving_a_size, (int.__sub__, int.__rsub__))
    __mod__, __rmod__ = map(_giving_a_size, (int.__mod__, int.__rmod__))
    __floordiv__, __rfloordiv__ = map(_giving_a_size, (int.__floordiv__, int.__rfloordiv__))
    __rshift__, __neg__, __abs__ = map(_giving_a_size, (int.__rshift__, int.__neg__, int.__abs__))


class _SymbolicSize(Symbol):
    """The Size of a Symbol."""

    __slots__ = ("_divisor", "_serial")
    spread = Size.spread

    def __init__(self, symbol: Symbol, divisor: int | None) -> None:
        super().__init__(symbol.recording, symbol.name, symbol.value, symbol.others)
        self._divisor, self._serial = divisor or _LARGEST_ACCESS, next(_serials)

    @property
    def divisor(self) -> int:
        return divisor(self, self._divisor)

    def __format__(self, spec: str) -> str:
        return f"«{self._serial}:{self.name}»"


def varies(*values: Any) -> bool:
    return any(isinstance(value, (Size, _SymbolicSize)) for value in values)


def may_leave_rest(total: int, step: int) -> bool:
    """Whether code must allow for a `step` that does not divide `total`."""
    return varies(total, step) or total % step != 0


def common_divisor(value: int) -> int:
    """A divisor of `value` that its other values have had too."""
    return value.divisor if isinstance(value, (Size, _SymbolicSize)) else value


def lifted(source: str, argument: Callable[[int, int], str]) -> tuple[str, list[int]]:
    """`source` with `argument(position, value)` in place of each Size, and the Sizes' values."""
    found: dict[str, int] = {}
    values: list[Any] = []

    def replacement(mark: re.Match[str]) -> str:
        if mark[1] not in found:
            found[mark[1]] = len(values)
            values.append(symbol_named(mark[2]) if mark[2][0] == "v" else int(mark[2]))
        return argument(found[mark[1]], values[found[mark[1]]])

    return _MARK.sub(replacement, source), values
