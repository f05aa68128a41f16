"""A gather as CUDA kernels. Each thread, or each warp, owns a tile of the output."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nnlayers.cuda.kernel import C_NAMES, WARP, ceil_div, launch_size
from nnlayers.graph.spec import DType, Spec
from nnlayers.kernels.nests.affine import row_major
from nnlayers.kernels.nests.body import Body, braced
from nnlayers.kernels.nests.gather import in_parts
from nnlayers.kernels.nests.nest import Nest
from nnlayers.kernels.nests.tiling import Budget, addresses, choose_cuts, choose_tile

#: How many threads keep one multiprocessor busy.
THREADS_PER_PROCESSOR = 512
#: The fewest terms that are worth a thread of their own.
LEAST_TERMS = 32
_BUDGET = Budget(cells=32, registers=88, operations=1024)
_MOST_THREADS = 128  # Small blocks share out long work more evenly.
_LINE_ELEMENTS = 32


class NestKernel(NamedTuple):
    """The kernel `nest`, without the prelude. It takes the arrays that the one before wrote."""

    text: str
    blocks: int
    threads: int
    outputs: tuple[Spec, ...]


def nest_kernels(
    nest: Nest, inputs: Sequence[DType], outputs: Sequence[DType], real: DType, processors: int
) -> list[NestKernel]:
    """One kernel, or for a long reduction with few outputs, a second that merges its parts."""
    wanted = min(processors * THREADS_PER_PROCESSOR, nest.count() // LEAST_TERMS)
    reduced = _from_outermost(nest)
    lanes = _lanes(nest, reduced)
    elements = nest.count(nest.kept) * lanes
    # With outputs to spare, tiles use those up. Without, parts make up for the lost threads.
    plenty = elements // max(wanted, 1)
    cells = plenty if plenty >= 8 else nest.count() // max(wanted * LEAST_TERMS, 1)
    budget = _BUDGET._replace(cells=max(1, min(cells, _BUDGET.cells)))
    tile = choose_tile(nest, _across_warp(nest, reduced if lanes > 1 else nest.kept), budget)

    threads = elements // _product(tile, nest.kept)
    passes = nest.count(reduced) // _product(tile, reduced) // lanes
    parts = min(2 * wanted // threads, passes // 4) if 2 * threads <= wanted else 1
    cuts = choose_cuts(nest, reduced, tile, parts)
    if not cuts:
        return [_kernel(nest, tile, reduced, lanes, inputs, outputs)]
    first, second = in_parts(nest, cuts)
    partial = (real, *outputs[1:])
    return [
        _kernel(first, tile + (1,) * len(cuts), reduced, lanes, inputs, partial),
        _kernel(second, (1, 1), [1], WARP if first.shape[0] >= 4 * WARP else 1, partial, outputs),
    ]


def _product(tile: Sequence[int], variables: Sequence[int]) -> int:
    return math.prod(tile[v] for v in variables)


def _from_outermost(nest: Nest) -> list[int]:
    """The reduced variables, with those that take the longest steps through memory first."""
    places = addresses(nest)
    return sorted(nest.reduced, key=lambda v: -sum(abs(at.coefficient(v)) for at in places))


def _across_warp(nest: Nest, variables: Sequence[int]) -> list[int]:
    """The last of `variables`, along which neighbouring threads must stay neighbours."""
    found: list[int] = []
    for v in reversed(variables):
        if nest.count(found) < WARP // 2:
            found.append(v)
    return found


def _lanes(nest: Nest, reduced: list[int]) -> int:
    """How many threads share a tile: a warp, if its loads then touch fewer lines of memory."""
    if nest.count(reduced) < 2 * WARP:
        return 1
    moving = [at for at in addresses(nest) if set(at.variables) & set(reduced)]

    def lines(variables: list[int]) -> float:
        lanes = min(WARP, nest.count(variables))
        steps = row_major([nest.extents[v] for v in variables])
        points = [[0] * len(nest.extents) for _ in range(lanes)]
        for (lane, point), (v, step) in itertools.product(
            enumerate(points), zip(variables, steps, strict=True)
        ):
            point[v] = lane // step % nest.extents[v]
        return (1 + sum(len({at.at(p) // _LINE_ELEMENTS for p in points}) for at in moving)) / lanes

    return WARP if lines(reduced) < lines(nest.kept) else 1


def _kernel(
    nest: Nest,
    tile: Sequence[int],
    reduced: list[int],
    lanes: int,
    inputs: Sequence[DType],
    outputs: Sequence[DType],
) -> NestKernel:
    body = Body(nest, tile, [*map(row_major, nest.operands), row_major(nest.shape)])
    kept = [v for subscript in nest.target for v in subscript.variables]
    owners = nest.count(kept) // _product(tile, kept)
    passes = nest.count(reduced) // _product(tile, reduced)
    threads = min(launch_size(owners * lanes)[1], _MOST_THREADS)

    totals = [body.accumulators(cell) for cell in range(len(body.cells))]
    lines = [
        *body.offset_types(least_reach=owners * lanes),
        f"const offset owner = ((unsigned_offset)blockIdx.x * {threads} + threadIdx.x) / {lanes};",
        f"if (owner >= {owners}) return;",
        f"const offset lane = threadIdx.x % {lanes};",
        *body.unravel("(unsigned_offset)owner", kept, tile),
    ]
    for names in totals:
        lines += map("{} {} = {};".format, body.types, names, body.identities)
    step = body.step(lambda k, text: text if inputs[k].kind == "i" else f"real({text})")
    if _product(tile, range(len(tile))) >= 16:
        lines.append("#pragma unroll 1")
    lines += braced(
        f"for (unsigned_offset pass = lane; pass < {passes}; pass += {lanes})",
        body.unravel("pass", reduced, tile) + step,
    )
    if lanes > 1:
        merges = []
        for names in totals:
            others = [f"__shfl_xor_sync(0xffffffffu, {name}, gap)" for name in names]
            merges += braced("", body.merge(names, others))
        lines += ["#pragma unroll", *braced(f"for (int gap = {lanes // 2}; gap; gap /= 2)", merges)]
        lines.append("if (lane) return;")
    lines += body.stores(lambda k, name: f"({C_NAMES[outputs[k]]}){name}")

    parameters = [f"const {C_NAMES[t]}* __restrict__ x{k}" for k, t in enumerate(inputs)]
    parameters += [f"{C_NAMES[t]}* __restrict__ y{k}" for k, t in enumerate(outputs)]
    head = f'extern "C" __global__ void __launch_bounds__({threads})\n'
    head += f"    nest({', '.join(parameters)})"
    specs = tuple(Spec(nest.shape, dtype) for dtype in outputs)
    return NestKernel(
        "\n".join(braced(head, lines)), ceil_div(owners * lanes, threads), threads, specs
    )
