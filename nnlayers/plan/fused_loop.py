"""FusedLoop: the one Function through which an extension runs every formula and reduction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from nnlayers.graph.function import Arrays, Function, Specs
from nnlayers.kernels.evaluate import Evaluator
from nnlayers.kernels.loop import Loop, Position


class FusedLoop(Function):
    """Independent loops. The inputs are their loads, and the outputs their stores, loop by loop."""

    def __init__(self, loops: Sequence[Loop]) -> None:
        self.loops = tuple(loops)

    def setup(self, inputs: Specs) -> Specs:
        """A subclass returns only the Specs of its scratch, which follows the stores."""
        return ()

    def operands(self, inputs: Arrays, outputs: Arrays) -> Iterator[tuple[Loop, Arrays, Arrays]]:
        """Each loop with its own loads and stores."""
        for loop in self.loops:
            yield loop, inputs[: len(loop.loads)], outputs[: len(loop.stores)]
            inputs, outputs = inputs[len(loop.loads) :], outputs[len(loop.stores) :]

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        for loop, loads, stores in self.operands(inputs, outputs):
            arrays = (*loads, *(_positions(loop, position) for position in loop.positions))
            reduced = tuple(axis for axis, flag in enumerate(loop.reduced) if flag)
            values = Evaluator(loop.results, loop.real)(arrays, loop.shape, reduced)
            # Copied first, since one store may overwrite the load that another one returns.
            for store, value in zip(stores, list(map(np.array, values)), strict=True):
                np.copyto(store, value, casting="unsafe")

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return sum(loop.size * sum(bool(e.args) for e in loop.nodes) for loop in self.loops)


def _positions(loop: Loop, position: Position) -> np.ndarray:
    grids = np.indices(loop.shape, np.int64, sparse=True)
    terms = (grid * step for grid, step in zip(grids, position.strides, strict=True) if step)
    return np.asarray(sum(terms, position.offset))
