"""A long reduction as two kernels: one reduces its parts side by side, and one merges them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnlayers.ir.expression import Expr, Kind, argument, arguments_of, substitute, walk
from nnlayers.ir.kernel import Access, KernelIR, Position, row_major
from nnlayers.ir.reducers import parts_of, reduced
from nnlayers.ir.sizes import Size, varies

_ALIGNMENT = 64


class Split(NamedTuple):
    #: The first kernel, whose schedule decides which terms each part takes.
    partial: KernelIR
    #: The second kernel has the same map axes, and the parts lie along its last reduce axis.
    merge: KernelIR
    scratch_bytes: int


def split(kernel: KernelIR, parts: int) -> Split:
    """Splits a kernel of one sweep. The parts' states go to a scratch array after its own."""
    parts = Size(parts) if varies(*kernel.shape) else parts
    ((reductions, swept_stores),), along = kernel.sweeps, kernel.swept[-1]
    shape = tuple(
        parts if axis == along else 1 if axis in kernel.swept else n
        for axis, n in enumerate(kernel.shape)
    )
    saved: dict[Expr, Access] = {}
    scratch, end = len(kernel.accesses), 0
    for part in (part for e in reductions for part in parts_of(e)):
        dtype = kernel.real if part.kind is Kind.FLOAT else np.dtype(np.int64)
        strides = tuple(step * (n > 1) for n, step in zip(shape, row_major(shape), strict=True))
        if part.payload == 0 and part.args[0].payload.counts:  # The same for every output.
            strides = tuple(int(axis == along) for axis in range(len(shape)))
        saved[part] = Access(scratch, dtype, strides, end // dtype.itemsize, (), _ALIGNMENT)
        end += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT

    def of_one_part(access: Access) -> Access:
        strides = tuple(step * (axis != along) for axis, step in enumerate(access.strides))
        return access._replace(strides=strides, part_stride=access.strides[along])

    partial = replace(
        kernel,
        stores=(*(kernel.stores[k] for k in swept_stores), *map(of_one_part, saved.values())),
        results=(*(kernel.results[k] for k in swept_stores), *saved),
        parts=parts,
    )
    return Split(partial, _merging(kernel, shape, saved), end)


def _merging(kernel: KernelIR, shape: tuple[int, ...], saved: dict[Expr, Access]) -> KernelIR:
    results = [kernel.results[k] for k in kernel.last.stores]
    used = walk(results, stop=saved.__contains__)
    operands = {e: kernel.operand(e) for e in arguments_of(e for e in used if not e.args)}
    loads = saved | {e: x for e, x in operands.items() if isinstance(x, Access)}
    positions = {e: x for e, x in operands.items() if isinstance(x, Position)}
    leaves = {e: argument(i, e.kind) for i, e in enumerate([*loads, *positions])}
    for e in kernel.reductions:
        merged = reduced(e.payload.of_states, *(leaves[part] for part in parts_of(e)))
        leaves.update(zip(parts_of(e), merged, strict=True))
    return replace(
        kernel,
        shape=shape,
        loads=tuple(loads.values()),
        positions=tuple(positions.values()),
        stores=tuple(kernel.stores[k] for k in kernel.last.stores),
        results=substitute(results, leaves),
    )
