"""Batches from arrays in memory, gathered on the host or inside a graph on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from nnlayers.functions.indexing.rows import take
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable

__all__ = ["ArrayIterator"]


class ArrayIterator:
    """Endless batches of the rows of `arrays`. A batch wraps across the end of an epoch.

    `next()` gives NumPy arrays. To keep the data on a GPU, build the network on `as_variables()`
    and call `advance()` before each step.

    Args:
        batch_size: the rows in each of this rank's batches.
        shuffle: take each epoch in a new order, which depends only on `seed` and the epoch.
        rank, ranks: take this share of each run of `ranks * batch_size` rows.
    """

    def __init__(
        self,
        arrays: Sequence[ArrayLike],
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        *,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        if not isinstance(arrays, (list, tuple)):
            raise TypeError(f"arrays must be a list of arrays, got {type(arrays).__name__}")
        self._arrays = [np.asarray(array) for array in arrays]
        lengths = {array.shape[:1] for array in self._arrays}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            shapes = [array.shape for array in self._arrays]
            raise ValueError(f"arrays must share a first axis that is not empty, got {shapes}")
        if not 0 <= rank < ranks:
            raise ValueError(f"rank must be at least 0 and below ranks={ranks}, got {rank}")
        self.size = len(self._arrays[0])
        self.batch_size = checked_batch_size(batch_size)
        self._shuffle, self._seed = bool(shuffle), int(seed)
        self._rank, self._ranks = rank, ranks
        self._consumed = 0
        self._ordered: tuple[int, np.ndarray] | None = None
        self._index = Variable.from_numpy_array(self._rows(0))
        self._tables: list[Variable] = []

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self._consumed // self.size

    @property
    def position(self) -> int:
        """The rows taken in the present epoch, by all ranks."""
        return self._consumed % self.size

    def as_variables(self) -> tuple[Variable, ...]:
        """The current batch, as part of whichever graph reads it.

        The arrays go to the context's device once. Integers keep their type there.
        """
        if not self._tables:
            wide = CONTEXT.get().wide_dtype
            stored = (a.astype(wide, copy=False) if is_float(a.dtype) else a for a in self._arrays)
            self._tables = [Variable.from_numpy_array(array) for array in stored]
        with widened():  # Or a 16-bit context would convert whole tables at every step.
            return tuple(take(table, self._index) for table in self._tables)

    def advance(self) -> None:
        """Make the next batch the current one. Only its row numbers go to the device."""
        self._index.d = self._rows(self._consumed)
        self._consumed += self.batch_size * self._ranks

    def next(self) -> tuple[np.ndarray, ...]:
        """Advance, and return a copy of that batch."""
        self.advance()
        rows = self._index.data.get_data("r")
        return tuple(array[rows] for array in self._arrays)

    __next__ = next

    def __iter__(self) -> Self:
        return self

    def get_state(self) -> dict[str, Any]:
        """Where it stands, for a checkpoint. Every rank has the same state."""
        return {"size": self.size, "seed": self._seed, "consumed": self._consumed}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Continue from `get_state`'s result."""
        if state["size"] != self.size:
            raise ValueError(f"the saved iterator had {state['size']} rows, not {self.size}")
        self._seed, self._consumed = int(state["seed"]), int(state["consumed"])
        self._ordered = None

    def _rows(self, consumed: int) -> np.ndarray:
        start = consumed + self._rank * self.batch_size
        stop = start + self.batch_size
        pieces = []
        while start < stop:
            epoch, position = divmod(start, self.size)
            pieces.append(self._order(epoch)[position : position + stop - start])
            start += len(pieces[-1])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _order(self, epoch: int) -> np.ndarray:
        if self._ordered is None or self._ordered[0] != epoch:
            order = np.arange(self.size, dtype=np.int64)
            if self._shuffle:
                # RandomState's stream is frozen, so a checkpoint outlives NumPy's releases.
                np.random.RandomState([self._seed, epoch]).shuffle(order)
            self._ordered = (epoch, order)
        return self._ordered[1]


def checked_batch_size(batch_size: int) -> int:
    if batch_size < 1 or batch_size != int(batch_size):
        raise ValueError(f"batch_size must be a positive integer, got {batch_size!r}")
    return int(batch_size)
