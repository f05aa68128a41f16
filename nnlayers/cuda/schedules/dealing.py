"""Chooses how a loop's points are dealt to blocks and threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from nnlayers.cuda.kernel import VECTOR_BYTES, WARP, ceil_div, power_of_two_above
from nnlayers.cuda.schedules.threads import BATCH, HELD_LOADS, Threads, is_packed
from nnlayers.ir.kernel import Axis, KernelIR
from nnlayers.ir.sizes import Size, common_divisor, varies
from nnlayers.ir.symbols import estimate, is_symbolic, least, most

_LINE_BYTES = 128
_BLOCK, _LARGEST_BLOCK = 256, 1024
_THREADS_PER_PROCESSOR = 1024
#: A kernel whose blocks all run at once has this many threads on each processor, and its registers
#: must allow that.
RESIDENT_THREADS = 512
# Below this a launch is all latency, and a second stage of reduction would only add to it.
_SMALL_KERNEL = 1 << 15
#: How many elements of a row a thread with tallies holds: at best, and at most.
_TALLIED, _MOST_TALLIED = 12, 32
_CROSSED_ROWS = 8
#: Steps of a row that is swept again, whose arithmetic takes more registers than its loads do.
_ROW_STEPS = 3
_WIDEST_WHOLE_ROW = 64
_FEW_REPEATED = 4


def block_threads(kernels: Sequence[KernelIR]) -> int:
    """Large blocks leave a long reduction fewer partial results; small jobs spread out."""
    size = sum(estimate(kernel.size) for kernel in kernels)
    rows_alone = len(kernels) == 1 and kernels[0].axes[-1] is Axis.REDUCE
    if rows_alone and (threads := _threads_to_hold(kernels[0])) > _BLOCK:
        return min(threads, _LARGEST_BLOCK)  # A still longer row at least stays in the cache.
    reduces = any(kernel.swept for kernel in kernels)
    return _BLOCK if size > _SMALL_KERNEL or (reduces and not rows_alone) else _BLOCK // 2


def _threads_to_hold(kernel: KernelIR) -> int:
    """How many threads keep a row in registers, or 0 if that would not help."""
    if len(kernel.sweeps) < 2 or kernel.tallies or _is_transposed(kernel):
        return 0
    loads = sum(all(x.strides) for x in kernel.loads) * estimate(kernel.count(kernel.swept))
    return power_of_two_above(loads // (_widest(kernel) * HELD_LOADS))


def tally_parts(kernel: KernelIR, processors: int) -> int:
    """How many blocks should share the rows for sums down the columns, or 0 if that is slower."""
    if is_symbolic(kernel.shape[-1]) or _is_transposed(kernel):
        return 0
    parts, plan = processors * RESIDENT_THREADS // _BLOCK, _tallied_rows(kernel, _BLOCK)
    fits = plan.steps * plan.lanes <= _MOST_TALLIED
    return parts if fits and estimate(plan.kept_blocks) >= 2 * parts else 0


def deal(kernel: KernelIR, threads: int, processors: int) -> Threads:
    if kernel.tallies:
        plan = _tallied_rows(kernel, threads)
        return replace(plan, points_ahead=plan.blocks * plan.kept_threads)
    across = _transposed_axis(kernel)
    if across is not None and across in kernel.swept and _sweeps_columns_again(kernel):
        # Such sweeps cannot be split, and rows make more blocks than columns do.
        kernel = _with_last(kernel, across)
    enough = processors * _THREADS_PER_PROCESSOR
    plan = Threads(kernel, _lanes(kernel, enough), 1, threads)
    if not kernel.swept:
        return _map(plan, threads, enough) if across is None else _tiles(plan, threads, across)
    plan = _rows(plan, threads, enough) if plan.by_rows else _columns(plan, threads, enough)
    if len(kernel.sweeps) > 1 and plan.sweep_first and threads > _BLOCK:
        return replace(plan, points_ahead=enough // plan.sweep_threads)
    if len(kernel.sweeps) > 1 or estimate(plan.steps) <= 2 * BATCH:
        return plan
    # No more blocks than run at once, so that none waits for a second wave.
    resident = processors * RESIDENT_THREADS // threads
    splits = most(1, least(resident // plan.kept_blocks, plan.steps // BATCH))
    if splits == 1:
        return plan
    return replace(plan, splits=Size(splits) if varies(*kernel.shape) else splits)


def _rows(plan: Threads, threads: int, enough: int) -> Threads:
    kernel, rows, count = plan.kernel, estimate(plan.kept_count), estimate(plan.sweep_count)
    if _transposed_axis(kernel) in kernel.kept[-1:]:
        kept = min(_CROSSED_ROWS, power_of_two_above(rows))
        return replace(plan, kept_threads=kept, sweep_threads=threads // kept, crosses_rows=True)
    steps, line = BATCH, _line_threads(kernel, plan.lanes)
    if len(kernel.sweeps) > 1:
        steps, line = _ROW_STEPS, max(line // 2, 1)
    sweep = max(power_of_two_above(ceil_div(count, steps)), min(line, power_of_two_above(count)))
    while sweep < count and sweep * rows < enough // 4:
        sweep *= 2
    sweep = min(sweep, threads)
    return replace(plan, kept_threads=threads // sweep, sweep_threads=sweep)


def _tallied_rows(kernel: KernelIR, threads: int) -> Threads:
    """Each thread holds few elements of a row, and few threads are idle."""
    widest = _widest(kernel)
    plans = [
        Threads(kernel, lanes, threads >> shift, 1 << shift)
        for lanes in (widest, max(widest // 2, 1))
        for shift in range(threads.bit_length())
    ]

    def cost(plan: Threads) -> tuple[int, ...]:
        held = int(plan.steps) * plan.lanes
        return max(held, _TALLIED), held * plan.sweep_threads, plan.sweep_threads

    return min(plans, key=cost)


def _columns(plan: Threads, threads: int, enough: int) -> Threads:
    kernel, columns, count = plan.kernel, estimate(plan.kept_count), estimate(plan.sweep_count)
    large = estimate(kernel.size) > _SMALL_KERNEL * 16
    line = _line_threads(kernel, plan.lanes) if large else 8 // min(plan.lanes, 4)
    sweep = threads // min(line, power_of_two_above(columns))
    while sweep > 1 and (sweep >= 2 * count or sweep * columns > 2 * enough):
        sweep //= 2
    return replace(plan, kept_threads=threads // sweep, sweep_threads=sweep)


def _map(plan: Threads, threads: int, enough: int) -> Threads:
    """Operands that repeat down the outer axes stay in registers while a thread takes several."""
    kernel, lanes = plan.kernel, plan.lanes
    plain = Threads(kernel, lanes, threads, 1)
    repeated = [x.strides for x in kernel.loads if x.strides[-1] and not all(x.strides)]
    axes = tuple(Axis.MAP if any(steps) else Axis.REDUCE for steps in zip(*repeated, strict=True))
    is_small = estimate(kernel.size) < lanes * BATCH * enough
    if Axis.REDUCE not in axes or kernel.launch_axes or is_small:
        return plain
    if len(repeated) > _FEW_REPEATED:  # Their registers would leave room for too few threads.
        lanes = min(lanes, 4)
    plan = replace(plain, kernel=replace(kernel, axes=axes), lanes=lanes)
    count, width = estimate(plan.kept_count), ceil_div(estimate(kernel.shape[-1]), lanes)
    kept = math.gcd(count, threads)
    if width % _line_threads(kernel, lanes) and width <= _WIDEST_WHOLE_ROW:
        kept = width  # Any other cut would share cache lines between blocks.
    elif count % _line_threads(kernel, lanes):
        kept = max(kept, min(WARP, power_of_two_above(count)))
    if threads // kept * BATCH > estimate(plan.sweep_count):
        return plain
    splits = ceil_div(plan.sweep_count, threads // kept * BATCH)
    return Threads(plan.kernel, lanes, kept, threads // kept, splits)


def _tiles(plan: Threads, threads: int, axis: int) -> Threads:
    """A warp covers a tile of `axis` and the innermost one, so that it uses whole sectors."""
    inner, lanes = len(plan.kernel.shape) - 1, plan.lanes
    kernel = _with_last(plan.kernel, axis, inner)
    plan = replace(plan, kernel=replace(kernel, axes=(*[Axis.REDUCE] * inner, Axis.MAP)))
    kept = min(WARP // max(lanes, 2), power_of_two_above(estimate(plan.kept_count)))
    splits = ceil_div(plan.sweep_count, threads // kept * min(8 // lanes, BATCH))
    return Threads(plan.kernel, lanes, kept, threads // kept, splits)


def _transposed_axis(kernel: KernelIR) -> int | None:
    """The axis along which a large operand lies, if that is not the innermost."""
    across = [x for x in kernel.accesses if all(x.strides) and abs(x.strides[-1]) > 1]
    axis = next((x.strides.index(1) for x in across if 1 in x.strides), None)
    return None if axis is None or estimate(kernel.size) <= _SMALL_KERNEL else axis


def _sweeps_columns_again(kernel: KernelIR) -> bool:
    return len(kernel.sweeps) > 1 and kernel.axes[-1] is Axis.MAP


def _is_transposed(kernel: KernelIR) -> bool:
    return _transposed_axis(kernel) is not None


def _with_last(kernel: KernelIR, *axes: int) -> KernelIR:
    return kernel.permuted([*(a for a in range(len(kernel.shape)) if a not in axes), *axes])


def _narrowest(kernel: KernelIR) -> int:
    """Bytes in the narrowest element that the kernel streams through, but not under two."""
    streamed = [x.dtype.itemsize for x in kernel.loads + kernel.stores if x.strides[-1] == 1]
    return max(2, min(streamed, default=VECTOR_BYTES))


def _line_threads(kernel: KernelIR, lanes: int) -> int:
    return min(WARP, max(1, _LINE_BYTES // (lanes * min(_narrowest(kernel), 8))))


def _widest(kernel: KernelIR) -> int:
    """The most lanes. A flat map, and lines that all start with a vector, may end unevenly."""
    lanes, width = VECTOR_BYTES // _narrowest(kernel), kernel.shape[-1]
    if kernel.axes == (Axis.MAP,) or _has_padded_lines(kernel, lanes):
        return lanes
    return math.gcd(lanes, common_divisor(width))


def _has_padded_lines(kernel: KernelIR, lanes: int) -> bool:
    """Whether most of the large operands have them."""
    width, inner = kernel.shape[-1], len(kernel.shape) - 1
    if not inner or varies(width) or inner in kernel.launch_axes or _is_transposed(kernel):
        return False
    large = [x for x in kernel.accesses if all(x.strides)]
    return width > lanes and 2 * sum(is_packed(x, lanes) for x in large) > len(large)


def _lanes(kernel: KernelIR, enough: int) -> int:
    lanes = _widest(kernel)
    while lanes > 1 and estimate(kernel.size) // lanes < enough // 8:
        lanes //= 2
    return lanes
