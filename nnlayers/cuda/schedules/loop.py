"""Maps and row and column reductions as CUDA, with wide accesses and loads issued in batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from nnlayers.cuda.kernel import C_NAMES, VECTOR_BYTES, WARP, ceil_div
from nnlayers.cuda.schedules.base import CUDA, Body, declare_types, define_state, state_bytes
from nnlayers.cuda.schedules.dealing import RESIDENT_THREADS, deal
from nnlayers.cuda.schedules.one_hot import one_hot_test
from nnlayers.cuda.schedules.sweeps import needed_again, roots_of, storing_early
from nnlayers.cuda.schedules.threads import Threads, is_packed
from nnlayers.ir.emit import C_TYPES, Assignment, Emitter, Names
from nnlayers.ir.expression import Expr, constant, substitute, walk
from nnlayers.ir.kernel import Access, KernelIR, Position, Sweep
from nnlayers.ir.reducers import parts_of
from nnlayers.ir.sizes import may_leave_rest, varies
from nnlayers.ir.split import split
from nnlayers.ir.symbols import estimate, most

_CARRIED_REGISTERS = 32


def loop_body(
    kernel: KernelIR, threads: int, processors: int, numbers: Sequence[Expr], may_split: bool = True
) -> Body:
    """`numbers` are all that the launch passes to this body."""
    plan = deal(kernel, threads, processors)
    plan = plan if may_split or not kernel.reductions else replace(plan, splits=1)
    within_warp = plan.sweep_threads <= (WARP if plan.sweep_first else 1)
    shared = 0 if within_warp else threads * state_bytes(kernel, 1 if plan.by_rows else plan.lanes)
    if kernel.tallies:
        shared = max(shared, threads * plan.lanes * kernel.real.itemsize)
    is_split = bool(kernel.reductions) and plan.splits > 1
    is_long = bool(kernel.reductions) and not plan.by_rows and estimate(plan.steps) > 2 * plan.batch
    resident = RESIDENT_THREADS // threads if kernel.tallies or is_split or is_long else 0
    body, arrays = Body("", plan.blocks, threads, shared, 0, 0, resident), len(kernel.accesses)
    if not is_split:
        return body._replace(text=_LoopWriter(plan).write(numbers, arrays))

    # The last block to arrive merges all blocks' results, always in the same order.
    partial, merge, scratch = split(kernel, plan.splits)
    merging = replace(plan, kernel=merge, lanes=1 if plan.by_rows else plan.lanes, splits=1)
    lines = [
        f"{{\n{_LoopWriter(replace(plan, kernel=partial)).write(numbers, arrays + 2)}\n}}",
        f"block %= {plan.kept_blocks};",
        f"if (!last_to_arrive((unsigned*)arrays[{arrays + 1}] + block, {plan.splits})) return;",
        _LoopWriter(merging).write(numbers, arrays + 2),
    ]
    return body._replace(text="\n".join(lines), scratch_bytes=scratch, counters=plan.kept_blocks)


class _LoopWriter:
    def __init__(self, plan: Threads) -> None:
        self.plan, self.kernel, self.lanes = plan, plan.kernel, plan.lanes
        self.out = Emitter(plan.kernel, CUDA, by_columns=not plan.by_rows)
        self._inner = len(plan.kernel.shape) - 1
        #: The arrays in which values wait for a later sweep.
        self._carried: Names = {}

    def write(self, numbers: Sequence[Expr], first_extent: int) -> str:
        out, plan, kernel = self.out, self.plan, self.kernel
        declare_types(out, kernel.size)
        out.line(f"const auto* extents = arrays + {first_extent};")
        out.declare_numbers(numbers)
        points = out.count(kernel.kept, {self._inner: self.lanes})
        out.line(f"const Count blocks = ({points} - 1) / {plan.kept_threads} + 1;")
        if not kernel.reductions:  # Start at the end, which a library's kernel leaves in L2.
            out.line(f"block = blocks * {plan.splits} - 1 - block;")
        slow, fast = ("kept", "sweep") if plan.sweep_first else ("sweep", "kept")
        width = plan.sweep_threads if plan.sweep_first else plan.kept_threads
        out.line(
            f"const Count {fast}_thread = threadIdx.x % {width};",
            f"const Count {slow}_thread = threadIdx.x / {width};",
        )
        part = "block" if kernel.tallies else "block / blocks" if plan.splits > 1 else "0"
        out.line(f"const Count part = {part};")
        out.declare_arrays()
        if kernel.tallies:
            self._tallied_rows(points)
        else:
            self._point("(block - part * blocks)", points)
        return "\n".join(out.lines)

    def _tallied_rows(self, points: str) -> None:
        """A block takes many rows in turn, and each thread keeps the sums of its own columns."""
        out, plan, tallies = self.out, self.plan, self.kernel.tallies
        out.line(*(f"Sums<{self.lanes}> tally{k}[{plan.batch}] = {{}};" for k in tallies))
        with out.block(f"#pragma unroll 1\nfor (; block < blocks; block += {plan.blocks})"):
            self._point("block", points)
        merge = f"reduce_threads<{plan.sweep_threads}, {plan.sweep_threads * plan.kept_threads}>"
        with out.block(f"#pragma unroll\nfor (int step = 0; step < {plan.batch}; ++step)"):
            out.line(*(f"{merge}(tally{k}[step], shared, false);" for k in tallies))
        with self._each_step("0", "kept_thread == 0"):
            for k in tallies:
                self._store(k, f"tally{k}[step].at", self.lanes)

    def _point(self, block: str, points: str) -> None:
        """All work for the kept point that a thread has in `block`."""
        out, kernel = self.out, self.kernel
        out.line(f"const Count point = {block} * {self.plan.kept_threads} + kept_thread;")
        active = f"point < {points}"
        if self.plan.is_ragged:
            active += f" && sweep_thread < {self.plan.sweep_threads}"
        if kernel.reductions:
            out.line(f"const bool active = {active};")
        else:
            out.line(f"if (!({active})) return;", "const bool active = true;")
        out.unravel("(active ? point : 0)", kernel.kept, {self._inner: self.lanes})
        is_flat = len(kernel.shape) == 1 and not kernel.swept
        if is_flat and self.lanes > 1 and may_leave_rest(kernel.shape[0], self.lanes):
            self._uneven_end()
        self._load_unswept()
        self._sweeps()
        if kernel.last.stores:
            with out.block("if (active && sweep_thread == 0)"):
                self._compute(kernel.last, self._state_lanes)

    @property
    def _state_lanes(self) -> int:
        return 1 if self.plan.by_rows else self.lanes

    @property
    def _room(self) -> str:
        """How many elements of the line are left, from the thread's first lane on."""
        return f"int(min(Index({self.lanes}), {self.kernel.shape[-1]} - i{self._inner}))"

    def _may_be_short(self, lanes: int) -> bool:
        return lanes > 1 and self.plan.has_short_vector

    def _lanes_of(self, access: Access) -> int:
        return self.lanes if access.strides[-1] else 1

    def _address(self, k: int) -> str:
        return f"x{k} + ({self.out.index(self.kernel.loads[k].strides)})"

    def _load(self, k: int) -> str:
        access = self.kernel.loads[k]
        address, lanes = self._address(k), self._lanes_of(access)
        packed, step = is_packed(access, self.lanes), f"Index({access.strides[-1]})"
        # A short vector is loaded whole if it lies in one word of a padded line.
        is_one_word = lanes * access.dtype.itemsize <= VECTOR_BYTES and any(access.strides[:-1])
        if self._may_be_short(lanes) and not (packed and is_one_word):
            return f"load_some<{lanes}, {int(packed)}>({address}, {step}, {self._room})"
        if packed:
            kind = "stream" if self.plan.gives_up_cache(access) else "load"
            return f"{kind}_pack<{lanes}>({address})"
        return f"gather_pack<{lanes}>({address}, {step})"

    def _load_unswept(self) -> None:
        for k in self._loads_of(self.kernel.results):
            if not self.kernel.is_swept(self.kernel.loads[k].strides):
                self.out.line(f"const auto a{k} = {self._load(k)};")

    def _loads_of(self, roots: Iterable[Expr], one_sweep: bool = False) -> list[int]:
        nodes = walk(roots, stop=lambda e: one_sweep and e.op == "part")
        used = {e.payload for e in nodes if e.op == "argument"}
        return [k for k in range(len(self.kernel.loads)) if k in used]

    def _uneven_end(self) -> None:
        out, size, lanes = self.out, self.out.count([0]), self.lanes
        with out.block(f"if (i0 + {lanes} > {size})"):
            self.lanes = 1
            with out.block(f"for (Index i0 = {size} / {lanes} * {lanes}; i0 < {size}; ++i0)"):
                self._load_unswept()
                self._compute(self.kernel.last, 1)
            self.lanes = lanes
            out.line("return;")

    def _sweeps(self) -> None:
        out, plan, kernel = self.out, self.plan, self.kernel
        # One batch stays in registers through all sweeps.
        held = most(estimate(plan.steps), plan.steps) <= plan.batch
        sweeps = kernel.sweeps
        if held and sweeps:
            sweeps = storing_early(kernel)
            self._load_batch(self._loads_of(kernel.results), "0")
            self._prefetch(self._loads_of(kernel.results))
        for position, sweep in enumerate(sweeps, 1):
            for e in sweep.reductions:
                out.line(f"{define_state(out, e, self._state_lanes)} {out.state(e)};")
                out.reset(e, self._state_lanes)
            loads = self._loads_of(roots_of(kernel, sweep), one_sweep=True)
            known, out.known = out.known, self._computed_once(sweep)
            if held:
                carrying = self._declare_carried(sweep, sweeps[position:])
                self._compute_batch(sweep, loads, "0", carrying)
                self._carried |= carrying
            else:
                head = f"for (Count first = 0; first < {plan.steps}; first += {plan.batch})"
                with out.block(f"#pragma unroll 1\n{head}"):
                    self._load_batch(loads, "first")
                    self._compute_batch(sweep, loads, "first")
            out.known = known
            first = 1 if plan.sweep_first else plan.kept_threads
            merge = f"reduce_threads<{first}, {first * plan.sweep_threads}>"
            everyone = str(position < len(sweeps)).lower()
            out.line(*(f"{merge}({out.state(e)}, shared, {everyone});" for e in sweep.reductions))

    def _prefetch(self, loads: list[int]) -> None:
        """Few blocks on a processor would leave memory idle while they compute."""
        out, plan = self.out, self.plan
        if not (ahead := plan.points_ahead):
            return
        with out.block(f"if (point + {ahead} < {out.count(self.kernel.kept)})"):
            out.unravel(f"(point + {ahead})", self.kernel.kept)
            with self._each_step("0"):
                whole = (k for k in loads if all(self.kernel.loads[k].strides))
                out.line(*(f"prefetch({self._address(k)});" for k in whole))

    def _computed_once(self, sweep: Sweep) -> Names:
        """Computes what is the same at all of a thread's points, and gives all known names."""
        out, kernel = self.out, self.kernel
        operands = {e: kernel.operand(e).strides for e in kernel.arguments}
        moving = [e for e, steps in operands.items() if steps[-1] or kernel.is_swept(steps)]
        moving += [*out.moving(self._inner), *self._carried]
        moving += [part for e in sweep.reductions for part in parts_of(e)]
        roots = roots_of(kernel, sweep)
        # A thread with no point of its own must not report a fault.
        moving += [e for e in walk(roots) if e.op == "checked"]
        leaves = out.states("0") | {e: self._operand(e) for e in kernel.arguments} | self._carried
        return out.hoist([Assignment("", root) for root in roots], leaves, moving)

    def _declare_carried(self, sweep: Sweep, later: Sequence[Sweep]) -> Names:
        """Arrays for what `later` sweeps need again: all that fits, and any random numbers."""
        values = [e for e in needed_again(self.kernel, sweep, later) if e not in self._carried]
        if (len(self._carried) + len(values)) * self.plan.batch * self.lanes > _CARRIED_REGISTERS:
            values = [e for e in values if any(x.op == "philox" for x in walk([e]))]
        names = {e: f"carried{i}" for i, e in enumerate(values, len(self._carried))}
        for e, name in names.items():
            self.out.line(f"{C_TYPES[e.kind]} {name}[{self.plan.batch}][{self.lanes}];")
        return {e: f"{name}[step][lane]" for e, name in names.items()}

    @contextmanager
    def _each_step(self, first: str, active: str = "active") -> Iterator[None]:
        out, plan, reduces = self.out, self.plan, bool(self.kernel.reductions)
        with out.block(f"#pragma unroll\nfor (int step = 0; step < {plan.batch}; ++step)"):
            if reduces:
                chunk = f"({first} + step) * {plan.splits}" + " + part" * (plan.splits > 1)
            else:
                chunk = f"part * {plan.steps} + {first} + step"
            out.line(f"const Count along = ({chunk}) * {plan.sweep_threads} + sweep_thread;")
            covered = (
                ceil_div(plan.steps, plan.batch) * plan.batch * plan.splits * plan.sweep_threads
            )
            may_pass = varies(covered) or covered > plan.sweep_count
            inside = f"along < {plan.sweep_count}" if may_pass else "true"
            if not reduces and may_leave_rest(plan.steps, plan.batch):
                inside += f" && {first} + step < {plan.steps}"
            with out.block(f"if ({active} && {inside})"):
                # Start at the end, which the previous kernel left in the L2 cache.
                backwards = reduces and plan.splits > 1 and not plan.by_rows
                along = f"({plan.sweep_count - 1} - along)" if backwards else "along"
                out.unravel(along, self.kernel.swept, {self._inner: self.lanes})
                yield

    def _load_batch(self, loads: list[int], first: str) -> None:
        """Every load of a batch is issued before any store, which could alias it."""
        streamed = {k: x for k in loads if self.plan.is_streamed(x := self.kernel.loads[k])}
        for k, x in streamed.items():
            self.out.line(f"Pack<{C_NAMES[x.dtype]}, {self._lanes_of(x)}> a{k}[{self.plan.batch}];")
        with self._each_step(first):
            self.out.line(*(f"a{k}[step] = {self._load(k)};" for k in streamed))

    def _compute_batch(
        self, sweep: Sweep, loads: list[int], first: str, carrying: Mapping[Expr, str] = {}
    ) -> None:
        with self._each_step(first):
            for k in loads:
                x = self.kernel.loads[k]
                if self.kernel.is_swept(x.strides) and not self.plan.is_streamed(x):
                    self.out.line(f"const auto a{k} = {self._load(k)};")
            self._compute(sweep, self.lanes, carrying)

    def _compute(self, sweep: Sweep, lanes: int, carrying: Mapping[Expr, str] = {}) -> None:
        out, kernel, lane = self.out, self.kernel, "0" if self.plan.by_rows else "lane"
        carried = {} if sweep is kernel.last else self._carried
        leaves = out.states(lane) | {e: self._operand(e) for e in kernel.arguments} | carried
        # A row's lanes take turns at one state.
        moving = [*out.moving(self._inner, sweep.reductions), *carried]
        stores = [k for k in sweep.stores if k not in kernel.tallies]
        out.line(*(f"{C_TYPES[kernel.results[k].kind]} result{k}[{lanes}];" for k in stores))

        def storing(k: int) -> Assignment:
            target = f"result{k}[lane] =" if k in stores else f"tally{k}[step].at[lane] +="
            return Assignment(f"{target} {{}};", kernel.results[k])

        work = out.step(sweep, lane, storing)
        work += [Assignment(f"{target} = {{}};", e) for e, target in carrying.items()]
        self._across(lanes, work, leaves, moving)
        for k in stores:
            self._store(k, f"result{k}", lanes)

    def _across(
        self, lanes: int, work: list[Assignment], leaves: Names, moving: list[Expr]
    ) -> None:
        """Few vectors hold a row's label, so the others take a path that does not look for it."""
        out, values = self.out, [assignment.value for assignment in work]
        found = one_hot_test(self.kernel, values, leaves, moving) if lanes > 1 else None
        guard = [f"if (lane >= {self._room}) continue;"] * self._may_be_short(lanes)
        if found is None:
            return out.across(lanes, work, leaves, moving, guard)
        test, position, label = found
        known = dict(out.known)
        out.compute([label], leaves, known)
        gap = f"(unsigned long long){known[label]} - (long long)({out.position(position)})"
        with out.block(f"if (__builtin_expect({gap} < {lanes}, 0))"):
            out.across(lanes, work, leaves, moving, guard)
        values = list(substitute(values, {e: e for e in leaves} | {test: constant(False)}))
        with out.block("else"):
            plain = [a._replace(value=value) for a, value in zip(work, values, strict=True)]
            out.across(lanes, plain, leaves, moving, guard)

    def _operand(self, leaf: Expr) -> str:
        x = self.kernel.operand(leaf)
        if isinstance(x, Position):
            return self.out.position(x) + f" + lane * Index({x.strides[-1]})" * bool(x.strides[-1])
        pack = f"a{leaf.payload}" + "[step]" * self.plan.is_streamed(x)
        return self.out.read(f"lane_of({pack}, {'lane' if x.strides[-1] else 0})", x, leaf.kind)

    def _store(self, k: int, values: str, lanes: int) -> None:
        store = self.kernel.stores[k]
        address = f"y{k} + ({self.out.index(store.strides)})"
        packed, step = is_packed(store, self.lanes), f"Index({store.strides[-1]})"
        if self._may_be_short(lanes):
            self.out.line(f"store_some<{int(packed)}>({address}, {values}, {step}, {self._room});")
        elif packed:
            self.out.line(f"store_pack({address}, {values});")
        else:
            self.out.line(f"scatter_pack({address}, {values}, {step});")
