"""Formulas, reductions and copies on the GPU: any number of loops as one generated kernel."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.kernel import WARP, Kernel, by_value, read_source
from nnlayers.cuda.loop_schedule import Schedule, block_threads, schedule
from nnlayers.cuda.loop_source import loop_body
from nnlayers.graph.function import Arrays, Specs
from nnlayers.graph.spec import DType, Spec
from nnlayers.kernels.expression import Expr, Kind
from nnlayers.kernels.loop import Loop
from nnlayers.kernels.render import numbers_of
from nnlayers.plan.fused_loop import FusedLoop

_SIGNATURE = (
    "__device__ __forceinline__ void loop{}(const unsigned long long* arrays,\n"
    "    const unsigned long long* numbers, unsigned block, void* shared, long long* fault)"
)


def number_words(numbers: Sequence[Expr], real: DType) -> tuple[int, ...]:
    """The bits that `word_as` reads back."""
    values = (np.array(e.payload, real if e.kind is Kind.FLOAT else np.int64) for e in numbers)
    return tuple(int.from_bytes(value.tobytes(), "little") for value in values)


class LoopsSource(NamedTuple):
    text: str
    threads: int
    schedules: list[Schedule]
    numbers: list[int]


def loops_source(loops: tuple[Loop, ...], processors: int) -> LoopsSource:
    """The kernel `fused_loops`, without the prelude. Loops of equal code share one function."""
    threads = block_threads(loops)
    schedules = [schedule(loop, threads, processors) for loop in loops]
    bodies: dict[str, int] = {}
    body_of = [bodies.setdefault(loop_body(plan), len(bodies)) for plan in schedules]
    operands = (
        len(p.loop.loads) + len(p.loop.stores) + 2 * bool(p.scratch_words) for p in schedules
    )
    *first_array, arrays = itertools.accumulate(operands, initial=0)

    numbers: list[int] = []
    starts: dict[tuple[int, ...], int] = {}
    first_number = []
    for loop in loops:
        words = number_words(numbers_of(loop.results), loop.real)
        if words not in starts:
            starts[words] = arrays + len(numbers)
            numbers += words
        first_number.append(starts[words])

    def table(name: str, values: Sequence[int]) -> str:
        return f"__constant__ const unsigned {name}[] = {{{', '.join(map(str, values))}}};"

    first_block = list(itertools.accumulate((plan.blocks for plan in schedules), initial=0))
    parts = [
        f"constexpr int LOOPS = {len(loops)}, THREADS = {threads};",
        f"constexpr int WORDS = {arrays + len(numbers)};",
        f"constexpr int SHARED_BYTES = {max(_shared_bytes(p, threads) for p in schedules)};",
        *(f"{_SIGNATURE.format(i)} {{\n{body}\n}}" for body, i in bodies.items()),
    ]
    if len(loops) == 1:
        parts += [f"constexpr int FIRST_NUMBER = {arrays};", read_source("one_loop.cu")]
    else:
        cases = " ".join(f"case {i}: return loop{i}(__VA_ARGS__);" for i in bodies.values())
        parts += [
            table("FIRST_BLOCK", first_block),
            table("FIRST_ARRAY", first_array),
            table("FIRST_NUMBER", first_number),
            table("BODY", body_of),
            f"#define CASES(...) {cases}",
            read_source("many_loops.cu"),
        ]
    return LoopsSource("\n".join(parts), threads, schedules, numbers)


def _shared_bytes(plan: Schedule, threads: int) -> int:
    within_warp = plan.sweep_threads <= (WARP if plan.by_rows else 1)
    if within_warp or not plan.reductions:
        return 8
    exact = any(e.op == "reduce" and e.kind is Kind.INT for e in plan.loop.nodes)
    return threads * (1 if plan.by_rows else plan.lanes) * (8 if exact else plan.loop.real.itemsize)


class FusedLoopCuda(FusedLoop, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        self._gpu = device.gpu_of(self.context)
        text, threads, self._schedules, self._numbers = loops_source(
            self.loops, self._gpu.processors
        )
        blocks = sum(plan.blocks for plan in self._schedules)
        self.kernel = Kernel(
            self.context, text, "fused_loops", blocks, threads, real=self.loops[0].real
        )
        split = [plan for plan in self._schedules if plan.scratch_words]
        # The counters must start at zero, so they cannot live in the arena.
        self._arrivals = self._gpu.allocate(sum(p.kept_blocks for p in split), np.dtype(np.uint32))
        self._gpu.fill(self._arrivals, 0)
        return tuple(Spec((plan.scratch_words,), np.int64) for plan in split)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        address = self._gpu.address
        scratch = iter(outputs[sum(len(loop.stores) for loop in self.loops) :])
        arrivals = address(self._arrivals)
        words: list[int] = []
        operands = self.operands(inputs, outputs)
        for plan, (_, loads, stores) in zip(self._schedules, operands, strict=True):
            words += map(address, loads + stores)
            if plan.scratch_words:
                words += (address(next(scratch)), arrivals)
                arrivals += plan.kept_blocks * self._arrivals.itemsize
        self.kernel(by_value(words + self._numbers), np.uint64(self._gpu.fault_address))
