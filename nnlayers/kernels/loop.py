"""A loop over strided arrays: what the fuser makes, and what each backend renders."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nnlayers.kernels.expression import Expr, walk


class Access(NamedTuple):
    """An array as the loop sees it: a stride in elements, 0 or negative too, for each axis."""

    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    alignment: int  # A power of two that divides the first element's address.


class Position(NamedTuple):
    """An integer that needs no memory: `offset` plus the strided sum of the loop's indices."""

    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True, eq=False)
class Loop:
    """`stores[k] = results[k]` at every point of `shape`, whose last axis is the innermost.

    `argument(i)` is `loads[i]`, and the arguments after those are `positions`. A `reduce` node
    combines its operand over the `reduced` axes, and a store of stride 0 there is written once.
    Values that vary along the reduced axes may use a reduction's result, as in softmax.

    A store may overwrite a load of the same strides, so read a point before writing it. Arrays
    overlap in no other way. No axis is empty, and there is at least one.
    """

    shape: tuple[int, ...]
    reduced: tuple[bool, ...]
    real: np.dtype[Any]
    loads: tuple[Access, ...]
    positions: tuple[Position, ...]
    stores: tuple[Access, ...]
    results: tuple[Expr, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reduced_size(self) -> int:
        return math.prod(n for n, reduced in zip(self.shape, self.reduced, strict=True) if reduced)

    def is_swept(self, strides: tuple[int, ...]) -> bool:
        """Whether an access moves along a reduced axis."""
        return any(step and reduced for step, reduced in zip(strides, self.reduced, strict=True))

    @cached_property
    def nodes(self) -> list[Expr]:
        return walk(self.results)

    @cached_property
    def swept(self) -> set[Expr]:
        """The nodes that vary along the reduced axes."""
        operands = [operand.strides for operand in self.loads + self.positions]
        found: set[Expr] = set()
        for e in self.nodes:
            if e.op == "argument":
                if self.is_swept(operands[e.payload]):
                    found.add(e)
            elif e.op != "reduce" and any(arg in found for arg in e.args):
                found.add(e)
        return found

    @cached_property
    def sweeps(self) -> list[Sweep]:
        """The passes over the reduced axes, in order. The last one makes every swept store."""
        depth: dict[Expr, int] = {}
        for e in self.nodes:
            depth[e] = max((depth[arg] for arg in e.args), default=0) + (e.op == "reduce")
        reductions = [e for e in self.nodes if e.op == "reduce"]
        stores = [k for k, store in enumerate(self.stores) if self.is_swept(store.strides)]
        count = max(
            [depth[e] for e in reductions] + [depth[self.results[k]] + 1 for k in stores], default=0
        )
        return [
            Sweep([e for e in reductions if depth[e] == i], stores if i == count else [])
            for i in range(1, count + 1)
        ]


class Sweep(NamedTuple):
    reductions: list[Expr]
    stores: list[int]


@dataclass(frozen=True, eq=False)
class Epilogue:
    """A formula that a function applies to its first output before storing it.

    `argument(0)` is that output, and the next arguments are `operands`, whose strides run over
    the output's axes. `result` is stored as `dtype`, in the output's layout.
    """

    result: Expr
    dtype: np.dtype[Any]
    operands: tuple[Access, ...]
