"""Nests evaluated with NumPy, a block of points at a time: the reference for generated code."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nnlayers.kernels.evaluate import Evaluator, reduce_array
from nnlayers.kernels.expression import argument
from nnlayers.kernels.nests.affine import Affine, Guard
from nnlayers.kernels.nests.nest import NO_RANK, Nest, Read

#: No temporary, apart from one copy of the output, has more elements.
BLOCK_POINTS = 1 << 18


def evaluate(nest: Nest, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    """Fill `outputs` from a nest that `as_gather` made."""
    real, kept = outputs[0].dtype, len(nest.kept)
    slots = [argument(k, value.kind) for k, value in enumerate(nest.values * 2)]
    merge = Evaluator(nest.merge(slots[: len(outputs)], slots[len(outputs) :]), real)
    terms = Evaluator(nest.values, real)
    totals = [
        np.full(nest.extents[:kept], identity, output.dtype)
        for identity, output in zip(nest.identities, outputs, strict=True)
    ]
    for block in _blocks(nest.extents):
        point = np.ix_(*(np.arange(r.start, r.stop) for r in block))
        values = terms([_leaf(nest, leaf, inputs, point) for leaf in nest.leaves])
        if nest.guards:
            holds = _hold(nest.guards, point)
            values = [np.where(holds, *pair) for pair in zip(values, nest.identities, strict=True)]
        shape = tuple(map(len, block))
        partial = _reduce(nest, [np.broadcast_to(value, shape) for value in values])
        where = tuple(slice(r.start, r.stop) for r in block[:kept])
        merged = merge([total[where] for total in totals] + partial)
        for total, value in zip(totals, merged, strict=True):
            total[where] = value
    covered = [nest.count(subscript.variables) for subscript in nest.target]
    for output, total in zip(outputs, totals, strict=True):
        output[...] = total.reshape(covered)[tuple(map(slice, nest.shape))]


def _blocks(extents: Sequence[int]) -> Iterable[tuple[range, ...]]:
    lengths = list(extents)
    while math.prod(lengths) > BLOCK_POINTS:
        longest = lengths.index(max(lengths))
        lengths[longest] = -(-lengths[longest] // 2)
    pieces = [
        [range(start, min(start + length, n)) for start in range(0, n, length)]
        for n, length in zip(extents, lengths, strict=True)
    ]
    return itertools.product(*pieces)


def _hold(guards: Iterable[Guard], point: Sequence[np.ndarray]) -> Any:
    holds: Any = True
    for guard in guards:
        value = guard.value.at(point)
        holds = holds & ((value >= 0) & (value < guard.size))
    return holds


def _leaf(
    nest: Nest, leaf: Read | Affine, inputs: Sequence[np.ndarray], point: Sequence[np.ndarray]
) -> Any:
    if isinstance(leaf, Affine):
        return leaf.at(point)
    x = inputs[leaf.operand]
    index = tuple(subscript.at(point) for subscript in leaf.subscripts)
    checks = nest.checks(leaf.subscripts, x.shape)
    if not checks:
        return x[index]
    inside = x[tuple(np.clip(i, 0, n - 1) for i, n in zip(index, x.shape, strict=True))]
    return np.where(_hold(checks, point), inside, x.dtype.type(leaf.padding))


def _reduce(nest: Nest, values: list[np.ndarray]) -> list[np.ndarray]:
    axes = tuple(nest.reduced)
    results = [reduce_array(nest.reduction, values[0], axes)]
    if len(values) == 2:
        attains = (values[0] == results[0]) | np.isnan(values[0])
        results.append(reduce_array("min", np.where(attains, values[1], NO_RANK), axes))
    return [result.squeeze(axes) for result in results]
