"""Tails: the generated kernels that a product can run on its tiles, in place of storing them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnlayers.cuda.kernel import VECTOR_BYTES
from nnlayers.ir.expression import Expr, Kind, argument, arguments_of, narrowed, substitute, walk
from nnlayers.ir.kernel import Access, Axis, KernelIR, Position, row_major
from nnlayers.ir.reducers import REDUCERS, parts_of, reduced
from nnlayers.ir.split import split
from nnlayers.plan.domain import AxisMap, align
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.stage import Buffer, Ref, Stage

#: Each thread holds them for all of its columns, beside the loads.
_MOST_STATE_PARTS = 5
_MOST_ARRAYS = 24


class Tail(NamedTuple):
    """A kernel whose first loads are the product. Its axes split the rows, and then the columns."""

    kernel: KernelIR
    row_axes: int
    #: The array of each load and store.
    arrays: tuple[Ref, ...]
    #: Into how many windows it cuts the columns, with a load for each. A gated pair has two.
    windows: int = 1

    @property
    def lanes(self) -> int:
        """How many neighbouring columns a thread takes."""
        return math.gcd(self.kernel.shape[-1], VECTOR_BYTES // self.kernel.loads[0].dtype.itemsize)

    @property
    def stretch(self) -> int:
        """The rows of each reduction, such as an image's pixels, or 0 if it takes all or none."""
        swept = [axis for axis in self.kernel.swept if axis < self.row_axes]
        return self.kernel.count(swept) if 0 < len(swept) < self.row_axes else 0

    @property
    def reduces_all_rows(self) -> bool:
        return bool(self.kernel.reductions) and not self.stretch


def plain_tail(result: Ref, columns: int) -> Tail:
    """The tail that only stores the product."""
    shape, dtype = (result.size // columns, columns), result.buffer.dtype
    value, store = (Access(i, dtype, row_major(shape), alignment=result.alignment) for i in (0, 1))
    real = np.dtype(np.float32)
    kernel = KernelIR(shape, (Axis.MAP,) * 2, real, (value,), (), (store,), (argument(0),))
    return Tail(kernel, 1, (result, result))


def tail_of(reader: Stage, result: Ref, columns: int, keeps: bool) -> Tail | None:
    """`reader` on the axes of `result`, if it is a map of it, or reduces down its columns.

    With `keeps`, it also stores `result`.
    """
    if not isinstance(reader.function, KernelCall):
        return None
    (kernel,) = reader.function.kernels
    own = [k for k, ref in enumerate(reader.inputs) if ref.buffer is result.buffer]
    own.sort(key=lambda k: reader.inputs[k].offset)
    found = _on_rows_and_columns(kernel, own, [reader.inputs[k] for k in own], columns)
    if found is None or not _is_simple(kernel):
        return None
    mapping, row_axes = found
    axes = mapping.kinds(kernel.axes)
    swept = [axis is Axis.REDUCE for axis in axes[:row_axes]]
    if swept != sorted(swept) or swept[-1] != bool(kernel.swept):
        return None

    order = [*own, *(k for k in range(len(kernel.loads)) if k not in own)]
    moved = {e: order.index(e.payload) for e in kernel.arguments if e.payload in order}
    results = substitute(kernel.results, {e: argument(k, e.kind) for e, k in moved.items()})
    kept = own if keeps else []
    accesses = [*(kernel.loads[k] for k in order), *kernel.stores, *(kernel.loads[k] for k in kept)]
    accesses = [
        x._replace(array=i, strides=mapping.strides(x.strides)) for i, x in enumerate(accesses)
    ]
    arrays = *(reader.inputs[k] for k in order), *reader.outputs, *(reader.inputs[k] for k in kept)
    loads, stores = tuple(accesses[: len(order)]), tuple(accesses[len(order) :])
    positions = tuple(map(mapping.position, kernel.positions))
    results = *results, *map(argument, range(len(kept)))
    kernel = KernelIR(mapping.shape, axes, kernel.real, loads, positions, stores, results)
    return Tail(kernel, row_axes, arrays, len(own))


def _on_rows_and_columns(
    kernel: KernelIR, loads: Sequence[int], windows: Sequence[Ref], columns: int
) -> tuple[AxisMap, int] | None:
    """New axes and how many split the rows, if `loads` take a whole matrix, or its two halves."""
    count, size, strides = len(loads), windows[0].buffer.size, kernel.loads[loads[0]].strides
    width = columns // count
    if count > 2 or count * width != columns or count * kernel.size != size or not all(strides):
        return None
    if any(kernel.loads[k].strides != strides for k in loads):
        return None
    dense = tuple(step // count if step >= columns else step for step in strides)
    mappings = align((size // columns, width), (width, 1), kernel.shape, dense)
    if mappings is None or [ref.offset for ref in windows] != list(range(0, columns, width)):
        return None
    of_matrix, mapping = mappings
    row_axes = sum(source is not None and source[0] == 0 for source in of_matrix.sources)
    agrees = mapping.strides(strides) == of_matrix.strides((columns, 1))
    return (mapping, row_axes) if agrees and 0 < row_axes < len(mapping.shape) else None


def split_off_map(reader: Stage, product: Buffer) -> tuple[Stage, Stage] | None:
    """`reader` as a map of `product` and then the rest, if the rest needs only what the map stores.

    So a product adds its residual itself, though a normalisation of the sum follows.
    """
    if not isinstance(reader.function, KernelCall):
        return None
    (kernel,) = reader.function.kernels
    own = {e for e in kernel.arguments if e.payload < len(kernel.loads)}
    own = {e for e in own if reader.inputs[e.payload].buffer is product}
    if kernel.guards or kernel.is_scan:
        return None
    for k, (result, ref) in enumerate(zip(kernel.results, reader.outputs, strict=True)):
        is_whole = ref.size == ref.buffer.size == kernel.size and ref.buffer.slot is None
        if not is_whole or any(e.op == "reduce" for e in walk([result])):
            continue
        stored = argument(len(kernel.loads) + len(kernel.positions), result.kind)
        rest = substitute(kernel.results[:k] + kernel.results[k + 1 :], {result: stored})
        if rest and own.isdisjoint(walk(rest)):
            as_map = replace(kernel, axes=(Axis.MAP,) * len(kernel.axes))
            others = [i for i in range(len(kernel.stores)) if i != k]
            return _part(reader, as_map, [k], (result,)), _part(reader, kernel, others, rest, k)
    return None


def _part(
    stage: Stage,
    kernel: KernelIR,
    stores: Sequence[int],
    results: Sequence[Expr],
    reloaded: int = 0,
) -> Stage:
    """A stage that makes some of the stores. One more argument stands for the store `reloaded`."""
    operands = [*kernel.loads, *kernel.positions, kernel.stores[reloaded]]
    leaves = sorted(arguments_of(results), key=lambda e: isinstance(operands[e.payload], Position))
    used = [operands[e.payload] for e in leaves]
    part = replace(
        kernel,
        loads=tuple(x for x in used if isinstance(x, Access)),
        positions=tuple(x for x in used if isinstance(x, Position)),
        stores=tuple(kernel.stores[k] for k in stores),
        results=substitute(results, {e: argument(i, e.kind) for i, e in enumerate(leaves)}),
    )
    return generated_stage(stage, *_renumbered(part, dict(enumerate(stage.inputs + stage.outputs))))


def generated_stage(like: Stage, kernel: KernelIR, arrays: tuple[Ref, ...]) -> Stage:
    call, count = KernelCall([kernel], like.function.context), len(kernel.loads)
    return Stage(call, "cuda", arrays[:count], arrays[count:], like.phase, like.origins)


def _is_simple(kernel: KernelIR) -> bool:
    parts = [part for e in kernel.reductions for part in parts_of(e)]
    return (
        len(kernel.sweeps) == bool(kernel.reductions) == bool(kernel.swept)
        and not (kernel.is_scan or kernel.guards)
        and kernel.real == np.float32
        and len(kernel.accesses) <= _MOST_ARRAYS
        and len(parts) <= _MOST_STATE_PARTS
        and all(part.kind is Kind.FLOAT for part in parts)
        and all(e.op != "checked" for e in kernel.nodes)
    )


def after_sum(tail: Tail, shares: Ref) -> tuple[KernelIR, tuple[Ref, ...]]:
    """A tail that only maps, as a kernel that first adds up the product's `shares`; its arrays."""
    kernel, (count, size) = tail.kernel, shares.shape
    value, *loads = (x._replace(strides=(0, *x.strides)) for x in kernel.loads)
    each = value._replace(dtype=shares.buffer.dtype, strides=(size, *value.strides[1:]))
    (total,) = reduced(REDUCERS["sum"], argument(0))
    summing = KernelIR(
        (count, *kernel.shape),
        (Axis.REDUCE, *kernel.axes),
        kernel.real,
        (each, *loads),
        tuple(x._replace(strides=(0, *x.strides)) for x in kernel.positions),
        tuple(x._replace(strides=(0, *x.strides)) for x in kernel.stores),
        substitute(kernel.results, {argument(0): narrowed(total, value.dtype)}),
    )
    return summing, (shares, *tail.arrays[1:])


def in_parts(tail: Tail, parts: int) -> tuple[Tail, KernelIR, tuple[Ref, ...]]:
    """The tail that stores each part's states, and the kernel that merges them with its arrays."""
    kernel, rows = tail.kernel, tail.row_axes
    by_columns = (*kernel.axes[:rows], *(Axis.MAP,) * (len(kernel.axes) - rows))
    partial, merge, nbytes = split(replace(kernel, axes=by_columns), parts)
    memory = tail.arrays[0].buffer.memory
    scratch = Buffer(nbytes // kernel.real.itemsize, kernel.real, memory)
    arrays = dict(enumerate([*tail.arrays, Ref(scratch, (scratch.size,), (1,))]))
    partial, own = _renumbered(partial, arrays)
    return tail._replace(kernel=partial, arrays=own), *_renumbered(
        replace(merge, axes=kernel.axes), arrays
    )


def _renumbered(kernel: KernelIR, arrays: Mapping[int, Ref]) -> tuple[KernelIR, tuple[Ref, ...]]:
    """`kernel` with one array for each access, in turn."""
    accesses: Sequence[Access] = [x._replace(array=i) for i, x in enumerate(kernel.accesses)]
    loads, stores = tuple(accesses[: len(kernel.loads)]), tuple(accesses[len(kernel.loads) :])
    return replace(kernel, loads=loads, stores=stores), tuple(
        arrays[x.array] for x in kernel.accesses
    )
