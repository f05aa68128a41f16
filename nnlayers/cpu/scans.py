"""Running sums, products and linear recurrences."""

from __future__ import annotations

from nnlayers.cpu.kernel import FLOATS, Kernel, Native, ceil_div, task_count
from nnlayers.functions.scans import Scan
from nnlayers.graph.function import Specs

_MOST_LANES = 64


class ScanCpu(Native, Scan, extension="cpu", dtypes=FLOATS):
    def setup(self, inputs: Specs) -> Specs:
        (y,) = super().setup(inputs)
        outer, length, inner = y.shape
        lanes = min(max(inner, 1), _MOST_LANES)
        self.kernel = Kernel(
            "scans.c",
            {"scan": task_count(outer * ceil_div(inner, lanes), y.size)},
            self.context.wide_dtype,
            work=y.size,
            ELEMENT=y.dtype,
            CARRY=self._carry,
            OUTER=outer,
            LENGTH=length,
            INNER=inner,
            LANES=lanes,
            REVERSE=self.reverse,
            PRODUCT=self.op == "prod",
            LINEAR=self.op == "linear",
        )
        return (y,)
