"""Expressions and kernels evaluated with NumPy: the reference for generated code."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nnlayers.ir.expression import Expr, Kind, argument, walk
from nnlayers.ir.kernel import Access, KernelIR, Position, Sweep
from nnlayers.ir.operators import OPERATORS
from nnlayers.ir.reducers import parts_of

#: A contraction takes this many points at a time, since its domain may dwarf its arrays.
BLOCK_POINTS = 1 << 18
Block = tuple[slice, ...]


class Evaluator:
    """Computes `roots`, which hold no stated gradients, from arrays that broadcast together."""

    def __init__(self, roots: Sequence[Expr], real: np.dtype[Any]) -> None:
        self._roots = roots
        self._order = walk(roots, stop=lambda e: e.op == "part")
        self._dtypes = {Kind.BOOL: np.dtype(bool), Kind.INT: np.dtype(np.int64), Kind.FLOAT: real}
        self.arguments = [e for e in self._order if e.op == "argument"]
        last_reader = {arg: e for e in self._order if e.op != "part" for arg in e.args}
        for root in roots:
            last_reader.pop(root, None)
        self._finished: dict[Expr, list[Expr]] = {}
        for arg, reader in last_reader.items():
            self._finished.setdefault(reader, []).append(arg)

    def __call__(self, arrays: Any, states: Mapping[Expr, Any] = {}) -> list[Any]:
        """`arrays[i]` is `argument(i)`, and `states` has the results of reductions."""
        values: dict[Expr, Any] = {}
        for e in self._order:
            dtype = self._dtypes[e.kind]
            if e.op == "argument":
                values[e] = np.asarray(arrays[e.payload]).astype(dtype, copy=False)
            elif e.op == "part":
                values[e] = states[e]
            elif not e.args:
                values[e] = dtype.type(e.payload)
            elif e.op == "convert":
                values[e] = np.asarray(values[e.args[0]]).astype(dtype)
            elif e.op == "narrow":
                values[e] = np.asarray(values[e.args[0]]).astype(e.payload).astype(dtype)
            else:
                named = {"what": e.payload} if e.op == "checked" else {}
                values[e] = OPERATORS[e.op].numpy(*(values[arg] for arg in e.args), **named)
            for arg in self._finished.get(e, ()):
                del values[arg]
        return [values[root] for root in self._roots]


def evaluate(kernel: KernelIR, arrays: Sequence[np.ndarray]) -> None:
    """Run `kernel`. Offsets count from each array's first element. A guarded one is in C order."""
    for kept in _blocks(kernel, (slice(0, 1),) * len(kernel.shape), kernel.kept):
        states: dict[Expr, Any] = {}
        for sweep in kernel.sweeps:
            for block in _blocks(kernel, kept, kernel.swept):
                _sweep(kernel, arrays, sweep, block, states)
        _sweep(kernel, arrays, kernel.last, kept, states)


def _blocks(kernel: KernelIR, start: Block, axes: Sequence[int]) -> Iterable[Block]:
    """Copies of `start` that between them cover `axes`."""
    lengths = list(kernel.shape)
    while kernel.is_contraction and math.prod(lengths) > BLOCK_POINTS:
        longest = lengths.index(max(lengths))
        lengths[longest] = -(-lengths[longest] // 2)
    pieces = [
        [slice(i, min(i + length, n)) for i in range(0, n, length)] if axis in axes else [own]
        for axis, (own, n, length) in enumerate(zip(start, kernel.shape, lengths, strict=True))
    ]
    return itertools.product(*pieces)


def _sweep(
    kernel: KernelIR, arrays: Sequence[Any], sweep: Sweep, block: Block, states: dict[Expr, Any]
) -> None:
    def computed(roots: Sequence[Expr]) -> list[Any]:
        evaluator = Evaluator(roots, kernel.real)
        leaves = {e.payload: kernel.operand(e) for e in evaluator.arguments}
        return evaluator({i: _read(x, arrays, block) for i, x in leaves.items()}, states)

    shape = [piece.stop - piece.start for piece in block]
    for e in sweep.reductions:
        parts, terms = parts_of(e), (np.broadcast_to(x, shape) for x in computed(e.args))
        state = e.payload.numpy(tuple(kernel.swept), *terms)
        if parts[0] in states:
            a, b = ([argument(2 * p.payload + k, p.kind) for p in parts] for k in range(2))
            pairs = [x for part, new in zip(parts, state, strict=True) for x in (states[part], new)]
            state = Evaluator(e.payload.merge(a, b), kernel.real)(pairs)
        states.update(zip(parts, state, strict=True))
    # Copied first, since one store may overwrite the load that another one returns.
    values = list(map(np.array, computed([kernel.results[k] for k in sweep.stores])))
    for k, value in zip(sweep.stores, values, strict=True):
        store = kernel.stores[k]
        if store.guards:
            places, inside, value = np.broadcast_arrays(*_guarded(store, block), value)
            arrays[store.array].reshape(-1)[places[inside]] = value[inside]
        else:
            np.copyto(_read(store, arrays, block), value, casting="unsafe")


def _read(source: Access | Position, arrays: Sequence[np.ndarray], block: Block) -> Any:
    """The values over `block`, with size 1 on the axes along which they do not move."""
    if isinstance(source, Position):
        grids = np.ix_(*(np.arange(piece.start, piece.stop) for piece in block))
        terms = (grid * step for grid, step in zip(grids, source.strides, strict=True) if step)
        value = sum(terms, np.int64(source.offset))
        return value if source.limit is None else (value >= 0) & (value < source.limit)
    x = arrays[source.array]
    if source.guards:
        places, inside = _guarded(source, block)
        return np.where(inside, x.reshape(-1).take(places, mode="clip"), x.dtype.type(0))
    moving = [
        piece if step else slice(1) for piece, step in zip(block, source.strides, strict=True)
    ]
    first = as_strided(x, [2], [source.offset * x.itemsize])[1:]
    steps = [step * x.itemsize for step in source.strides]
    return as_strided(first, [p.stop for p in moving], steps)[(*moving, ...)]


def _guarded(access: Access, block: Block) -> tuple[Any, Any]:
    """Each element's place in the flat array, and whether the guards hold there."""
    inside = np.array(True)
    for guard in access.guards:
        inside = inside & _read(guard, (), block)
    return _read(Position(access.strides, access.offset), (), block), inside
