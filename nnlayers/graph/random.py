"""Counter-based random numbers, which replay, recomputation and every backend draw alike."""

from __future__ import annotations

import itertools
import math
import secrets
import threading
import weakref
from typing import Any

import numpy as np

from nnlayers.graph.composite import overwrite
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.edits import next_serial
from nnlayers.graph.elementwise import Arange
from nnlayers.graph.formula import Formula, elementwise
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import reshape, window
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int, apply

# The arrays of one draw differ in the bits of the index above any array's size.
_STREAM_SHIFT = 48
_SEED_GAP = 0x1E3779B97F4A7C15  # Far from the seeds that people choose.


def fresh_state(seed: int) -> np.ndarray:
    """A generator's key and the number of draws so far."""
    return np.array([int(seed) % 2**63, 0], np.int64)


class _ThreadStates(threading.local):
    """Each thread has a generator, so that none advances another's in the middle of a step."""

    own: Variable | None = None
    #: The seeds of threads that set none. They follow from the main thread's.
    _seeds = itertools.count(secrets.randbits(63), _SEED_GAP)

    def get(self) -> Variable:
        if self.own is None:
            self.own = Variable.from_numpy_array(fresh_state(next(self._seeds)))
        return self.own

    def seed(self, value: int) -> None:
        self.get().d = fresh_state(value)
        if threading.current_thread() is threading.main_thread():
            _ThreadStates._seeds = itertools.count(int(value) + _SEED_GAP, _SEED_GAP)


#: The generator of every random function that a thread calls with no seed.
THREAD_STATE = _ThreadStates()
#: Stands for that generator inside expansions, which threads share.
UNSEEDED = Variable.from_numpy_array(fresh_state(0))
#: The living generators of the nodes that have a seed of their own, oldest first.
SEEDED_STATES: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()


class Seed(int):
    """The `seed` argument of one node, with the generator that belongs to that node."""

    state: Variable

    def __init__(self, value: int) -> None:
        self.state = Variable.from_numpy_array(fresh_state(value))
        SEEDED_STATES[next_serial()] = self.state

    def _identity(self) -> tuple[Any, ...]:
        return (self.state,)


@elementwise
def _advance(state: Int, field: Int) -> Int:
    return state + field


@elementwise
def _bits(key: Int, draw: Int, index: Int, *, stream: int) -> Int:
    return apply("philox", key, draw, index + (stream << _STREAM_SHIFT))


@elementwise
def _uniform(key: Int, draw: Int, index: Int, *, stream: int) -> Expr:
    # 23 bits and a half step are exact in float32, and never round to 0 or 1.
    return (s.shift_right(_bits(key, draw, index, stream=stream), 9) + 0.5) * 2.0**-23


@elementwise
def _is_below(key: Expr, draw: Expr, index: Expr, *, stream: int, limit: float) -> Expr:
    # With no input annotated Int, a whole `limit` stays an integer.
    bits: Expr = _bits(key, draw, index, stream=stream)
    return bits < limit


class Draws:
    """Inside an `@operation`: independent arrays, drawn anew at each forward.

    Pass on the operation's own `seed` argument, if it has one.
    """

    def __init__(self, seed: int = -1) -> None:
        state = seed.state if isinstance(seed, Seed) else UNSEEDED
        self._counter = [reshape(window(state, slice(i, i + 1)), ()) for i in range(2)]
        overwrite(state, _advance(state, Arange(2)()))
        self._streams = itertools.count()

    def _next(self, draw: Formula, shape: Shape, **settings: float) -> Variable:
        index = reshape(Arange(math.prod(shape))(), shape)
        with widened():
            values: Variable = draw(*self._counter, index, stream=next(self._streams), **settings)
        return values

    def bits(self, shape: Shape) -> Variable:
        """Integers in [0, 2 ** 32)."""
        return self._next(_bits, shape)

    def chance(self, shape: Shape, p: float) -> Variable:
        """`uniform(shape) < p`, as a test of the bits themselves."""
        steps = float(CONTEXT.get().wide_dtype.type(p)) * 2**23
        return self._next(_is_below, shape, limit=math.ceil(steps - 0.5) << 9)

    def uniform(self, shape: Shape) -> Variable:
        """Values in (0, 1)."""
        return self._next(_uniform, shape)


def uniform(shape: Shape, seed: int = -1) -> Variable:
    """The one array of an operation that needs no other `Draws`."""
    return Draws(seed).uniform(shape)
