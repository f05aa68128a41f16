"""Taking and adding rows by index. This file and kernels/rows.c are the model to copy."""

from __future__ import annotations

from nnlayers.cpu.kernel import FLOATS, CpuKernel, Native, task_count
from nnlayers.cpu.machine import thread_count
from nnlayers.functions.indexing.rows import AddRows, TakeRows
from nnlayers.graph.function import Specs


class TakeRowsCpu(Native, TakeRows, extension="cpu"):
    def setup(self, inputs: Specs) -> Specs:
        (y,), (table, index) = super().setup(inputs), inputs
        self.kernel = CpuKernel(
            "rows.c",
            {"take_rows": task_count(index.size, y.size)},
            self.context.wide_dtype,
            work=y.size,
            ELEMENT=table.dtype,
            SUM=table.dtype,
            ROWS=table.shape[0],
            WIDTH=table.shape[1],
            INDICES=index.size,
        )
        return (y,)


class AddRowsCpu(Native, AddRows, extension="cpu", dtypes=FLOATS):
    def setup(self, inputs: Specs) -> Specs:
        (y,), (values, index) = super().setup(inputs), inputs
        work = y.size + values.size
        self.kernel = CpuKernel(
            "rows.c",
            {"add_rows": min(task_count(self.rows, work), thread_count())},
            self.context.wide_dtype,
            work=work,
            ELEMENT=values.dtype,
            SUM=y.dtype,
            ROWS=self.rows,
            WIDTH=y.shape[1],
            INDICES=index.size,
        )
        return (y,)
