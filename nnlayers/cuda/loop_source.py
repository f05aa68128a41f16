"""A scheduled loop as the body of a CUDA function.

The body sees `arrays` (loads, stores, then partial results and arrival counters), `numbers`,
`block` (counted from the loop's first), `shared` and `fault`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from nnlayers.cuda.kernel import C_NAMES, VECTOR_BYTES
from nnlayers.cuda.loop_schedule import Schedule
from nnlayers.kernels import render
from nnlayers.kernels.expression import Expr, walk
from nnlayers.kernels.loop import Access, Sweep
from nnlayers.kernels.render import C_TYPES

_LARGEST_INT = 2**31 - 1


def loop_body(plan: Schedule) -> str:
    return "\n".join(_Writer(plan).write())


def _is_reduction(e: Expr) -> bool:
    return e.op == "reduce"


class _Writer:
    def __init__(self, plan: Schedule) -> None:
        self.plan, self.loop, self.lanes = plan, plan.loop, plan.lanes
        self._lines: list[str] = []
        self._depth = 1
        loop = self.loop
        strides = [x.strides for x in loop.loads + loop.stores] + [
            p.strides for p in loop.positions
        ]
        reach = max(sum(n * abs(s) for n, s in zip(loop.shape, x, strict=True)) for x in strides)
        self._narrow = max(reach, loop.size, plan.scratch_words) < _LARGEST_INT // 2
        self._reductions = {
            e: f"total{j}" for j, e in enumerate(e for s in loop.sweeps for e in s.reductions)
        }
        self._numbers = {e: f"number{j}" for j, e in enumerate(render.numbers_of(loop.results))}

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextmanager
    def scope(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def unrolled(self, index: str, count: int) -> Iterator[None]:
        self.line("#pragma unroll")
        with self.scope(f"for (int {index} = 0; {index} < {count}; ++{index})"):
            yield

    def write(self) -> list[str]:
        self._declare_operands()
        plan = self.plan
        if not self._reductions:  # From the end, which a library's kernel leaves in the L2 cache.
            self.line(f"block = {plan.blocks - 1} - block;")
        slow, fast = ("kept", "sweep") if plan.by_rows else ("sweep", "kept")
        width = plan.sweep_threads if plan.by_rows else plan.kept_threads
        self.line(f"const Count {fast}_thread = threadIdx.x % {width};")
        self.line(f"const Count {slow}_thread = threadIdx.x / {width};")
        self.line(f"const Count kept_block = block % {plan.kept_blocks};")
        self.line(f"const Count split = block / {plan.kept_blocks};")
        self.line(f"const Count point = kept_block * {plan.kept_threads} + kept_thread;")
        if self._reductions:
            self.line(f"const bool active = point < {plan.kept_count};")
            self._coordinates("(active ? point : 0)", reduced=False)
        else:
            self.line(f"if (point >= {plan.kept_count}) return;")
            self.line("const bool active = true;")
            self._coordinates("point", reduced=False)
        if self.loop.shape[-1] % self.lanes:
            self._uneven_end()
        self._load_unswept()
        self._sweeps()
        unswept = [k for k, x in enumerate(self.loop.stores) if not self.loop.is_swept(x.strides)]
        if unswept:
            with self.scope("if (active && sweep_thread == 0)"):
                self._compute(Sweep([], unswept), 1 if plan.by_rows else self.lanes)
        return self._lines

    def _declare_operands(self) -> None:
        loop = self.loop
        self.line(f"using Index = {'int' if self._narrow else 'long long'};")
        self.line(f"using Count = unsigned{'' if self._narrow else ' long long'};")
        for k, load in enumerate(loop.loads):
            self.line(f"const auto* in{k} = (const {C_NAMES[load.dtype]}*)arrays[{k}];")
        for k, store in enumerate(loop.stores):
            self.line(f"auto* out{k} = ({C_NAMES[store.dtype]}*)arrays[{len(loop.loads) + k}];")
        for j, (e, name) in enumerate(self._numbers.items()):
            self.line(f"const auto {name} = word_as<{C_TYPES[e.kind]}>(numbers[{j}]);")

    def _coordinates(self, flat: str, reduced: bool) -> None:
        """Declare `i0`, `i1`, ... of one side. The innermost axis counts whole packs of lanes."""
        axes = [axis for axis, flag in enumerate(self.loop.reduced) if flag == reduced]
        inner = 1
        for axis in reversed(axes):
            lanes = self.lanes if axis == len(self.loop.shape) - 1 else 1
            size = self.loop.shape[axis] // lanes
            text = flat if inner == 1 else f"{flat} / {inner}"
            text = text if axis == axes[0] else f"{text} % {size}"
            self.line(f"const Index i{axis} = {text}{f' * {lanes}' if lanes > 1 else ''};")
            inner *= size

    @staticmethod
    def _offset(strides: Sequence[int]) -> str:
        terms = [f"i{axis} * {step}" for axis, step in enumerate(strides) if step]
        return " + ".join(terms).replace(" * 1 ", " ") or "0"

    def _lanes_of(self, access: Access) -> int:
        return self.lanes if access.strides[-1] else 1

    def _is_packed(self, access: Access) -> bool:
        needed = min(VECTOR_BYTES, self.lanes * access.dtype.itemsize)
        steps = (step * access.dtype.itemsize for step in access.strides[:-1])
        return access.strides[-1] == 1 and math.gcd(access.alignment, *steps) % needed == 0

    def _load(self, k: int) -> str:
        access = self.loop.loads[k]
        address, lanes = f"in{k} + ({self._offset(access.strides)})", self._lanes_of(access)
        if self._is_packed(access):
            kind = "stream" if self.plan.gives_up_cache(access) else "load"
            return f"{kind}_pack<{lanes}>({address})"
        return f"gather_pack<{lanes}>({address}, Index({access.strides[-1]}))"

    def _load_unswept(self) -> None:
        for k, load in enumerate(self.loop.loads):
            if not self.loop.is_swept(load.strides):
                self.line(f"const auto a{k} = {self._load(k)};")

    def _uneven_end(self) -> None:
        size, lanes = self.loop.shape[-1], self.lanes
        with self.scope(f"if (i0 + {lanes} > {size})"):
            self.lanes = 1
            with self.scope(f"for (Index i0 = {size - size % lanes}; i0 < {size}; ++i0)"):
                self._load_unswept()
                self._compute(Sweep([], list(range(len(self.loop.stores)))), 1)
            self.lanes = lanes
            self.line("return;")

    def _sweeps(self) -> None:
        plan, loop = self.plan, self.loop
        held = plan.steps == plan.batch
        if held and loop.sweeps:
            self._load_batch(loop.results, "0")
        for sweep in loop.sweeps:
            self._start_totals(sweep.reductions, declare=True)
            if held:
                self._compute_batch(sweep, "0")
            else:
                header = f"for (Count first = 0; first < {plan.steps}; first += {plan.batch})"
                self.line("#pragma unroll 1")
                with self.scope(header):
                    self._load_batch(self._roots(sweep), "first")
                    self._compute_batch(sweep, "first")
            self._combine(sweep.reductions, last=sweep is loop.sweeps[-1])
        if plan.splits > 1 and self._reductions:
            self._combine_splits(list(self._reductions))

    def _roots(self, sweep: Sweep) -> list[Expr]:
        return [e.args[0] for e in sweep.reductions] + [self.loop.results[k] for k in sweep.stores]

    @contextmanager
    def _each_step(self, first: str) -> Iterator[None]:
        plan = self.plan
        with self.unrolled("step", plan.batch):
            if self._reductions:
                chunk = f"({first} + step) * {plan.splits} + split"
            else:
                chunk = f"split * {plan.steps} + {first} + step"
            self.line(f"const Count along = ({chunk}) * {plan.sweep_threads} + sweep_thread;")
            covered = -(-plan.steps // plan.batch) * plan.batch * plan.splits * plan.sweep_threads
            inside = f"along < {plan.sweep_count}" if covered > plan.sweep_count else "true"
            if not self._reductions and plan.steps % plan.batch:
                inside += f" && {first} + step < {plan.steps}"
            with self.scope(f"if (active && {inside})"):
                # From the end, which the previous kernel left in the L2 cache.
                backwards = self._reductions and plan.splits > 1 and not plan.by_rows
                self._coordinates(
                    f"({plan.sweep_count - 1} - along)" if backwards else "along", reduced=True
                )
                yield

    def _load_batch(self, roots: Iterable[Expr], first: str) -> None:
        """Every load of a batch is issued before any store, which could alias it."""
        loop = self.loop
        stop = None if roots is loop.results else _is_reduction
        used = {e.payload for e in walk(roots, stop) if e.op == "argument"}
        swept = [k for k, x in enumerate(loop.loads) if k in used and self.plan.is_streamed(x)]
        for k in swept:
            pack = f"Pack<{C_NAMES[loop.loads[k].dtype]}, {self._lanes_of(loop.loads[k])}>"
            self.line(f"{pack} a{k}[{self.plan.batch}];")
        with self._each_step(first):
            for k in swept:
                self.line(f"a{k}[step] = {self._load(k)};")

    def _compute_batch(self, sweep: Sweep, first: str) -> None:
        used = {e.payload for e in walk(self._roots(sweep), _is_reduction) if e.op == "argument"}
        with self._each_step(first):
            for k, x in enumerate(self.loop.loads):
                if k in used and self.loop.is_swept(x.strides) and not self.plan.is_streamed(x):
                    self.line(f"const auto a{k} = {self._load(k)};")
            self._compute(sweep, self.lanes)

    def _names(self) -> dict[Expr, str]:
        loop = self.loop
        lane = "0" if self.plan.by_rows else "lane"
        names = self._numbers | {e: f"{name}[{lane}]" for e, name in self._reductions.items()}
        for e in loop.nodes:
            if e.op != "argument":
                continue
            if e.payload < len(loop.loads):
                strides = loop.loads[e.payload].strides
                step = "[step]" if self.plan.is_streamed(loop.loads[e.payload]) else ""
                text = f"a{e.payload}{step}.at[{'lane' if strides[-1] else 0}]"
            else:
                strides, offset = loop.positions[e.payload - len(loop.loads)]
                text = f"({offset} + {self._offset(strides)} + lane * Index({strides[-1]}))"
            names[e] = f"(({C_TYPES[e.kind]}){text})"
        return names

    def _compute(self, sweep: Sweep, lanes: int) -> None:
        loop, names = self.loop, self._names()
        for k in sweep.stores:
            self.line(f"{C_TYPES[loop.results[k].kind]} result{k}[{lanes}];")
        with self.unrolled("lane", lanes):
            for statement in render.statements(self._roots(sweep), names):
                self.line(statement)
            for e in sweep.reductions:
                self.line(f"{names[e]} = {render.combine(e, names[e], names[e.args[0]])};")
            for k in sweep.stores:
                self.line(f"result{k}[lane] = {names[loop.results[k]]};")
        for k in sweep.stores:
            store = loop.stores[k]
            address = f"out{k} + ({self._offset(store.strides)})"
            if self._is_packed(store):
                self.line(f"store_pack({address}, result{k});")
            else:
                self.line(f"scatter_pack({address}, result{k}, Index({store.strides[-1]}));")

    @property
    def _total_lanes(self) -> int:
        return 1 if self.plan.by_rows else self.lanes

    def _start_totals(self, reductions: list[Expr], declare: bool) -> None:
        for e in reductions:
            name = self._reductions[e]
            if declare:
                self.line(f"{C_TYPES[e.kind]} {name}[{self._total_lanes}];")
            with self.unrolled("lane", self._total_lanes):
                self.line(f"{name}[lane] = {render.identity(e)};")

    def _combine(self, reductions: list[Expr], last: bool) -> None:
        plan = self.plan
        first = 1 if plan.by_rows else plan.kept_threads
        needed = "sweep_thread == 0" if last else "true"
        for e in reductions:
            c_type = C_TYPES[e.kind]
            combine = f"[]({c_type} a, {c_type} b) {{ return {render.combine(e, 'a', 'b')}; }}"
            self.line(
                f"reduce_threads<{first}, {first * plan.sweep_threads}>"
                f"({self._reductions[e]}, {combine}, shared, {needed});"
            )

    def _combine_splits(self, reductions: list[Expr]) -> None:
        """The last block to arrive adds up all blocks' results, always in the same order."""
        plan, lanes = self.plan, self._total_lanes
        scratch = len(self.loop.loads) + len(self.loop.stores)
        words = plan.scratch_words // len(reductions)
        row = plan.kept_count * lanes
        for j, e in enumerate(reductions):
            start = f"(long long*)arrays[{scratch}] + {j * words}"
            self.line(f"auto* partial{j} = ({C_TYPES[e.kind]}*)({start}) + point * {lanes};")
        with self.scope("if (active && sweep_thread == 0)"):
            for j, e in enumerate(reductions):
                self.line(f"store_pack(partial{j} + split * {row}, {self._reductions[e]});")
        arrivals = f"(unsigned*)arrays[{scratch + 1}] + kept_block"
        self.line(f"if (!last_to_arrive({arrivals}, {plan.splits})) return;")
        self._start_totals(reductions, declare=False)
        self.line("#pragma unroll 4")
        each = f"Count s = sweep_thread; active && s < {plan.splits}; s += {plan.sweep_threads}"
        with self.scope(f"for ({each})"):
            for j, e in enumerate(reductions):
                total = f"{self._reductions[e]}[lane]"
                self.line(f"const auto part{j} = load_pack<{lanes}>(partial{j} + s * {row});")
                with self.unrolled("lane", lanes):
                    self.line(f"{total} = {render.combine(e, total, f'part{j}.at[lane]')};")
        self._combine(reductions, last=True)
