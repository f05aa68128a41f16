"""Moves sums down the columns into the kernel that works on the same rows.

So a normalisation's backward makes the gradients of its gain and of the biases around it while the
rows are in registers. Each block leaves one row of partial sums, its tally, and the column kernel
then adds those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnlayers.cuda import device
from nnlayers.cuda.schedules.dealing import tally_parts
from nnlayers.graph.spec import ALIGNMENT
from nnlayers.ir.expression import Expr, Kind, argument, arguments_of, narrowed, substitute
from nnlayers.ir.kernel import Access, Axis, KernelIR
from nnlayers.ir.reducers import REDUCERS, parts_of, reduced
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.stage import Buffer, Ref, Stage, read_counts

#: Each tally takes a register for every element that a thread holds.
_MOST_TALLIES = 4


def tally_columns(stages: Sequence[Stage]) -> list[Stage]:
    result = list(stages)
    last_write: dict[Buffer, int] = {}
    #: The latest row kernel that loads or stores each window.
    rows_at: dict[Ref, int] = {}
    changed = set()
    for position, stage in enumerate(stages):
        kernel = _plain_kernel(stage)
        if kernel and _works_on_rows(kernel):
            refs = stage.inputs + stage.outputs
            rows_at.update({ref: position for ref in refs if ref.shape == kernel.shape})
        elif kernel and _sums_columns(kernel):
            host = max((rows_at[ref] for ref in stage.inputs if ref in rows_at), default=None)
            if host is not None:
                ready = {ref for ref in stage.inputs if last_write.get(ref.buffer, -1) < host}
                if (pair := _tallied(result[host], stage, ready)) is not None:
                    result[host], result[position] = pair
                    changed.add(host)
        last_write.update({ref.buffer: position for ref in stage.outputs})
    reads = read_counts(result)
    for host in changed:
        outputs = result[host].outputs
        kept = [k for k, y in enumerate(outputs) if reads[y.buffer] or y.buffer.slot is not None]
        results = _kernel(result[host]).results
        result[host] = _rebuilt(result[host], {outputs[k]: results[k] for k in kept})
    return result


def _kernel(stage: Stage) -> KernelIR:
    assert isinstance(stage.function, KernelCall)
    return stage.function.kernels[0]


def _plain_kernel(stage: Stage) -> KernelIR | None:
    if stage.extension != "cuda" or not isinstance(stage.function, KernelCall):
        return None
    kernel = _kernel(stage)
    return None if kernel.is_scan or kernel.is_contraction or not kernel.reductions else kernel


def _works_on_rows(kernel: KernelIR) -> bool:
    return kernel.swept == [len(kernel.shape) - 1] and bool(kernel.sweeps[-1].stores)


def _sums_columns(kernel: KernelIR) -> bool:
    sums = all(e.payload is REDUCERS["sum"] and e.kind is Kind.FLOAT for e in kernel.reductions)
    by_columns = kernel.kept == [len(kernel.shape) - 1]
    by_columns &= all(abs(x.strides[-1]) <= 1 for x in kernel.loads)
    return by_columns and sums and kernel.only_reduces and not kernel.positions


def _tallied(rows: Stage, columns: Stage, ready: set[Ref]) -> tuple[Stage, Stage] | None:
    """Both stages anew, if `rows` can make the terms. `ready` loads exist before it starts."""
    host, guest = _kernel(rows), _kernel(columns)
    parts = tally_parts(host, device.gpu_of(rows.function.context).processors)
    fits = (host.shape, host.real, rows.phase) == (guest.shape, guest.real, columns.phase)
    if not (parts and fits) or len(host.tallies) + len(guest.reductions) > _MOST_TALLIES:
        return None
    terms = [e.args[0] for e in guest.reductions]
    stored = dict(zip(rows.outputs, host.results, strict=True))
    operands: dict[Expr, Ref] = {}
    values: dict[Expr, Expr] = {}
    for e in arguments_of(terms):
        ref = columns.inputs[e.payload]
        if ref in stored:
            values[e] = narrowed(stored[ref], ref.buffer.dtype)
        elif ref in rows.inputs:
            values[e] = argument(rows.inputs.index(ref), e.kind)
        elif ref in ready:
            values[e] = argument(len(host.loads + host.positions) + len(operands), e.kind)
            operands[values[e]] = ref
        else:
            return None

    width = host.shape[-1]
    buffers = [Buffer(parts * width, host.real, rows.memory) for _ in terms]
    partials = [Ref(buffer, (parts, width), (width, 1)) for buffer in buffers]
    stored.update(zip(partials, substitute(terms, values), strict=True))
    origins = tuple(dict.fromkeys(rows.origins + columns.origins))
    return (
        replace(_rebuilt(rows, stored, operands, partials), origins=origins),
        _merging(columns, partials),
    )


def _rebuilt(
    rows: Stage,
    stored: dict[Ref, Expr],
    operands: dict[Expr, Ref] | None = None,
    partials: Sequence[Ref] = (),
) -> Stage:
    """`rows` with these stores, of which `partials` are new tallies, and any further `operands`."""
    kernel, results = _kernel(rows), list(stored.values())
    known = {e: rows.inputs[e.payload] for e in kernel.arguments if e.payload < len(rows.inputs)}
    refs = known | (operands or {})
    used = arguments_of(results)
    loaded, counted = [e for e in used if e in refs], [e for e in used if e not in refs]
    inputs = tuple(refs[e] for e in loaded)
    stores = dict(zip(rows.outputs, kernel.stores, strict=True))
    tally = Access(
        0, kernel.real, (*(0,) * len(kernel.kept), 1), 0, (), ALIGNMENT, kernel.shape[-1]
    )
    stores.update(dict.fromkeys(partials, tally))
    kernel = replace(
        kernel,
        loads=tuple(_access(i, ref) for i, ref in enumerate(inputs)),
        positions=tuple(kernel.positions[e.payload - len(kernel.loads)] for e in counted),
        stores=tuple(stores[y]._replace(array=i) for i, y in enumerate(stored, len(inputs))),
        results=substitute(
            results, {e: argument(i, e.kind) for i, e in enumerate(loaded + counted)}
        ),
        parts=partials[0].shape[0] if partials else kernel.parts,
    )
    function = KernelCall([kernel], rows.function.context)
    return replace(rows, function=function, inputs=inputs, outputs=tuple(stored))


def _merging(columns: Stage, partials: Sequence[Ref]) -> Stage:
    """`columns` with the rows of `partials` as its terms."""
    kernel = _kernel(columns)
    first = len(kernel.loads)
    sums = {
        parts_of(e)[0]: reduced(e.payload, argument(first + i))[0]
        for i, e in enumerate(kernel.reductions)
    }
    results = substitute(kernel.results, sums)
    used = arguments_of(results)

    def as_row(ref: Ref) -> Ref:
        return ref._replace(shape=(1, ref.shape[-1]), strides=(0, ref.strides[-1]))

    inputs = tuple(
        as_row(columns.inputs[e.payload]) if e.payload < first else partials[e.payload - first]
        for e in used
    )
    outputs = tuple(map(as_row, columns.outputs))
    merge = KernelIR(
        partials[0].shape,
        (Axis.REDUCE, Axis.MAP),
        kernel.real,
        tuple(_access(i, ref) for i, ref in enumerate(inputs)),
        (),
        tuple(_access(i, ref) for i, ref in enumerate(outputs, len(inputs))),
        substitute(results, {e: argument(i, e.kind) for i, e in enumerate(used)}),
    )
    function = KernelCall([merge], columns.function.context)
    return replace(columns, function=function, inputs=inputs, outputs=outputs)


def _access(array: int, ref: Ref) -> Access:
    return Access(array, ref.buffer.dtype, ref.strides, alignment=ref.alignment)
