"""A recurrence as CUDA. A block owns one tile, and its threads share the points of each step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnlayers.cuda.kernel import WARP, ceil_div, power_of_two_above
from nnlayers.cuda.schedules.base import CUDA
from nnlayers.ir.emit import C_TYPES, literal
from nnlayers.ir.emit_steps import Loop, Reduction, StepWriter
from nnlayers.ir.expression import Kind
from nnlayers.ir.kernel import row_major
from nnlayers.ir.sizes import varies

_MOST_THREADS = 512
#: How many steps of a linear recurrence a thread loads at once, and holds in registers.
_HELD_STEPS = 16


class CudaSteps(StepWriter):
    language = CUDA
    shared = "__shared__ "

    @property
    def threads(self) -> int:
        return min(_MOST_THREADS, ceil_div(self.stream.points, WARP) * WARP)

    def source(self) -> str:
        """The kernel `steps`, of the inputs, the outputs, any scratch, the sizes and the faults."""
        pointers = self.pointers() + [("real *", "scratch")] * bool(self.saved_size)
        # Threads read what others wrote of a stored state whose axes are coupled.
        own = "" if self.stream.states[0].coupled and not self.stream.sums else "__restrict__ "
        parameters = "".join(
            f"{kind}{'__restrict__ ' if kind.startswith('const') else own}{name}, "
            for kind, name in pointers
        )
        head = f'extern "C" __global__ void __launch_bounds__({self.threads})'
        with self.block(f"{head}\nsteps({parameters}const Words<SIZES> sizes, long long *fault)"):
            self.line("const Index tile = blockIdx.x;")
            if self.saved_size:
                self.line(f"real *const saved = scratch + (long long)tile * {self.saved_size};")
            self.write_tile()
        return "\n".join([*self.lines, ""])

    def padded(self, sides: list[int]) -> list[int]:
        """An odd pitch lets threads that go down a column meet different banks."""
        return [*sides[:-1], sides[-1] | 1] if len(sides) > 1 and sides[-1] >= 8 else sides

    def barrier(self) -> None:
        self.line("__syncthreads();")

    @contextmanager
    def each(self, count: int) -> Iterator[None]:
        once = f"if (const Index at = threadIdx.x; at < {count})"
        looped = f"for (Index at = threadIdx.x; at < {count}; at += {self.threads})"
        with self.block(once if count <= self.threads and not varies(count) else looped):
            yield

    def reduce(self, reduction: Reduction) -> None:
        loops = reduction.loops
        with self.each(math.prod(loop.most for loop in loops)):
            exists = self.unravel("at", loops)
            with self.block(f"if ({exists})"):
                self.total("total", reduction)
                self.line(reduction.store("total"))

    def unravel(self, flat: str, loops: Sequence[Loop]) -> str:
        """Declare the loops' indices at point number `flat`, and give the test that it exists."""
        for loop, stride in zip(loops, row_major([loop.most for loop in loops]), strict=True):
            self.line(f"const Index {loop.name} = {loop.start} + {flat} / {stride} % {loop.most};")
        ragged = [loop for loop in loops if loop.length != str(loop.most)]
        return " && ".join(f"{x.name} < {x.start} + {x.length}" for x in ragged) or "true"

    def total(self, name: str, reduction: Reduction) -> None:
        self.line(f"{C_TYPES[reduction.kind]} {name} = {reduction.identity};")
        for term in reduction.terms:
            with self.inside(term.loops):
                value, leaves, _ = self.value(term)
                assignment, total = reduction.merging(name, value)
                self.assign([assignment], leaves | total, {})


class CudaScan(CudaSteps):
    """A linear recurrence, which reads each input once however few lines it has.

    In each round, every thread holds one segment of one line. It works out what its segment does
    to the value that enters it, and learns that value from the segments before its own.
    """

    @property
    def segments(self) -> int:
        wanted = ceil_div(self.stream.shape[self.stream.time], _HELD_STEPS)
        return max(1, min(power_of_two_above(int(wanted)), _MOST_THREADS // self.stream.points))

    @property
    def threads(self) -> int:
        return self.segments * self.stream.points

    def write_tile(self) -> None:
        (state,), lines, segments = self.stream.states, self.stream.points, self.segments
        length, loops = state.shape[state.time], [self.along(a, f"p{a}") for a in state.across]
        linear = state.linear(self.kinds)
        assert linear is not None
        self.locate_tile()
        self.line(f"const Index line = threadIdx.x % {lines}, segment = threadIdx.x / {lines};")
        self.line(f"const bool exists = {self.unravel('line', loops)};")
        # A product of many gains needs more range than float32 has.
        self.line(f"__shared__ Stretch<double> stretches[{self.threads}];")
        self.line(f"double carried = {literal(linear.start, Kind.FLOAT)};")

        @contextmanager
        def held_steps() -> Iterator[None]:
            with self.block(f"#pragma unroll\nfor (int i = 0; i < {_HELD_STEPS}; i++)"):
                self.line(f"const Index step = begin + segment * {_HELD_STEPS} + i;")
                # Steps past the end repeat the last one's loads, so that none waits for a branch.
                self.line(f"const Index kept = step < {length} ? step : {length - 1};")
                self.line(f"const Index p{state.time} = {f'{length - 1} - ' * state.reverse}kept;")
                yield

        span = segments * _HELD_STEPS
        with self.block(f"for (Index begin = 0; begin < {length}; begin += {span})"):
            self.line(
                f"Stretch<real> held[{_HELD_STEPS}];", "Stretch<double> whole = {1, 0, true};"
            )
            with self.block("if (exists)"), held_steps():
                for name, nests in zip(("gain", "offset", "uses"), linear[:3], strict=True):
                    terms = self.terms(nests)
                    self.total(name, Reduction([], terms, state.reducer, Kind.FLOAT, str))
                self.line("held[i] = {gain, offset, uses != 0};")
                self.line(
                    "whole = i ? whole.then(held[i]) : Stretch<double>{gain, offset, uses != 0};"
                )
            self.line("stretches[threadIdx.x] = whole;", "__syncthreads();")
            with self.block("if (segment == 0)"), self.block(Loop.whole("s", segments).head):
                self.line(
                    f"Stretch<double>& stretch = stretches[s * {lines} + line];",
                    "const double entering = carried;",
                    "carried = stretch.across(entering), stretch.offset = entering;",
                )
            self.line("__syncthreads();", "real value = stretches[threadIdx.x].offset;")
            with self.block("if (exists)"), held_steps():
                self.line("value = held[i].after(value);")
                self.line(f"if (step < {length}) {self.storing(state)('value')}")
