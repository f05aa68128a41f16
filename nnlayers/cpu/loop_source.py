"""A Loop as C that the compiler can vectorise along the innermost axis.

That axis is cut into runs. Each reduction keeps an array of sums. If the axis is kept, there is
one sum for each point of the run. If it is reduced, there is one for each vector lane, and they
are folded at the end. Either way the source alone fixes the order of additions.

A load that is contiguous along another axis is turned: transposed in registers, a band at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnlayers.cpu.formulas import Numbers, indented, loaded, offset, stored
from nnlayers.cpu.kernel import c_type, ceil_div, round_up, task_count
from nnlayers.cpu.machine import instruction_set
from nnlayers.kernels.expression import Expr, walk
from nnlayers.kernels.loop import Loop
from nnlayers.kernels.render import C_TYPES, combine, identity, statements

_LONGEST_RUN = 4096
_MOST_COLUMN_SUMS = 1024
#: A transposing loop reads this many cache lines side by side.
_TRANSPOSED_RUN = 32
_TURNED_RUN = 128
#: Turning has a fixed cost for each band, and is slow to compile.
_FEWEST_TURNED_LINES, _FEWEST_TURNED_POINTS = 4, 1 << 15
#: A reduction is split if it has fewer independent items than this, or chains this long.
_ENOUGH_ITEMS = 32
_LONGEST_CHAIN = 4096
_MOST_PARTIAL_SUMS = 1 << 18
PARTIAL_BYTES = 8


class LoopSource:
    """Its `arrays` are the loads, the stores, the numbers and, if it is split, the partial sums."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self.numbers = loop, Numbers(loop.results)
        self._indices = [f"i{axis}" for axis in range(len(loop.shape))]
        self._inner = len(loop.shape) - 1
        self._by_rows = loop.reduced[-1]
        self._sums = {e: f"sum{i}" for i, e in enumerate(e for e in loop.nodes if e.op == "reduce")}
        self._kept = [axis for axis, flag in enumerate(loop.reduced) if not flag]
        self._reduced = [axis for axis, flag in enumerate(loop.reduced) if flag]
        self._lanes = instruction_set().lanes(loop.real)
        self._banded, self._turned = _turned_loads(loop)
        self._cut_innermost_axis()
        self.work = loop.size * (len(loop.nodes) + len(loop.stores))
        self._items = self._count(self._kept)
        self._parts = self._part_count()
        self._results = self._items * (1 if self._by_rows else self._run)
        self.partial_sums = (self._parts > 1) * self._parts * self._results * len(self._sums)

        self.phases = {"sweep": task_count(self._items * self._parts, self.work)}
        lines = self._whole() if self._parts == 1 else self._partial() + self._combining()
        if self._parts > 1:
            self.phases["combine"] = task_count(self._items, self.partial_sums)
        self.text = indented(['#include "vector.h"'] * bool(self._turned) + lines)

    def _cut_innermost_axis(self) -> None:
        loop, lanes = self._loop, self._lanes
        longest = _MOST_COLUMN_SUMS if self._sums and not self._by_rows else _LONGEST_RUN
        strided = [a.strides for a in loop.loads + loop.stores if abs(a.strides[-1]) >= lanes]
        across = [strides.index(1) for strides in strided if 1 in strides]
        if self._turned:
            longest = _TURNED_RUN
            self._kept.sort(key=lambda axis: axis == self._banded)
        elif across and not self._reduced:
            longest = _TRANSPOSED_RUN
            self._kept.sort(key=lambda axis: axis == across[0])
        length = loop.shape[-1]
        self._run = min(length, round_up(ceil_div(length, ceil_div(length, longest)), 2 * lanes))
        # Two vectors of sums hide the latency of adding.
        folded = 2 * lanes if length >= 8 * lanes else min(lanes, 1 << length.bit_length() - 1)
        self._width = folded if self._by_rows else self._run

    def _extent(self, axis: int) -> int:
        step = self._run if axis == self._inner else self._lanes if axis == self._banded else 1
        return ceil_div(self._loop.shape[axis], step)

    def _count(self, axes: Sequence[int]) -> int:
        return math.prod(map(self._extent, axes))

    def _part_count(self) -> int:
        loop = self._loop
        if len(loop.sweeps) != 1:
            return 1
        chain = loop.reduced_size // (self._width if self._by_rows else 1)
        for_threads = min(_ENOUGH_ITEMS, self.work >> 16) // self._items
        affordable = _MOST_PARTIAL_SUMS // (loop.size // loop.reduced_size)
        wanted = max(for_threads, chain // _LONGEST_CHAIN)
        return max(1, min(wanted, affordable, self._count(self._reduced)))

    def _whole(self) -> list[str]:
        lines = [f"FOR_SHARE(item, {self._items}L) {{", *self._located("item", self._kept)]
        for reductions, stores in self._loop.sweeps:
            lines += self._sweep(reductions, stores, "0", str(self._count(self._reduced)))
        return self._task("sweep", [*lines, *self._over_band(self._last_stores()), "}"])

    def _over_band(self, body: list[str]) -> list[str]:
        if self._banded is None:
            return body
        index, pitch = self._indices[self._banded], round_up(self._run, self._lanes)
        corner = [
            {self._banded: "band", self._inner: "start"}.get(*i) for i in enumerate(self._indices)
        ]
        lines = [f"const long height = LEFT({self._loop.shape[self._banded]}, band, LANES);"]
        for i in self._turned:
            strides = self._loop.loads[i].strides
            source = f"x{i} + {offset(corner, strides)}"
            lines.append(f"real turned{i}[LANES][{pitch}];")
            lines.append(f"turn(turned{i}[0], {pitch}, {source}, {strides[-1]}, count, height);")
        lines += [
            "for (long line = 0; line < height; line++) {",
            f"const long {index} = band + line;",
        ]
        return [*lines, *body, "}"]

    def _partial(self) -> list[str]:
        ((reductions, stores),), steps = self._loop.sweeps, self._count(self._reduced)
        first, end = (f"{part} * {steps} / {self._parts}" for part in ("part", "(part + 1)"))
        saves = [f"{self._partial_sum(e)} = {self._sums[e]}[lane];" for e in reductions]
        lines = [
            f"FOR_SHARE(job, {self._items * self._parts}L) {{",
            f"const long part = job / {self._items}, item = job % {self._items};",
            *self._located("item", self._kept),
            *self._sweep(reductions, stores, first, end),
            *_over_lanes(self._result_count, saves),
            "}",
        ]
        return self._task("sweep", lines)

    def _combining(self) -> list[str]:
        adds = [self._add(e, self._partial_sum(e)) for e in self._sums]
        lines = [
            f"FOR_SHARE(item, {self._items}L) {{",
            *self._located("item", self._kept),
            *self._new_sums(list(self._sums)),
            f"for (long part = 0; part < {self._parts}; part++) {{",
            *_over_lanes(self._result_count, adds),
            "}",
            *self._last_stores(),
            "}",
        ]
        return self._task("combine", lines)

    @property
    def _result_count(self) -> str:
        return "1" if self._by_rows else "count"

    def _partial_sum(self, e: Expr) -> str:
        position = next(i for i, other in enumerate(self._sums) if other is e)
        start = position * self._parts * self._results * PARTIAL_BYTES
        place = f"part * {self._results} + item * {self._results // self._items} + lane"
        return f"(({C_TYPES[e.kind]} *)(partials + {start}))[{place}]"

    def _task(self, name: str, body: list[str]) -> list[str]:
        loads, count = len(self._loop.loads), len(self._loop.loads) + len(self._loop.stores)
        lines = [
            f"const {c_type(access.dtype)} *const x{i} = arrays[{i}];"
            if i < loads
            else f"{c_type(access.dtype)} *const y{i - loads} = arrays[{i}];"
            for i, access in enumerate(self._loop.loads + self._loop.stores)
        ]
        lines += self.numbers.declarations(f"arrays[{count}]")
        if self._parts > 1:
            lines.append(f"char *const partials = arrays[{count + 1}];")
        return [f"TASK({name}) {{", *lines, *body, "}"]

    def _located(self, flat: str, axes: Sequence[int]) -> list[str]:
        """The indices on `axes` from one flat index. The innermost axis gets a run."""
        lines = []
        for position, axis in enumerate(axes):
            index = f"{flat} / {self._count(axes[position + 1 :])}"
            index += f" % {self._extent(axis)}" if position else ""
            if axis == self._banded:
                lines.append(f"const long band = {index} * LANES;")
                continue
            if axis != self._inner:
                lines.append(f"const long i{axis} = {index};")
                continue
            length, run = self._loop.shape[-1], self._run
            count = f"min({run}, {length} - start)" if length % run else run
            lines.append(f"const long start = {index} * {run}, count = {count};")
        return lines

    def _new_sums(self, reductions: list[Expr]) -> list[str]:
        arrays = [f"{C_TYPES[e.kind]} {self._sums[e]}[{self._width}];" for e in reductions]
        starts = [f"{self._sums[e]}[lane] = {identity(e)};" for e in reductions]
        return arrays + _over_lanes(str(self._width), starts)

    def _add(self, e: Expr, value: str) -> str:
        own = f"{self._sums[e]}[lane]"
        return f"{own} = {combine(e, own, value)};"

    def _sweep(self, reductions: list[Expr], stores: list[int], first: str, end: str) -> list[str]:
        before, body = self._point(reductions, stores)
        lines = [
            *self._new_sums(reductions),
            f"for (long step = {first}; step < {end}; step++) {{",
            *self._located("step", self._reduced),
            *before,
        ]
        if not (self._by_rows and reductions):
            return [*lines, *self._over_run("start", "count", body), "}"]
        width = self._width
        lines += [
            f"for (long block = 0; block < count / {width}; block++) {{",
            *self._over_run(f"start + block * {width}", str(width), body),
            "}",
        ]
        if self._loop.shape[-1] % width:
            lines += self._over_run(f"start + count / {width} * {width}", f"count % {width}", body)
        lines.append("}")
        while width := width // 2:
            folds = [self._add(e, f"{self._sums[e]}[lane + {width}]") for e in reductions]
            lines += _over_lanes(str(width), folds)
        return lines

    def _last_stores(self) -> list[str]:
        loop = self._loop
        stores = [k for k, store in enumerate(loop.stores) if not loop.is_swept(store.strides)]
        if not stores:
            return []
        before, body = self._point([], stores)
        return before + (body if self._by_rows else self._over_run("start", "count", body))

    def _over_run(self, start: str, count: str, body: list[str]) -> list[str]:
        return _over_lanes(count, [f"const long i{self._inner} = {start} + lane;", *body])

    def _point(self, reductions: list[Expr], stores: list[int]) -> tuple[list[str], list[str]]:
        """The work at one point: what stays the same along a run, and the rest."""
        loop, operands = self._loop, self._loop.loads + self._loop.positions
        roots = [e.args[0] for e in reductions] + [loop.results[k] for k in stores]
        names = dict(self.numbers.names)
        names.update({e: f"{s}[{0 if self._by_rows else 'lane'}]" for e, s in self._sums.items()})
        moving = set() if self._by_rows else set(self._sums)
        before: list[str] = []
        body: list[str] = []
        nodes = [e for e in walk(roots, stop=names.__contains__) if e not in names]
        for e in nodes:
            is_argument = e.op == "argument"
            if operands[e.payload].strides[-1] if is_argument else not moving.isdisjoint(e.args):
                moving.add(e)
            if is_argument:
                names[e] = f"a{e.payload}_{e.kind.value}"
                declaration = f"const {C_TYPES[e.kind]} {names[e]} = {self._argument(e)};"
                (body if e in moving else before).append(declaration)
        before += statements([e for e in nodes if e not in moving], names, "u")
        body += statements(roots, names)
        body += [self._add(e, names[e.args[0]]) for e in reductions]
        for k in stores:
            place = offset(self._indices, loop.stores[k].strides)
            body.append(f"y{k}[{place}] = {stored(names[loop.results[k]], loop.stores[k].dtype)};")
        return before, body

    def _argument(self, e: Expr) -> str:
        loads = self._loop.loads
        if e.payload >= len(loads):
            position = self._loop.positions[e.payload - len(loads)]
            return f"{offset(self._indices, position.strides)} + {position.offset}"
        element = f"x{e.payload}[{offset(self._indices, loads[e.payload].strides)}]"
        if e.payload in self._turned:
            element = f"turned{e.payload}[line][lane]"
        return loaded(element, loads[e.payload].dtype, e.kind)


def _turned_loads(loop: Loop) -> tuple[int | None, list[int]]:
    """The axis that is taken in bands, and the loads that are contiguous along it."""
    if any(loop.reduced) or loop.size < _FEWEST_TURNED_POINTS:
        return None, []
    axes = {
        i: load.strides.index(1)
        for i, load in enumerate(loop.loads)
        if load.dtype == loop.real and abs(load.strides[-1]) > 1 and 1 in load.strides
    }
    banded = next(iter(axes.values()), None)
    if banded is None or min(loop.shape[banded], loop.shape[-1]) < _FEWEST_TURNED_LINES:
        return None, []
    return banded, [i for i, axis in axes.items() if axis == banded]


def _over_lanes(count: str, body: list[str]) -> list[str]:
    if not body:
        return []
    return [f"INDEPENDENT for (long lane = 0; lane < {count}; lane++) {{", *body, "}"]
