"""Taking and adding rows on the GPU."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.kernel import Kernel, family_sizes, launch_size, vector_width
from nnlayers.functions.indexing.rows import AddRows, TakeRows
from nnlayers.functions.linalg.products import matmul, swap_last
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import Elementwise, cast, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Arrays, Specs, Variables
from nnlayers.graph.precision import is_narrow
from nnlayers.graph.spec import is_float
from nnlayers.graph.views import reshape
from nnlayers.ir.expression import Expr, Int, argument
from nnlayers.ir.scalar import to_float
from nnlayers.ir.symbols import estimate, least
from nnlayers.plan.ops import Graph, Op, Value
from nnlayers.plan.rewrite import Rewrite
from nnlayers.plan.stage import ReplaysSetup

_ROW_OWNERS = 256
_FEW_ROWS = 1024
_VECTOR_ATOMICS = 90


class TakeRowsCuda(ReplaysSetup, TakeRows, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        (y,) = super().setup(inputs)
        lanes = vector_width(y.shape[1], y.dtype)
        size = launch_size(y.size // lanes)
        constants: dict[str, Any] = {
            "T": y.dtype,
            "LANES": lanes,
            "OWNERS": _ROW_OWNERS,
            "Sum": self.context.wide_dtype,
            **family_sizes("take_rows", WIDTH=y.shape[1]),
        }
        self.kernel = Kernel.from_file(self.context, "rows.cu", "take_rows", *size, **constants)
        return (y,)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.kernel(*inputs, *outputs, np.int64(inputs[1].size))


def take_before_converting(graph: Graph) -> Graph:
    """Lets a lookup read a table as it is stored, where converting all of it would move more."""
    lookups = [op for op in graph.ops if isinstance(op.function, TakeRowsCuda)]
    if not lookups:
        return graph
    rewrite, taken = Rewrite(graph, native=True), Counter[Value]()
    for op in lookups:
        taken[op.inputs[0]] += op.outputs[0].shape[0]
    for op in lookups:
        (table, index), (y,) = op.inputs, op.outputs
        source = rewrite.producers.get(table)
        if source and _narrows(source) and 2 * estimate(taken[table]) < table.shape[0]:
            with rewrite.beside(op):
                with widened():
                    rows = TakeRows()(rewrite.variable(source.inputs[0]), rewrite.variable(index))
                rewrite.replace(y, cast(rows, y.dtype))
    return rewrite.result()


def _narrows(op: Op) -> bool:
    """Whether it only rounds float32 values to 16 bits."""
    if not isinstance(op.function, Elementwise) or len(op.inputs + op.outputs) != 2:
        return False
    (x,), (y,) = op.inputs, op.outputs
    is_copy = op.function.results[0] is argument(0) and x.shape == y.shape
    return is_copy and x.dtype == np.float32 and is_narrow(y.dtype)


class AddRowsCuda(ReplaysSetup, AddRows, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        values, _ = inputs
        width = values.shape[1]
        in_order = self.context.deterministic
        # CUDA adds 64-bit integers atomically only without a sign, which gives the same bits.
        sums = self.context.wide_dtype if is_float(values.dtype) else np.dtype(np.uint64)
        has_vectors = device.gpu_of(self.context).capability >= _VECTOR_ATOMICS
        lanes = 4 if has_vectors and sums == np.float32 and width % 4 == 0 else 1
        self.kernel = Kernel.from_file(
            self.context,
            "rows.cu",
            "add_rows_in_order" if in_order else "add_rows",
            *launch_size(_ROW_OWNERS * width if in_order else values.size // lanes),
            T=values.dtype,
            LANES=lanes,
            OWNERS=_ROW_OWNERS,
            Sum=sums,
            **family_sizes("add_rows", WIDTH=width),
        )
        return super().setup(inputs)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        device.gpu_of(self.context).fill(outputs[0], 0)
        self.kernel(*inputs, *outputs, np.int64(inputs[1].size))


@elementwise
def _one_hot(index: Int, row: Int) -> Expr:
    return to_float(index == row)


class AddRowsByProduct(AddRows, extension="cuda", priority=1):
    """Where many wide values meet in few rows, a 16-bit product beats atomics that collide."""

    def accepts(self, inputs: Specs) -> bool:
        count, width = inputs[0].shape
        if inputs[0].dtype.name != "bfloat16":
            return False
        return self.rows <= least(_FEW_ROWS, width, estimate(count) // 16)

    def expand(self, inputs: Variables) -> Variables:
        values, index = inputs
        hits = _one_hot(reshape(index, (index.size, 1)), positions((1, self.rows), 1))
        return (cast(matmul(swap_last(hits), values), self.context.wide_dtype),)
