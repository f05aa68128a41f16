"""Translator: the builder under which calling a Function adds ONNX operators to a sketch."""

from __future__ import annotations

from collections.abc import Mapping

from nnlayers.graph.context import CONTEXT
from nnlayers.graph.elementwise import cast
from nnlayers.graph.function import Function, Variables
from nnlayers.graph.spec import DType, Spec, is_float
from nnlayers.graph.storage import Storage
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.variable import Variable
from nnlayers.io.onnx.primitives import RULES, Operand
from nnlayers.io.onnx.sketch import Sketch, Tensor
from nnlayers.plan.choose import ZeroOnEmpty


def exported_type(dtype: DType) -> DType:
    return CONTEXT.get().dtype if is_float(dtype) else dtype


class Translator(Tracer):
    """`parameters` names the storages of the leaves that have a name."""

    def __init__(self, parameters: Mapping[Storage, str]) -> None:
        super().__init__()
        self.sketch = Sketch()
        self._parameters = parameters
        self._tensors: dict[Variable, Tensor] = {}
        self._leaves: dict[tuple[Storage, tuple[int, ...]], Variable] = {}

    def placeholder(self, shape: tuple[int, ...], dtype: DType) -> Variable:
        x = Variable._blank(shape, exported_type(dtype))
        self._tensors[x] = self.sketch.tensor()
        return x

    def known(self, x: Variable) -> Variable:
        """`x`, or if it is a leaf, a constant of its present values."""
        if x in self._tensors:
            return x
        storage = x._data._storage
        if (storage, x.shape) not in self._leaves:
            leaf = self._leaves[storage, x.shape] = Variable._blank(x.shape, exported_type(x.dtype))
            self._tensors[leaf] = self.sketch.constant(x.data.get_data("r"), leaf.dtype)
            if storage in self._parameters:
                self.sketch.names[self._tensors[leaf]] = self._parameters[storage]
        return self._leaves[storage, x.shape]

    def tensor(self, x: Variable) -> Tensor:
        return self._tensors[self.known(x)]

    def apply(self, call: Function, inputs: Variables) -> Variables:
        inputs = tuple(map(self.known, inputs))
        function, input_specs, specs = call._prepared(CONTEXT.get(), inputs)
        inputs = tuple(cast(x, spec.dtype) for x, spec in zip(inputs, input_specs, strict=True))
        rule = RULES.get(function._definition)
        if rule is None and function._overrides("expand"):
            outputs = tuple(map(self.known, function.expand(inputs)))
            # The node carries the function's own gradient, for graphs that hold gradients.
            tensors = list(map(self.tensor, outputs))
            specs = tuple(Spec(y.shape, y.dtype) for y in outputs)
        elif isinstance(function, ZeroOnEmpty) and any(x.size == 0 for x in inputs):
            tensors = [self.sketch.full(spec.shape, 0, spec.dtype) for spec in specs]
        elif rule is None:
            reason = f"{function.name} runs only through its `forward`, which ONNX cannot express"
            tensors = self.sketch.several(None, len(specs), reason=reason)
        else:
            operands = [Operand(self.tensor(x), x.shape, x.dtype) for x in inputs]
            made = rule(self.sketch, function, specs[0], *operands)
            tensors = made if isinstance(made, list) else [made]
        results = self.add_node(call, function, inputs, specs)
        self._tensors.update(zip(results, tensors, strict=True))
        return results
