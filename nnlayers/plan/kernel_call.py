"""KernelCall: the one Function through which an extension runs every generated kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nnlayers.graph.context import Context
from nnlayers.graph.function import Arrays, Function, Specs
from nnlayers.ir.evaluate import evaluate
from nnlayers.ir.kernel import KernelIR
from nnlayers.plan.stage import ReplaysSetup


class KernelCall(ReplaysSetup, Function):
    """Independent kernels. The inputs are their loads, and the outputs their stores, in turn."""

    def __init__(self, kernels: Iterable[KernelIR], context: Context) -> None:
        self.kernels, self.context = tuple(kernels), context

    @property
    def name(self) -> str:
        return "Generated"

    def setup(self, inputs: Specs) -> Specs:
        """A subclass returns only the Specs of its scratch, which follows the stores."""
        return ()

    def arrays(self, inputs: Arrays, outputs: Arrays) -> Iterator[Arrays]:
        """Each kernel's own loads and stores."""
        load = store = 0
        for kernel in self.kernels:
            loads, stores = len(kernel.loads), len(kernel.stores)
            yield inputs[load : load + loads] + outputs[store : store + stores]
            load, store = load + loads, store + stores

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        for kernel, arrays in zip(self.kernels, self.arrays(inputs, outputs), strict=True):
            evaluate(kernel, arrays)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return sum(k.size * sum(e.op != "part" for e in k.nodes if e.args) for k in self.kernels)
