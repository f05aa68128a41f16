"""A recurrence as CUDA. A block owns one tile, and its threads share the points of each step."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnlayers.cuda.kernel import WARP, ceil_div, power_of_two_above
from nnlayers.cuda.schedules.base import CUDA
from nnlayers.ir.emit import C_TYPES
from nnlayers.ir.emit_steps import Loop, Reduction, StepWriter, Term
from nnlayers.ir.expression import node
from nnlayers.ir.kernel import row_major
from nnlayers.ir.sizes import varies

_MOST_THREADS = 1024
#: A thread that shares a point's terms with others gets at least so many.
_FEWEST_TERMS = 8


class CudaSteps(StepWriter):
    language = CUDA
    shared = "__shared__ "
    #: How many blocks must fit on a processor, or 0 to leave that to the compiler.
    resident_blocks = 0

    @property
    def threads(self) -> int:
        busy = self.stream.points * self._state_shares
        return min(_MOST_THREADS, ceil_div(busy, WARP) * WARP)

    @functools.cached_property
    def _state_shares(self) -> int:
        return max(self.shares(self.step_of(state)) for state in self.stream.states)

    @property
    def blocks(self) -> int:
        return self.stream.tiles

    def source(self) -> str:
        """The kernel `steps`, of the inputs, the outputs, any scratch, the sizes and the faults."""
        pointers = self.pointers() + [("real *", "scratch")] * bool(self.saved_size)
        # Threads may read what others wrote of a stored state.
        is_read_by_others = self.stream.states[0].coupled or self._state_shares > 1
        own = "" if is_read_by_others and not self.stream.sums else "__restrict__ "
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

    def shares(self, reduction: Reduction) -> int:
        """Among how many neighbouring threads the terms of each point are shared."""
        looping = [(term, _longest(term.loops)) for term in reduction.terms if term.loops]
        if not looping:
            return 1
        term, loop = max(looping, key=lambda pair: pair[1].most)
        points = [x for x in reduction.loops if x.most > 1]
        # Threads along the terms load neighbouring elements, or else they only add parallelism.
        is_contiguous = bool(points) and term.strided(loop) < term.strided(points[-1])
        spare = _MOST_THREADS // int(math.prod(x.most for x in points))
        most = min(WARP if is_contiguous else spare, WARP, int(loop.most) // _FEWEST_TERMS)
        return power_of_two_above(most + 1) // 2 or 1

    def reduce(self, reduction: Reduction) -> None:
        loops, shares = reduction.loops, self.shares(reduction)
        count = math.prod(loop.most for loop in loops) * shares
        if shares == 1:
            with self.each(count), self.block(f"if ({self.unravel('at', loops)})"):
                self.total("total", reduction)
                self.line(reduction.store("total"))
            return
        with self.each(ceil_div(count, WARP) * WARP):  # Shuffles need whole warps.
            self.line(f"const Index share = at % {shares};")
            self.line(
                f"const bool exists = at < {count} && {self.unravel(f'at / {shares}', loops)};"
            )
            self.line(f"{C_TYPES[reduction.kind]} total = {reduction.identity};")
            with self.block("if (exists)"):
                self._add_share(reduction, shares)
            with self.block(f"#pragma unroll\nfor (int gap = 1; gap < {shares}; gap *= 2)"):
                other = node("other", (), reduction.kind)
                assignment, names = reduction.merging("total", other)
                names[other] = "__shfl_xor_sync(0xffffffffu, total, gap)"
                self.assign([assignment], names, {})
            self.line(f"if (exists && share == 0) {reduction.store('total')}", "__syncwarp();")

    def _add_share(self, reduction: Reduction, shares: int) -> None:
        for term in reduction.terms:
            head, others = "if (share == 0)", term.loops
            if term.loops:
                name, start, length, _ = shared = _longest(term.loops)
                head = f"for (Index {name} = {start} + share; {name} < {start} + {length}; "
                head = f"#pragma unroll 8\n{head}{name} += {shares})"
                others = [loop for loop in term.loops if loop is not shared]
            with self.inside(others), self.block(head):
                self._add_term("total", reduction, term)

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
                self._add_term(name, reduction, term)

    def _add_term(self, name: str, reduction: Reduction, term: Term) -> None:
        value, leaves, _ = self.value(term)
        assignment, total = reduction.merging(name, value)
        self.assign([assignment], leaves | total, {})


def _longest(loops: Sequence[Loop]) -> Loop:
    return max(loops, key=lambda loop: loop.most)
