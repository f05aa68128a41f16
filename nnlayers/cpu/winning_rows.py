"""Which of several values that are sent to one row is the greatest, or the least."""

from __future__ import annotations

from nnlayers.cpu.kernel import CpuKernel, Native, task_count
from nnlayers.cpu.machine import thread_count
from nnlayers.functions.indexing.segments import WinningRows
from nnlayers.graph.function import Specs


class WinningRowsCpu(Native, WinningRows, extension="cpu"):
    def setup(self, inputs: Specs) -> Specs:
        (winners,), (values, index) = super().setup(inputs), inputs
        work = winners.size + values.size
        self.kernel = CpuKernel(
            "winning_rows.c",
            {"winning_rows": min(task_count(self.rows, work), thread_count())},
            self.context.wide_dtype,
            work=work,
            ELEMENT=values.dtype,
            LEAST=int(self.least),
            ROWS=self.rows,
            WIDTH=values.shape[1],
            INDICES=index.size,
        )
        return (winners,)
