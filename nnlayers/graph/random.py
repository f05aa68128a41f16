"""Counter-based random numbers, which replay, recomputation and every backend draw alike."""

from __future__ import annotations

import math
import secrets
import weakref
from typing import Any

import numpy as np

from nnlayers.graph.composite import overwrite
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import Arange
from nnlayers.graph.formula import elementwise
from nnlayers.graph.node import next_serial
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import reshape, window
from nnlayers.kernels import scalar as s
from nnlayers.kernels.expression import Expr, Int, apply


def fresh_state(seed: int) -> np.ndarray:
    """A generator's key and the number of draws so far."""
    return np.array([int(seed) % 2**63, 0], np.int64)


#: The generator of every random function that is given no seed.
GLOBAL_STATE = Variable.from_numpy_array(fresh_state(secrets.randbits(63)))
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
def _uniform(key: Int, draw: Int, index: Int) -> Expr:
    # 23 bits and a half step are exact in float32, and never round to 0 or 1.
    return (s.shift_right(apply("philox", key, draw, index), 9) + 0.5) * 2.0**-23


def uniform(shape: Shape, seed: int = -1) -> Variable:
    """Inside an `@operation`: values in (0, 1), drawn anew at each forward.

    Pass on the operation's own `seed` argument, if it has one.
    """
    state = seed.state if isinstance(seed, Seed) else GLOBAL_STATE
    key, draw = (reshape(window(state, slice(i, i + 1)), ()) for i in range(2))
    overwrite(state, _advance(state, Arange(2)()))
    with widened():
        values: Variable = _uniform(key, draw, reshape(Arange(math.prod(shape))(), shape))
    return values
