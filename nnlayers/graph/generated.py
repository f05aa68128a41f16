"""Generated: a Function that needs no kernel of its own, since it can be written as a KernelIR."""

from __future__ import annotations

from collections.abc import Sequence

from nnlayers.graph.function import Arrays, Function, Role
from nnlayers.graph.spec import DType, Shape, Spec
from nnlayers.graph.views import broadcast_strides
from nnlayers.ir.evaluate import evaluate
from nnlayers.ir.expression import Expr
from nnlayers.ir.kernel import Access, Axis, KernelIR, Position


class Generated(Function):
    """The planner fuses its kernel with its neighbours', and every extension can run the result."""

    roles = (Role.STORED,)

    def kernel(self, arrays: Sequence[Spec]) -> KernelIR:
        """The work, for inputs and then outputs that lie as `arrays` say."""
        raise NotImplementedError

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        arrays = inputs + outputs
        specs = [Spec(x.shape, x.dtype, tuple(n // x.itemsize for n in x.strides)) for x in arrays]
        evaluate(self.kernel(specs), arrays)


def broadcasting_kernel(
    shape: Shape,
    arrays: Sequence[Spec],
    results: Sequence[Expr],
    real: DType,
    swept: Sequence[int] = (),
    kind: Axis = Axis.REDUCE,
    positions: Sequence[Position] = (),
) -> KernelIR:
    """A kernel over `shape`, to which all `arrays` broadcast. The last ones take the `results`."""
    accesses = tuple(
        Access(i, x.dtype, broadcast_strides(x.shape, x.strides, len(shape)))
        for i, x in enumerate(arrays)
    )
    axes = tuple(kind if axis in swept else Axis.MAP for axis in range(len(shape)))
    loads, stores = accesses[: -len(results)], accesses[-len(results) :]
    return KernelIR(shape, axes, real, loads, tuple(positions), stores, tuple(results))


def position_along(axis: int, ndim: int) -> Position:
    return Position(tuple(int(other == axis) for other in range(ndim)))
