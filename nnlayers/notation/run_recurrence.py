"""RunRecurrence: the Function behind a statement that reads its own result."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import add, dtype_for
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Arrays, Function, Gradients, Role, Specs, Variables
from nnlayers.graph.spec import Spec
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.evaluate import Evaluator, evaluate
from nnlayers.ir.expression import Expr, Int, argument, kind_of
from nnlayers.ir.kernel import Access, KernelIR, Position
from nnlayers.ir.nest import Nest
from nnlayers.ir.recurrence import Recurrence, copying, with_common_operands
from nnlayers.notation.run_nest import RunNest, run_nest


class State(enum.Enum):
    """Stands among a nest's operands for an array that is not computed yet."""

    OWN = enum.auto()
    GRADIENT = enum.auto()


#: A nest with its operands: Variables, States, and None for one that it ignores.
Call = tuple[Nest, Sequence[Any]]
Operand = TypeVar("Operand", Access, Position)


class RunRecurrence(Function):
    """The state of `recurrence`, whose other operands are the inputs. It never has 16 bits."""

    roles = (Role.STORED,)

    def __init__(self, recurrence: Recurrence) -> None:
        self.recurrence = recurrence

    def setup(self, inputs: Specs) -> Specs:
        kinds = [kind_of(x.dtype) for x in inputs]
        self.kinds = (*kinds, self.recurrence.kind(kinds))
        return (Spec(self.recurrence.shape, dtype_for(self.kinds[-1], self.context.widened())),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        recurrence, (state,), real = self.recurrence, outputs, self.context.wide_dtype
        # A step may read elements that it then discards, so they must hold numbers.
        state[...] = 0
        term = np.empty_like(np.take(state, [0], recurrence.time))
        arrays = [*inputs, state, term]
        layouts = [(x.dtype, Spec(x.shape, x.dtype).strides) for x in arrays]
        pair = tuple(argument(k, self.kinds[-1]) for k in range(2))
        merge = Evaluator(recurrence.reducer.merge(pair[:1], pair[1:]), real)
        nests = recurrence.gathers(self.kinds)
        kernels = [_into_one_step(nest, recurrence.time).kernel(layouts, real) for nest in nests]
        for t in range(state.shape[recurrence.time])[:: -1 if recurrence.reverse else 1]:
            total = None
            for nest, kernel in zip(nests, kernels, strict=True):
                at = {v: t // c % nest.extents[v] for v, c in nest.target[recurrence.time].terms}
                evaluate(_fixed(kernel, at), arrays)
                (total,) = [term.copy()] if total is None else merge([total, term])
            state[(slice(None),) * recurrence.time + (slice(t, t + 1),)] = total

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        recurrence, operands = self.recurrence, [*inputs, *outputs]
        with widened():
            winners = _winners(recurrence, operands)
        own, others = summands(recurrence, operands, winners)
        gradient = grads[0]
        if own:
            calls = [(copying(recurrence.shape), grads), *own]
            gradient = run_recurrence(
                calls, State.GRADIENT, recurrence.time, not recurrence.reverse
            )
        parts = (
            (k, run_nest(nest, [gradient if x is State.GRADIENT else x for x in xs]))
            for k, (nest, xs) in others
        )
        return summed(parts, len(inputs))


def run_recurrence(calls: Iterable[Call], own: State, time: int, reverse: bool) -> Variable:
    """The array into which all `calls` reduce, and which they read as `own`."""
    nests, inputs = with_common_operands(calls, [own])
    state: Variable = RunRecurrence(Recurrence(tuple(nests), len(inputs), time, reverse))(*inputs)
    return state


def summands(
    recurrence: Recurrence, operands: Sequence[Any], winners: Sequence[Variable | None]
) -> tuple[list[Call], list[tuple[int, Call]]]:
    """What later steps add to the state's gradient, and what that adds to each other operand's."""
    found: list[tuple[int, Call]] = [
        (k, (summand, [*operands, State.GRADIENT, ranks]))
        for nest, ranks in zip(recurrence.nests, winners, strict=True)
        for k, summand in nest.gradients()
    ]
    own = [call for k, call in found if k == recurrence.state]
    return own, [(k, call) for k, call in found if k != recurrence.state]


def summed(parts: Iterable[tuple[int, Variable]], count: int) -> Gradients:
    totals: list[Variable | None] = [None] * count
    for k, part in parts:
        total = totals[k]
        totals[k] = part if total is None else add(total, part)
    return tuple(totals)


def _winners(recurrence: Recurrence, operands: Sequence[Variable]) -> list[Variable | None]:
    """Each nest's last operand in `Nest.gradients`. A nest whose extreme loses has the rank -1."""
    reduction = recurrence.nests[0].reduction
    if reduction in ("sum", "logsumexp"):
        return [None if reduction == "sum" else operands[recurrence.state]] * len(recurrence.nests)
    (best, rank), *later = (RunNest(nest.ranked())(*operands) for nest in recurrence.nests)
    ranks = [rank]
    for value, rank in later:
        best, wins = _contest(best, value, least=reduction == "min")
        ranks = [*(_rank_if(earlier, ~wins) for earlier in ranks), _rank_if(rank, wins)]
    return ranks


@elementwise
def _contest(earlier: Expr, later: Expr, *, least: bool) -> tuple[Expr, Expr]:
    wins = (later < earlier if least else later > earlier) | (later != later) & (earlier == earlier)
    return s.where(wins, later, earlier), wins


@elementwise
def _rank_if(rank: Int, wins: Expr) -> Int:
    return s.where(wins, rank, -1)


def _into_one_step(nest: Nest, time: int) -> Nest:
    """A gather that writes every step to the same place, in an output that has one step."""
    shape = tuple(1 if axis == time else n for axis, n in enumerate(nest.shape))
    target = tuple(at * (axis != time) for axis, at in enumerate(nest.target))
    return replace(nest, shape=shape, target=target)


def _fixed(kernel: KernelIR, at: Mapping[int, int]) -> KernelIR:
    """The part of `kernel` in which some axes have the given indices."""

    def moved(x: Operand) -> Operand:
        x = x._replace(offset=x.offset + sum(x.strides[axis] * i for axis, i in at.items()))
        return x._replace(guards=tuple(map(moved, x.guards))) if isinstance(x, Access) else x

    return replace(
        kernel,
        shape=tuple(1 if axis in at else n for axis, n in enumerate(kernel.shape)),
        loads=tuple(map(moved, kernel.loads)),
        positions=tuple(map(moved, kernel.positions)),
    )
