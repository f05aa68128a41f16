"""Reducers: how a kernel combines the terms along its reduce or scan axes.

A reducer's state is a tuple, and `merge` is associative, so a schedule may cut the terms up in any
way. In an expression, a `reduce` node holds the terms, and a `part` node picks one of its results.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Kind, apply, constant, convert, node

State: TypeAlias = tuple[Expr, ...]
Axes: TypeAlias = tuple[int, ...]
_LARGEST_INT = 2**63 - 1


@dataclasses.dataclass(frozen=True, eq=False)
class Reducer:
    identity: tuple[float, ...]
    merge: Callable[[State, State], State]
    #: The reference: `numpy(axes, *terms)` gives the state, with `axes` kept.
    numpy: Callable[..., Sequence[Any]]
    #: Takes in one term, where a term is not itself a state.
    update: Callable[[State, State], State] | None = None
    #: Whether the first part counts the terms, so that neighbouring outputs can share it.
    counts: bool = False

    def start(self, kinds: Sequence[Kind]) -> State:
        def of_kind(value: float, kind: Kind) -> Expr:
            if kind is Kind.INT:
                value = int(max(-_LARGEST_INT - 1, min(value, _LARGEST_INT)))
            return convert(constant(value), kind)

        return tuple(map(of_kind, self.identity, kinds))

    def add(self, state: State, terms: State) -> State:
        return (self.update or self.merge)(state, terms)

    @functools.cached_property
    def of_states(self) -> Reducer:
        """The reducer whose terms are this one's states."""
        return dataclasses.replace(self, update=None)


def reduced(reducer: Reducer, *terms: Expr) -> State:
    """The state after all terms on the kernel's reduce axes, or after each one on its scan axis."""
    return parts_of(node("reduce", terms, terms[0].kind, reducer))


def parts_of(reduction: Expr) -> State:
    terms, size = reduction.args, len(reduction.payload.identity)
    kinds = [term.kind for term in terms] if len(terms) == size else [Kind.FLOAT] * size
    return tuple(node("part", (reduction,), kind, i) for i, kind in enumerate(kinds))


def start_of(reduction: Expr) -> State:
    reducer: Reducer = reduction.payload
    return reducer.start([part.kind for part in parts_of(reduction)])


def _total(axes: Axes, x: np.ndarray) -> list[Any]:
    # NumPy adds one by one along outer axes, which loses float32's digits on long sums.
    wide = np.float64 if x.dtype == np.float32 else x.dtype
    return [x.sum(axes, wide, keepdims=True).astype(x.dtype, copy=False)]


def _simple(identity: float, combine: Callable[[Expr, Expr], Expr], ufunc: np.ufunc) -> Reducer:
    return Reducer(
        (identity,),
        lambda a, b: (combine(a[0], b[0]),),
        lambda axes, x: [ufunc.reduce(x, axes, keepdims=True)],
    )


def _with_index(extreme: Reducer, beats: Callable[[Expr, Expr], Expr]) -> Reducer:
    """An extreme and its index. NaN beats all, and the least index wins a tie."""

    def merge(a: State, b: State) -> State:
        earlier = b[1] < a[1]
        ordinary = beats(b[0], a[0]) | (b[0] == a[0]) & earlier
        wins = ordinary | (b[0] != b[0]) & ((a[0] == a[0]) | earlier)
        return s.where(wins, b[0], a[0]), s.where(wins, b[1], a[1])

    def numpy(axes: Axes, x: np.ndarray, index: np.ndarray) -> list[Any]:
        (best,) = extreme.numpy(axes, x)
        return [
            best,
            np.where((x == best) | (x != x), index, _LARGEST_INT).min(axes, keepdims=True),
        ]

    return Reducer((*extreme.identity, math.inf), merge, numpy)


def _merge_moments(a: State, b: State) -> State:
    count, gap = a[0] + b[0], b[1] - a[1]
    share = b[0] * apply("per_count", s.maximum(count, 1))
    return count, a[1] + gap * share, a[2] + b[2] + gap * (a[0] * share) * gap


def _update_moments(state: State, terms: State) -> State:
    count, gap = state[0] + 1, terms[0] - state[1]
    mean = state[1] + gap * apply("per_count", count)
    return count, mean, state[2] + gap * (terms[0] - mean)


def _moments(axes: Axes, x: np.ndarray) -> list[Any]:
    mean = x.mean(axes, np.float64, keepdims=True)
    squares = np.square(x - mean).sum(axes, keepdims=True)
    return [np.asarray(part, x.dtype) for part in (x.size // mean.size, mean, squares)]


def _merge_recurrences(a: State, b: State) -> State:
    # The gain of a stretch may overflow where the running value, being 0, never does.
    return a[0] * b[0], s.where((a[1] == 0) & (b[0] == b[0]), b[1], b[0] * a[1] + b[1])


def _run_recurrence(axes: Axes, gain: np.ndarray, x: np.ndarray) -> list[Any]:
    y = np.array(x)
    gains, values = (np.moveaxis(array, axes[0], 0) for array in (gain, y))
    for i in range(1, len(values)):
        values[i] += gains[i] * values[i - 1]
    return [np.cumprod(gain, axes[0]), y]


def _log_add(a: Expr, b: Expr) -> Expr:
    return s.maximum(a, b) + s.log1p(s.exp(s.where(a == b, 0.0, -abs(a - b))))


_MAX, _MIN = _simple(-math.inf, s.maximum, np.maximum), _simple(math.inf, s.minimum, np.minimum)
REDUCERS = {
    "sum": Reducer((0,), lambda a, b: (a[0] + b[0],), _total),
    "prod": _simple(1, Expr.__mul__, np.multiply),
    "max": _MAX,
    "min": _MIN,
    "argmax": _with_index(_MAX, Expr.__gt__),
    "argmin": _with_index(_MIN, Expr.__lt__),
    "logsumexp": _simple(-math.inf, _log_add, np.logaddexp),
    # Welford's count, mean and sum of squared deviations, which no outlier can cancel.
    "moments": Reducer((0, 0, 0), _merge_moments, _moments, _update_moments, counts=True),
}
SCANS = {
    "sum": Reducer((0,), REDUCERS["sum"].merge, lambda axes, x: [np.cumsum(x, axes[0])]),
    "prod": Reducer(
        (1,),
        lambda a, b: (_merge_recurrences((b[0], a[0]), (b[0], constant(0)))[1],),
        lambda axes, x: [np.cumprod(x, axes[0])],
        REDUCERS["prod"].merge,
    ),
    # y[i] = gain[i] * y[i - 1] + x[i], whose state is the product of the gains, and y.
    "linear": Reducer(
        (1, 0), _merge_recurrences, _run_recurrence, lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1])
    ),
}
