"""Batching rules for nests: the same nest inside one more loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nnlayers.ir.affine import Affine
from nnlayers.ir.nest import Nest, Read
from nnlayers.ir.recurrence import Recurrence
from nnlayers.notation.run_nest import RunNest
from nnlayers.notation.run_recurrence import RunRecurrence
from nnlayers.notation.run_stream import SumOverStates
from nnlayers.transforms.batch import Batch
from nnlayers.transforms.batching_rules import rule


def _for_each_sample(nest: Nest, inputs: Sequence[Batch]) -> Nest:
    """Any operands after `inputs` are states, which every sample has for itself."""
    size, sample = inputs[0].size, Affine.variable(0)
    mapped = [k >= len(inputs) or inputs[k].mapped for k in range(len(nest.operands))]
    later = {variable: Affine.variable(variable + 1) for variable in range(len(nest.extents))}
    nest = nest.in_terms_of((size, *nest.extents), later)
    leaves = tuple(
        leaf._replace(subscripts=(sample, *leaf.subscripts))
        if isinstance(leaf, Read) and mapped[leaf.operand]
        else leaf
        for leaf in nest.leaves
    )
    return replace(
        nest,
        operands=tuple((size,) * flag + x for x, flag in zip(nest.operands, mapped, strict=True)),
        leaves=leaves,
        shape=(size, *nest.shape),
        target=(sample, *nest.target),
    )


def _each_recurrence(recurrence: Recurrence, inputs: Sequence[Batch]) -> Recurrence:
    nests = tuple(_for_each_sample(nest, inputs) for nest in recurrence.nests)
    return replace(recurrence, nests=nests, time=recurrence.time + 1)


@rule(RunNest)
def _nest(function: RunNest, *inputs: Batch) -> Any:
    return RunNest(_for_each_sample(function.nest, inputs))(*(x.value for x in inputs))


@rule(RunRecurrence)
def _recurrence(function: RunRecurrence, *inputs: Batch) -> Any:
    return RunRecurrence(_each_recurrence(function.recurrence, inputs))(*(x.value for x in inputs))


@rule(SumOverStates)
def _sum_over_states(function: SumOverStates, *inputs: Batch) -> Any:
    states = tuple(_each_recurrence(state, inputs) for state in function.states)
    sums = tuple(_for_each_sample(nest, inputs) for nest in function.sums)
    return SumOverStates(states, sums)(*(x.value for x in inputs))
