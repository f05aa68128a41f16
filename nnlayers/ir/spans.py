"""Ranges whose bounds may be Symbols, which Python's `range` would fix at their values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

from nnlayers.ir.symbols import Symbol, as_int, of_numbers, steady


class SymbolicRange:
    def __init__(self, start: int, stop: int, step: int) -> None:
        self.start, self.stop, self.step = start, stop, step

    @property
    def bounds(self) -> tuple[int, int, int]:
        return self.start, self.stop, self.step

    def _identity(self) -> tuple[Any, ...]:
        return range, *self.bounds

    def __hash__(self) -> int:
        return hash(range(*(x.value if isinstance(x, Symbol) else x for x in self.bounds)))

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, (range, SymbolicRange)):
            return False
        count = length(cast(range, self))
        if count != length(cast(range, other)):
            return False
        return count == 0 or (self.start == other.start and (count == 1 or self.step == other.step))

    def __bool__(self) -> bool:
        return length(cast(range, self)) > 0

    def __len__(self) -> int:
        return int(length(cast(range, self)))

    def __iter__(self) -> Iterator[int]:
        return iter(range(*self.bounds))

    def __getitem__(self, index: int) -> int:
        count = length(cast(range, self))
        if not -count <= index < count:
            raise IndexError("range object index out of range")
        return self.start + (index + count if index < 0 else index) * self.step


def span(start: int, stop: int, step: int = 1) -> range:
    """`range(start, stop, step)`. Take its `length`, since `len` would fix that."""
    if isinstance(start, Symbol) or isinstance(stop, Symbol) or isinstance(step, Symbol):
        return cast(range, SymbolicRange(start, stop, steady(as_int(step))))
    return range(start, stop, step)


@of_numbers
def _length(start: int, stop: int, step: int) -> int:
    return len(range(start, stop, step))


def length(positions: range) -> int:
    if type(positions) is range:
        return len(positions)
    return _length(positions.start, positions.stop, positions.step)


@of_numbers
def _bound(which: int, size: int, *bounds: int | None) -> int:
    return slice(*bounds).indices(size)[which]


def sliced(size: int, part: slice) -> range:
    """`range(size)[part]`."""
    bounds = part.start, part.stop, part.step
    if Symbol not in map(type, (size, *bounds)):
        return range(size)[part]
    step = 1 if part.step is None else as_int(part.step)
    from_first = step > 0 and type(part.start) is not Symbol and not part.start
    return span(0 if from_first else _bound(0, size, *bounds), _bound(1, size, *bounds), step)
