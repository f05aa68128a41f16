"""A gather as C whose innermost loop the compiler vectorises, along one chosen variable.

Each item of work is a tile of the output, with an accumulator for each cell and lane. The source
alone fixes the order of additions, so the number of threads changes no result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnlayers.cpu.kernel import c_type, ceil_div, task_count
from nnlayers.cpu.machine import instruction_set
from nnlayers.graph.spec import DType, Order, Shape, Spec
from nnlayers.kernels.expression import walk
from nnlayers.kernels.nests.affine import Affine, Guard, address, row_major
from nnlayers.kernels.nests.body import Body, braced, condition
from nnlayers.kernels.nests.gather import in_parts
from nnlayers.kernels.nests.nest import Nest
from nnlayers.kernels.nests.tiling import Budget, choose_cuts, choose_tile

#: A reduction is cut if it has fewer items than this, each with this many terms to spare.
ENOUGH_ITEMS, LEAST_TERMS = 32, 1 << 15
#: A longer chain of additions would lose digits.
_LONGEST_CHAIN = 1 << 14
_LONGEST_RUN = 256
#: What moving one element to another layout costs, in vector operations.
_COPY_COST = 2


class Lanes(NamedTuple):
    """The vectorised variable, and the layouts of the operands and then the output."""

    variable: int | None
    orders: list[Order]


def _operations(nest: Nest) -> int:
    return 1 + sum(bool(e.args) for e in walk(nest.values))


def _tests(nest: Nest) -> list[Guard]:
    reads = (nest.checks(read.subscripts, nest.operands[read.operand]) for read in nest.reads)
    return [*nest.guards, *(check for checks in reads for check in checks)]


def choose_lanes(nest: Nest, real: DType) -> Lanes:
    """The variable that makes a point cheapest. An array that is read often may be transposed."""
    width, points, tests = instruction_set().lanes(real), nest.count(), _tests(nest)
    shapes = [*nest.operands, nest.shape]
    uses = [[r.subscripts for r in nest.reads if r.operand == k] for k in range(len(shapes) - 1)]
    uses.append([nest.target])
    visits = [points] * len(nest.operands) + [nest.count(nest.kept)]

    def priced(v: int) -> tuple[float, Lanes]:
        share = ceil_div(nest.extents[v], width) / nest.extents[v]
        masks = sum(bool(test.value.coefficient(v)) for test in tests)
        cost = points * share * (_operations(nest) + 3 * masks)
        cost += 0 if v in nest.kept else 2 * width * nest.count(nest.kept)
        orders = []
        for shape, subscripts, count in zip(shapes, uses, visits, strict=True):
            price, order = min(
                (count * _access_cost(v, subscripts, shape, order, share) + copying, order)
                for order, copying in _layouts(shape)
            )
            cost += price
            orders.append(order)
        return cost, Lanes(v, orders)

    choices = map(priced, reversed(range(len(nest.extents))))
    scalar = (0.0, Lanes(None, [tuple(range(len(shape))) for shape in shapes]))
    return min(choices, key=lambda choice: choice[0], default=scalar)[1]


def _layouts(shape: Shape) -> list[tuple[Order, int]]:
    """C order, and each other axis moved to the end, with the cost of getting there."""
    axes = tuple(range(len(shape)))
    moved = [(*axes[:a], *axes[a + 1 :], a) for a in axes[:-1]]
    return [(axes, 0), *((order, _COPY_COST * math.prod(shape)) for order in moved)]


def _access_cost(
    v: int, uses: Sequence[Sequence[Affine]], shape: Shape, order: Order, share: float
) -> float:
    strides = row_major([shape[axis] for axis in order])
    steps = (address([use[axis] for axis in order], strides).coefficient(v) for use in uses)
    return sum(share * (1 + abs(step)) if abs(step) <= 2 else 2 for step in steps)


class NestSource:
    """Its `arrays` are the inputs, the outputs and the `scratch`."""

    def __init__(
        self, nest: Nest, lane: int | None, inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> None:
        self._real = outputs[0].dtype
        self.work = nest.count() * _operations(nest)
        self.phases: dict[str, int] = {}
        self.scratch: tuple[Spec, ...] = ()
        tested = {v for test in _tests(nest) for v in test.value.variables}
        registers = instruction_set().registers
        budget = Budget(registers // 4 // len(outputs), registers, operations=256)
        tile = choose_tile(nest, tested if lane is None else tested | {lane}, budget)
        sides = self._sides(nest, lane, tile)

        items = math.prod(ceil_div(nest.extents[v], sides[v]) for v in nest.kept)
        chain = nest.count(nest.reduced) // (sides[lane] if lane in nest.reduced else 1)
        parts = max(
            min(ENOUGH_ITEMS, nest.count() // LEAST_TERMS) // items, chain // _LONGEST_CHAIN
        )
        whole = [n if v != lane or nest.extents[v] % n == 0 else 1 for v, n in enumerate(sides)]
        cuts = choose_cuts(nest, self._loop_order(nest, lane, inputs), whole, parts)
        arrays, results = list(enumerate(inputs)), list(enumerate(outputs, len(inputs)))
        if not cuts:
            self.text = self._phase("nest", nest, lane, tile, arrays, results)
            return
        first, second = in_parts(nest, cuts)
        self.scratch = tuple(Spec(first.shape, y.dtype) for y in outputs)
        # The parts lie as the output does, so that merging them walks memory in order.
        size, start = outputs[0].size, len(inputs) + len(outputs)
        strided = [Spec(first.shape, y.dtype, (size, *y.strides)) for y in outputs]
        flat = [Spec(second.operands[0], y.dtype) for y in outputs]
        results = [(k, Spec(second.shape, y.dtype)) for k, y in results]
        tile += (1,) * len(cuts)
        self.text = self._phase("nest", first, lane, tile, arrays, list(enumerate(strided, start)))
        self.text += self._phase("merge", second, 0, (1, 1), list(enumerate(flat, start)), results)

    def _sides(self, nest: Nest, lane: int | None, tile: Sequence[int]) -> list[int]:
        """`tile`, with the run of the vectorised loop."""
        sides = list(tile)
        if lane is not None:
            # One vector a cell stays in a register while the reduction runs.
            short = nest.reduced and (lane in nest.kept or len(nest.reduced) > 1 or max(tile) > 1)
            width = instruction_set().lanes(self._real)
            longest = width if short else 2 * width if nest.reduced else _LONGEST_RUN
            sides[lane] = min(nest.extents[lane], longest)
        return sides

    def _loop_order(self, nest: Nest, lane: int | None, inputs: Sequence[Spec]) -> list[int]:
        places = [address(read.subscripts, inputs[read.operand].strides) for read in nest.reads]
        steps = {v: sum(abs(at.coefficient(v)) for at in places) for v in nest.reduced}
        return sorted(steps, key=lambda v: (v == lane, -steps[v]))

    def _phase(
        self,
        name: str,
        nest: Nest,
        lane: int | None,
        tile: Sequence[int],
        inputs: list[tuple[int, Spec]],
        outputs: list[tuple[int, Spec]],
    ) -> str:
        """`inputs` and `outputs` pair each array with its place in `arrays`."""
        body = Body(nest, tile, [x.strides for _, x in (*inputs, outputs[0])])
        sides = self._sides(nest, lane, tile)
        # The lanes' blocks change slowest, so that one block's data stays in the cache.
        kept = [v for subscript in nest.target for v in subscript.variables]
        kept.sort(key=lambda v: (v != lane) == bool(nest.reduced))
        items = math.prod(ceil_div(nest.extents[v], sides[v]) for v in kept)
        self.phases[name] = task_count(items, nest.count() * _operations(nest))

        run = 1 if lane is None else sides[lane]
        totals = [body.accumulators(cell) for cell in range(len(body.cells))]
        starts = [
            f"{total}[lane] = {identity};"
            for names in totals
            for total, identity in zip(names, body.identities, strict=True)
        ]
        item = [
            *body.unravel("item", kept, sides),
            *(
                f"{t} {n}[{run}];"
                for names in totals
                for t, n in zip(body.types, names, strict=True)
            ),
            *braced(f"for (int lane = 0; lane < {run}; lane++)", starts),
            *self._reduction(
                body, lane, sides, self._loop_order(nest, lane, [x for _, x in inputs])
            ),
        ]
        if lane in nest.kept:
            item += _lane_loop(nest, lane, run, body.stores(lambda k, text: text, "[lane]"))
        else:
            for cell in range(len(totals) if run > 1 else 0):
                merge = body.merge(
                    body.accumulators(cell, "[0]"), body.accumulators(cell, "[lane]")
                )
                item += braced(f"for (int lane = 1; lane < {run}; lane++)", merge)
            item += body.stores(lambda k, text: text, "[0]")

        lines = ["typedef long offset;", "typedef unsigned long unsigned_offset;"]
        for k, (place, x) in enumerate(inputs):
            lines.append(f"const {c_type(x.dtype)} *restrict x{k} = arrays[{place}];")
        for k, (place, y) in enumerate(outputs):
            lines.append(f"{c_type(y.dtype)} *restrict y{k} = arrays[{place}];")
        lines += braced(f"FOR_SHARE(item, {items}L)", item)
        return "\n".join([*braced(f"TASK({name})", lines), ""])

    def _reduction(
        self, body: Body, lane: int | None, sides: Sequence[int], order: Sequence[int]
    ) -> list[str]:
        nest = body.nest
        # A guard that is the same for the whole tile and all lanes skips their work.
        uniform = [g for g in nest.guards if all(sides[v] == 1 for v in g.value.variables)]
        step = body.step(lambda k, text: text, "[lane]", uniform)
        lines = _lane_loop(nest, lane, 1 if lane is None else sides[lane], step)
        for v in reversed(order):
            if here := [guard for guard in uniform if v in guard.value.variables]:
                lines.insert(0, f"if (!({condition(here)})) continue;")
                uniform = [guard for guard in uniform if guard not in here]
            head = f"for (offset i{v} = 0; i{v} < {nest.extents[v]}; i{v} += {sides[v]})"
            lines = braced(head, lines)
        return braced(f"if ({condition(uniform)})", lines) if uniform else lines


def _lane_loop(nest: Nest, lane: int | None, run: int, lines: list[str]) -> list[str]:
    if lane is None:
        return braced("", ["const int lane = 0;", *lines])

    def loop(count: int) -> list[str]:
        head = f"ROLLED for (offset lane = 0, first = i{lane}; lane < {count}; lane++)"
        return braced(f"INDEPENDENT {head}", [f"const offset i{lane} = first + lane;", *lines])

    whole, rest = divmod(nest.extents[lane], run)
    if not rest:
        return loop(run)
    return braced(f"if (i{lane} < {whole * run})", loop(run)) + braced("else", loop(rest))
