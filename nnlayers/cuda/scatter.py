"""Which of several writes to a row wins, on the GPU."""

from __future__ import annotations

from typing import Any

from nnlayers.cuda.kernel import Kernel, family_sizes, launch_size
from nnlayers.functions.indexing.gathering import LastWriter
from nnlayers.functions.indexing.segments import WinningRows
from nnlayers.graph.function import Arrays, Specs
from nnlayers.graph.spec import Spec


class LastWriterCuda(LastWriter, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        sizes = family_sizes("last_writer", ROWS=self.rows, COUNT=inputs[0].size)
        self.clear, self.mark = (
            Kernel.from_file(self.context, "last_writer.cu", name, *launch_size(threads), **sizes)
            for name, threads in (("no_writers", self.rows), ("last_writer", inputs[0].size))
        )
        return super().setup(inputs)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.clear(*outputs)
        self.mark(*inputs, *outputs)


class WinningRowsCuda(WinningRows, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        (winners,), (values, _) = super().setup(inputs), inputs
        constants: dict[str, Any] = {
            "T": values.dtype,
            "LEAST": self.least,
            "WIDTH": values.shape[1],
        }
        constants |= family_sizes("winning_rows", CELLS=winners.size, TERMS=values.size)
        threads = {"start": winners.size, "find_best": values.size, "find_first": values.size}
        self.kernels = [
            Kernel.from_file(self.context, "winning_rows.cu", name, *launch_size(n), **constants)
            for name, n in threads.items()
        ]
        return winners, Spec(winners.shape, winners.dtype)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        for kernel in self.kernels:
            kernel(*inputs, *outputs)
