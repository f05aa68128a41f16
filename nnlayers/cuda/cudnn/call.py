"""What the cuDNN subclasses share: one operation for each problem, and its launch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nnlayers.cuda import device
from nnlayers.cuda.libraries.tuning import may_tune
from nnlayers.graph.context import COMPUTE_TYPES
from nnlayers.graph.function import Arrays, Function, Specs
from nnlayers.graph.keys import Key
from nnlayers.graph.spec import Spec
from nnlayers.plan.stage import SharesSetup, takes_addresses
from nnlayers.runtime.recent import Recent

if TYPE_CHECKING:
    from nnlayers.cuda.libraries.cudnn import Operation

HALF_TYPES = (COMPUTE_TYPES["half"], COMPUTE_TYPES["bfloat16"])
_operations: Recent[Operation] = Recent(512)


class CudnnCall(SharesSetup, Function):
    @property
    def candidates(self) -> int:
        """How many of cuDNN's best guesses to time."""
        return 1

    def describe(self, graph: Any, *tensors: Any) -> Sequence[Any]:
        """Add the operation to a cuDNN graph, and return its outputs."""
        raise NotImplementedError

    def _prepare(self, inputs: Specs, outputs: Specs, *settings: Any) -> Spec:
        """Find the operation and return its workspace. `settings` are all that `describe` reads."""
        from nnlayers.cuda.libraries.cudnn import Operation

        name = f"{self.name} {settings}"
        tunes = self.candidates > 1 and may_tune(self.context)
        problem = self.context, name, self.describe, inputs, outputs
        make = functools.partial(Operation, *problem, self.candidates, tunes)
        key = Key((self.context, name, inputs, outputs, tunes))
        self._operation = _operations.get(key, make)
        return Spec((max(self._operation.workspace_bytes, 1),), "uint8")

    @takes_addresses
    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        self._operation.run(list(map(device.gpu_of(self.context).address, inputs + outputs)))
