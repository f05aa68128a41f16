"""StreamCall: the Function through which an extension runs a Stream's kernel."""

from __future__ import annotations

from nnlayers.graph.function import Function, Role, Specs
from nnlayers.graph.spec import Spec
from nnlayers.ir.stream import Stream


class StreamCall(Function):
    """The partial sums of `stream`. They depend on an extension's tiles, so NumPy has none."""

    roles = (Role.STORED,)

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def setup(self, inputs: Specs) -> Specs:
        shapes = map(self.stream.partial_shape, self.stream.sums)
        return tuple(Spec(shape, self.context.wide_dtype) for shape in shapes)
