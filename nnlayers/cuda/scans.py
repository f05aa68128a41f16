"""Running sums, products and linear recurrences on the GPU."""

from __future__ import annotations

from nnlayers.cuda.kernel import Kernel, ceil_div, power_of_two_above
from nnlayers.functions.scans import Scan
from nnlayers.graph.function import Arrays, Specs

_THREADS = 256
_ENOUGH_THREADS = 1 << 16
_SHORTEST_SEGMENT = 8


class ScanCuda(Scan, extension="cuda"):
    def setup(self, inputs: Specs) -> Specs:
        (y,) = super().setup(inputs)
        outer, length, inner = y.shape
        lines = outer * inner
        # Adjacent lines are read together. A contiguous line needs its own threads for that.
        wanted = _THREADS if inner == 1 else ceil_div(_ENOUGH_THREADS, max(lines, 1))
        segments = power_of_two_above(min(wanted, length // _SHORTEST_SEGMENT, _THREADS))
        self.kernel = Kernel.from_file(
            self.context,
            "scans.cu",
            "scan",
            ceil_div(lines, _THREADS // segments),
            _THREADS,
            T=y.dtype,
            Carry=self._carry,
            LINES=lines,
            LENGTH=length,
            INNER=inner,
            LANES=_THREADS // segments,
            SEGMENTS=segments,
            REVERSE=self.reverse,
            PRODUCT=self.op == "prod",
            LINEAR=self.op == "linear",
        )
        return (y,)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self.kernel(inputs[0], inputs[-1], outputs[0])
