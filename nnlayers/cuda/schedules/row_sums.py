"""A RowSum as CUDA. A group of threads lies along the columns, and loops over what is summed.

In the source, variable 2 is `i2`, input 0 is `x0` and the output is `y`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack

from nnlayers.cuda.kernel import C_NAMES, VECTOR_BYTES, WARP, power_of_two_above
from nnlayers.graph.spec import DType
from nnlayers.ir.emit import C_TYPES, Assignment, Writer, literal
from nnlayers.ir.expression import arguments_of, walk
from nnlayers.ir.row_sum import Place, RowSum

THREADS = 256
#: From this compute capability on, one instruction adds four floats atomically.
_PACKED_ATOMICS = 90


class CudaRowSum(Writer):
    def __init__(
        self, total: RowSum, inputs: Sequence[DType], real: DType, capability: int
    ) -> None:
        super().__init__()
        self.total, self.inputs = total, inputs
        column, width = total.column, total.extents[total.column]
        self.sums_columns = column in total.summed
        self.inner = [v for v in total.summed if v != column]
        self.outer = [v for v in range(len(total.extents)) if v not in (column, *self.inner)]
        steps = (n for x in total.places if self._is_packed(x) for n in self._other_steps(x))
        self.lanes = math.gcd(VECTOR_BYTES // real.itemsize, width, *steps)
        # Single atomic additions are fastest where neighbouring threads make neighbouring ones.
        if total.target.row and (self.lanes < 4 or capability < _PACKED_ATOMICS):
            self.lanes = 1
        packs = width // self.lanes
        #: How many threads share the columns.
        self.group = min(WARP, power_of_two_above(packs)) if self.sums_columns else packs

    @property
    def blocks(self) -> int:
        return -(-int(self.total.count(self.outer)) * self.group // THREADS)

    def _is_packed(self, place: Place) -> bool:
        return place.at.coefficient(self.total.column) == 1

    def _other_steps(self, place: Place) -> list[int]:
        strides = (c for v, c in place.at.terms if v != self.total.column)
        return [*strides, place.at.offset, place.row.width if place.row else 0]

    def source(self) -> str:
        """The kernel `row_sum`, of the inputs, the output, the sizes and the faults."""
        inputs = (f"const {C_NAMES[x]} *__restrict__ x{k}, " for k, x in enumerate(self.inputs))
        rest = "real *__restrict__ y, const Words<SIZES> sizes, long long *fault"
        head = f'extern "C" __global__ void __launch_bounds__({THREADS})'
        with self.block(f"{head}\nrow_sum({''.join(inputs)}{rest})"):
            self._locate()
            self.line(f"real total[{self.lanes}] = {{}};")
            with self.block("if (exists)"), ExitStack() as loops:
                for v in self.inner + [self.total.column] * self.sums_columns:
                    loops.enter_context(self.block(self._loop(v)))
                self._add_terms()
            self._store()
        return "\n".join([*self.lines, ""])

    def _locate(self) -> None:
        total = self.total
        self.line(
            f"const Count thread = Count(blockIdx.x) * {THREADS} + threadIdx.x;",
            f"const Index first = thread % {self.group} * {self.lanes};",
            f"Count point = thread / {self.group};",
            f"const bool exists = point < {total.count(self.outer)};",
        )
        for v in reversed(self.outer[1:]):
            self.line(f"const Index i{v} = point % {total.extents[v]};")
            self.line(f"point /= {total.extents[v]};")
        self.line(*(f"const Index i{v} = point;" for v in self.outer[:1]))
        if not self.sums_columns:
            self.line(f"const Index i{total.column} = first;")

    def _loop(self, v: int) -> str:
        """Unrolling lets the loads of several terms wait together."""
        start, step = ("first", self.group * self.lanes) if v == self.total.column else ("0", 1)
        extent = self.total.extents[v]
        return f"#pragma unroll 4\nfor (Index i{v} = {start}; i{v} < {extent}; i{v} += {step})"

    def _add_terms(self) -> None:
        total, lanes = self.total, self.lanes
        leaves = {e: literal(e.payload, e.kind) for e in walk([total.value]) if e.op == "number"}
        for k, (position, place) in enumerate(total.loads):
            pointer, step = self._pointer(f"x{position}", place), place.at.coefficient(total.column)
            packed = f"load_pack<{lanes}>({pointer})"
            load = packed if step == 1 else f"gather_pack<{lanes}>({pointer}, {step})"
            self.line(f"const auto a{k} = {load};")
        for e in arguments_of([total.value]):
            leaves[e] = f"({C_TYPES[e.kind]})a{e.payload}.at[lane]"
        with self.block(f"#pragma unroll\nfor (int lane = 0; lane < {lanes}; ++lane)"):
            self.assign([Assignment("total[lane] += {};", total.value)], leaves, {})

    def _store(self) -> None:
        target = self.total.target
        pointer, step = self._pointer("y", target), target.at.coefficient(self.total.column)
        if self.sums_columns:
            self.line(f"const real sum = group_sum<{self.group}>(total);")
            self.line(f"if (exists && first == 0) *({pointer}) = sum;")
        elif target.row:
            self.line(f"if (exists) add_pack({pointer}, total);")
        elif step == 1:
            self.line(f"if (exists) store_pack({pointer}, total);")
        else:
            self.line(f"if (exists) scatter_pack({pointer}, total, {step});")

    def _pointer(self, array: str, place: Place) -> str:
        row = place.row
        start = f" + x{row.indices}[{row.at.text('i')}] * {row.width}" if row else ""
        return f"{array}{start} + {place.at.text('i')}"
