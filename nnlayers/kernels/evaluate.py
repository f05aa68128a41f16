"""Expression trees evaluated with NumPy: the reference for generated code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnlayers.kernels.expression import Expr, Kind, walk
from nnlayers.kernels.operators import OPERATORS, REDUCTIONS


def reduce_array(op: str, values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """An entry of `REDUCTIONS` over `axes`, which are kept with size 1."""
    ufunc: Any = OPERATORS[REDUCTIONS[op].operator].numpy
    # NumPy adds one by one along outer axes, which loses float32's digits on long sums.
    wide = np.float64 if op == "sum" and values.dtype == np.float32 else values.dtype
    reduced = ufunc.reduce(values, axis=axes, keepdims=True, dtype=wide)
    return np.asarray(reduced, dtype=values.dtype)


class Evaluator:
    """Computes `roots`, which hold no stated gradients, from arrays that broadcast together."""

    def __init__(self, roots: Sequence[Expr], real: np.dtype[Any]) -> None:
        self._roots = roots
        self._order = walk(roots)
        self._dtypes = {Kind.BOOL: np.dtype(bool), Kind.INT: np.dtype(np.int64), Kind.FLOAT: real}
        last_reader = {arg: e for e in self._order for arg in e.args}
        for root in roots:
            last_reader.pop(root, None)
        self._finished: dict[Expr, list[Expr]] = {}
        for arg, reader in last_reader.items():
            self._finished.setdefault(reader, []).append(arg)

    def __call__(
        self, arrays: Sequence[Any], shape: tuple[int, ...] = (), reduced: tuple[int, ...] = ()
    ) -> list[Any]:
        """`shape` and `reduced` are the domain and its reduced axes, which reductions need."""
        values: dict[Expr, Any] = {}
        for e in self._order:
            operands = [values[arg] for arg in e.args]
            if e.op == "argument":
                values[e] = np.asarray(arrays[e.payload]).astype(self._dtypes[e.kind], copy=False)
            elif not operands:
                values[e] = self._dtypes[e.kind].type(e.payload)
            elif e.op == "convert":
                values[e] = np.asarray(operands[0]).astype(self._dtypes[e.kind])
            elif e.op == "narrow":
                values[e] = np.asarray(operands[0]).astype(e.payload).astype(self._dtypes[e.kind])
            elif e.op == "reduce":
                values[e] = reduce_array(e.payload, np.broadcast_to(operands[0], shape), reduced)
            elif e.op == "checked":
                values[e] = OPERATORS[e.op].numpy(*operands, what=e.payload)
            else:
                values[e] = OPERATORS[e.op].numpy(*operands)
            for arg in self._finished.get(e, ()):
                del values[arg]
        return [values[root] for root in self._roots]
