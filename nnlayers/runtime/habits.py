"""Notices what a program does with a tape's results: which it reads, and whether backward follows.

That decides the plan of the next tape that is like it. Plans may round differently, so checkpoints
keep this record.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from nnlayers.graph.deferred import LOCK
from nnlayers.graph.tape import Tape
from nnlayers.runtime.warm_up import digest_of

_CAPACITY = 256
#: Backward is expected after it has followed so many reads in a row, or so many after a miss.
_STREAK, _STREAK_AFTER_MISS = 2, 16


@dataclass
class Habit:
    #: The positions, on the tape of the calls whose unstored results have been read.
    reads: tuple[int, ...] = ()
    reads_gradients: bool = False
    #: The position of the node at which backward last started.
    root: int = -1
    #: How often backward must still follow a read before it is expected.
    doubts: int = _STREAK
    #: Whether no backward has followed the last read.
    is_waiting: bool = False

    def note_value(self, call: int) -> None:
        self.reads = tuple(sorted({*self.reads, call}))

    def note_gradient(self, call: int) -> None:
        self.reads_gradients = True

    def note_read(self) -> bool:
        """A read runs the tape. Returns whether a backward is expected to follow."""
        if self.is_waiting:
            self.doubts = max(self.doubts, _STREAK) if self.doubts else _STREAK_AFTER_MISS
        self.is_waiting = True
        return not self.doubts

    def note_backward(self, root: int) -> None:
        self.doubts = max(self.doubts - 1, 0 if root == self.root else _STREAK - 1)
        self.root, self.is_waiting = root, False


_habits: dict[str, Habit] = {}


def habit_of(tape: Tape) -> Habit:
    """Tapes with the same functions have one habit, whatever their shapes."""
    name = digest_of(tuple([node.name for node in tape.nodes]))
    with LOCK:
        habit = _habits[name] = _habits.pop(name, Habit())
        if len(_habits) > _CAPACITY:
            del _habits[next(iter(_habits))]
    return habit


def get_record() -> dict[str, dict[str, Any]]:
    """From now on, reads of earlier steps' results teach nothing, since a resumed run has none."""
    with LOCK:
        _habits.update({name: replace(habit) for name, habit in _habits.items()})
        return {name: asdict(habit) for name, habit in _habits.items()}


def set_record(record: Mapping[str, Mapping[str, Any]]) -> None:
    try:
        restored = {name: _checked(Habit(**fields)) for name, fields in record.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"the entry `habits` under `plans` is damaged: {error}") from error
    with LOCK:
        _habits.clear()
        _habits.update(restored)


def _checked(habit: Habit) -> Habit:
    habit.reads = tuple(habit.reads)
    counts = (*habit.reads, habit.root + 1, habit.doubts)
    flags = habit.reads_gradients, habit.is_waiting
    if not all(type(n) is int and n >= 0 for n in counts) or set(map(type, flags)) != {bool}:
        raise ValueError(f"got {habit}")
    return habit
