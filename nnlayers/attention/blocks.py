"""Attention in NumPy, a block of queries at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnlayers.attention.formula import VALUE, Normalizer, Weighting
from nnlayers.attention.visibility import visibility_of
from nnlayers.graph.spec import Array
from nnlayers.ir.evaluate import Block, Evaluator
from nnlayers.ir.expression import Expr

#: A block has about this many scores.
BLOCK_SCORES = 1 << 18
#: Products of fewer rows are slow.
_FEWEST_QUERIES = 32
_ALL = slice(None)


class Blocks:
    """One call. A block is a slice of each axis of the scores."""

    def __init__(
        self, weighting: Weighting, inputs: Sequence[Array], trained: Sequence[int] = ()
    ) -> None:
        self.weighting, self.trained = weighting, trained
        self.q, self.k, self.v, *operands = inputs
        self.shape = (*self.q.shape[:-1], self.k.shape[-2])
        self.arrays = (*np.ix_(*map(np.arange, self.shape)), *operands)
        # A hidden key's inf or NaN still spreads, since it is multiplied by 0.
        self.visibility = visibility_of(weighting, trained) if _are_finite(*inputs[:3]) else None

    def attend(self, y: Array) -> None:
        for rows in self._rows():
            block, _, normalized, _ = self._forward(rows)
            weights = self._apply(self.weighting.values[1], block, normalized)
            y[rows] = weights @ _keyed(self.v, block)

    def differentiate(self, dy: Array, gradients: Sequence[Array]) -> None:
        """Fill the gradients of q, k, v and the trained operands."""
        weighting, (dq, dk, dv, *rest) = self.weighting, gradients
        of_operands = [weighting.derivatives(weighting.operands[i]) for i in self.trained]
        of_value = weighting.derivatives(VALUE)
        if not _are_finite(dy):
            self.visibility = None
        for gradient in gradients:
            gradient[...] = 0

        def back(stage: int, block: Block, value: Array, incoming: Array) -> Array:
            """Go back through `score`, which is stage 0, or through `weight`."""
            for gradient, trees in zip(rest, of_operands, strict=True):
                _add(_part(gradient, block), self._apply(trees[stage], block, value, incoming))
            return self._apply(of_value[stage], block, value, incoming)

        for rows in self._rows():
            block, products, normalized, seeing = self._forward(rows)
            weights = self._apply(weighting.values[1], block, normalized)
            _add(_keyed(dv, block), weights.mT @ dy[rows])
            slopes = back(1, block, normalized, dy[rows] @ _keyed(self.v, block).mT)
            if weighting.normalizer is not Normalizer.NONE:
                mean = (slopes * normalized).sum(-1, keepdims=True)
                slopes = np.where(seeing, normalized * (slopes - mean), 0)
            slopes = back(0, block, products, slopes)
            dq[rows] = slopes @ _keyed(self.k, block)
            _add(_keyed(dk, block), slopes.mT @ self.q[rows])

    def _rows(self) -> Iterator[Block]:
        """Slices of all axes but the keys', which between them cover the scores."""
        *sizes, keys = self.shape
        rows, steps = max(BLOCK_SCORES // keys, _FEWEST_QUERIES), []
        for n in reversed(sizes):
            steps.append(max(1, min(n, rows)))
            rows //= n
        pairs = zip(sizes, reversed(steps), strict=True)
        return itertools.product(
            *([slice(i, i + step) for i in range(0, n, step)] for n, step in pairs)
        )

    def _forward(self, rows: Block) -> tuple[Block, Array, Array, Any]:
        """The visible block, its products, its normalized scores, and the rows that see keys."""
        for keys in (self._visible_keys(rows), _ALL):
            block = (*rows, keys)
            products = self.q[rows] @ _keyed(self.k, block).mT
            scores = self._apply(self.weighting.values[0], block, products)
            normalized, seeing, is_whole = self._normalized(scores)
            if keys is _ALL or (is_whole and _are_finite(normalized)):
                break
        return block, products, normalized, seeing

    def _visible_keys(self, rows: Block) -> slice:
        if self.visibility is None:
            return _ALL
        visible = self._evaluate(self.visibility.visible, (*rows, _ALL))
        seen = np.any(visible, axis=tuple(range(np.ndim(visible) - 1)))
        found = np.flatnonzero(np.broadcast_to(seen, self.shape[-1]))
        return slice(found[0], found[-1] + 1) if found.size else slice(1)

    def _normalized(self, scores: Array) -> tuple[Array, Any, bool]:
        """Also which rows see any key, and whether skipped keys would have changed nothing."""
        normalizer = self.weighting.normalizer
        if normalizer is Normalizer.NONE:
            return scores, True, True
        peak = scores.max(-1, keepdims=True)
        seeing = (peak != -math.inf) | (normalizer is Normalizer.SOFTMAX)
        exponentials = np.exp(scores - np.where(seeing, peak, 0))
        exponentials /= np.where(seeing, exponentials.sum(-1, keepdims=True), 1)
        is_whole = self.visibility is None or peak.min() >= self.visibility.least_peak
        return exponentials, seeing, is_whole

    def _evaluate(
        self, formula: Expr, block: Block, value: Any = None, incoming: Any = None
    ) -> Any:
        arguments = [value, incoming, *(_part(x, block) for x in self.arrays)]
        return Evaluator([formula], self.q.dtype)(arguments)[0]

    def _apply(
        self, formula: Expr | None, block: Block, value: Array, incoming: Array | None = None
    ) -> Array:
        """The formula in the shape of `value`. None is 0."""
        if formula is None:
            return np.zeros_like(value)
        result = self._evaluate(formula, block, value, incoming)
        return np.ascontiguousarray(np.broadcast_to(result, value.shape))


def _are_finite(*arrays: Array) -> bool:
    return all(np.isfinite(x).all() for x in arrays)


def _part(x: Array, block: Block) -> Array:
    return x[tuple(piece if n > 1 else _ALL for piece, n in zip(block, x.shape, strict=True))]


def _keyed(x: Array, block: Block) -> Array:
    """The part of k, v or their gradients that `block` reads."""
    return _part(x, (*block[:-2], block[-1], _ALL))


def _add(total: Array, terms: Array) -> None:
    axes = tuple(axis for axis, n in enumerate(total.shape) if n != terms.shape[axis])
    total += terms.sum(axes, keepdims=True) if axes else terms
