"""A recurrence as CUDA. A block owns one tile, and its threads share the points of each step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnlayers.cuda.kernel import WARP, ceil_div
from nnlayers.cuda.schedules.base import CUDA
from nnlayers.ir.emit import C_TYPES
from nnlayers.ir.emit_steps import Loop, Reduction, StepWriter
from nnlayers.ir.kernel import row_major
from nnlayers.ir.sizes import varies

_MOST_THREADS = 512


class CudaSteps(StepWriter):
    language = CUDA
    shared = "__shared__ "
    #: How many blocks must fit on a processor, or 0 to leave that to the compiler.
    resident_blocks = 0

    @property
    def threads(self) -> int:
        return min(_MOST_THREADS, ceil_div(self.stream.points, WARP) * WARP)

    @property
    def blocks(self) -> int:
        return self.stream.tiles

    def source(self) -> str:
        """The kernel `steps`, of the inputs, the outputs, any scratch, the sizes and the faults."""
        pointers = self.pointers() + [("real *", "scratch")] * bool(self.saved_size)
        # Threads read what others wrote of a stored state whose axes are coupled.
        own = "" if self.stream.states[0].coupled and not self.stream.sums else "__restrict__ "
        parameters = "".join(
            f"{kind}{'__restrict__ ' if kind.startswith('const') else own}{name}, "
            for kind, name in pointers
        )
        head = (
            f'extern "C" __global__ void __launch_bounds__({self.threads}, {self.resident_blocks})'
        )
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
