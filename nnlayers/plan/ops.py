"""The planner's private copy of a graph: values that are written once, and no Variables."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnlayers.graph.context import Mode
from nnlayers.graph.function import Function
from nnlayers.graph.keys import Key
from nnlayers.graph.spec import DType, Shape

#: The passes that the plan being made leaves out, for those that act as classes are chosen.
SKIPPED: Mode[frozenset[str]] = Mode("skipped", frozenset())


class Phase(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2


class ChecksInputs:
    """A base for a Function whose `forward` must run even if nothing reads its outputs."""


class Product:
    """A base for the matrix product. The passes that rearrange products call it again."""


class Origin(NamedTuple):
    """The user's node that an op came from."""

    node: int
    name: str
    line: tuple[str, int]


@dataclass(eq=False, slots=True)
class Value:
    shape: Shape
    dtype: DType


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    function: Function
    extension: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    key: Key
    phase: Phase
    origin: Origin
    #: Whether it is part of the user's node itself, not of its gradient.
    primal: bool
    recompute: bool

    @property
    def must_run(self) -> bool:
        return isinstance(self.function, ChecksInputs) and self.phase is Phase.FORWARD

    def reading(self, inputs: tuple[Value, ...]) -> Op:
        return self if inputs == self.inputs else replace(self, inputs=inputs)


class Store(NamedTuple):
    """A value that ends up in the storage at `slot`. `copy` can put it there."""

    slot: int
    copy: Op


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    #: The values that are read from a storage, as it is before the plan runs.
    loads: dict[Value, int]
    stores: tuple[Store, ...]

    def __str__(self) -> str:
        names = {value: f"slot{slot}" for value, slot in self.loads.items()}
        lines = []
        for op in self.ops:
            names.update({y: f"v{len(names) + i}" for i, y in enumerate(op.outputs)})
            outputs = ", ".join(f"{names[y]}: {y.dtype}{list(y.shape)}" for y in op.outputs)
            inputs = ", ".join(names[x] for x in op.inputs)
            lines.append(f"{outputs} = {op.function.name}({inputs})  [{op.extension}]")
        lines += [f"slot{slot} <- {names[copy.inputs[0]]}" for slot, copy in self.stores]
        return "\n".join(lines)
