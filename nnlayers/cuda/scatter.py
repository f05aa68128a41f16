"""Which of several writes to a row wins, on the GPU."""

from __future__ import annotations

from nnlayers.cuda.kernel import Kernel, launch_size
from nnlayers.functions.indexing.gathering import LastWriter
from nnlayers.graph.function import Arrays, Specs


class LastWriterCuda(LastWriter, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        sizes = {"ROWS": self.rows, "COUNT": inputs[0].size}
        self.clear, self.mark = (
            Kernel.from_file(self.context, "last_writer.cu", name, *launch_size(threads), **sizes)
            for name, threads in (("no_writers", self.rows), ("last_writer", inputs[0].size))
        )
        return super().setup(inputs)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.clear(*outputs)
        self.mark(*inputs, *outputs)
