"""Elementwise: expression trees applied to arrays that broadcast together."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnlayers.graph.context import Context
from nnlayers.graph.function import (
    BUILDER,
    INDEX_DTYPE,
    Arrays,
    Gradients,
    Specs,
    Variables,
    takes_missing_grads,
)
from nnlayers.graph.generated import Generated, broadcasting_kernel
from nnlayers.graph.spec import DType, Shape, Spec, broadcast_shapes, is_float
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import broadcast, reshape
from nnlayers.ir import derivatives
from nnlayers.ir.evaluate import Evaluator
from nnlayers.ir.expression import (
    Expr,
    Kind,
    Trees,
    argument,
    arguments_of,
    constant,
    convert,
    kind_of,
    narrowed,
    number,
    substitute,
    typed,
)
from nnlayers.ir.kernel import KernelIR, Position


def dtype_for(kind: Kind, context: Context) -> DType:
    """How a result of this kind is stored."""
    return {Kind.BOOL: np.dtype(bool), Kind.INT: INDEX_DTYPE}.get(kind, context.dtype)


class Elementwise(Generated):
    """One output for each of `results`, in which `argument(i)` is input `i`.

    An argument of kind ANY takes the kind of its input. Without `dtype`, a truth value is stored
    as bool, an integer as int64, and a real in the compute type.
    """

    _kinds: tuple[Kind, ...] = ()
    _converts_double = False

    def __init__(
        self,
        results: Sequence[Expr],
        name: str = "Elementwise",
        arguments: tuple[tuple[str, Any], ...] = (),
        dtype: DType | None = None,
    ) -> None:
        self.results, self._name, self._arguments = tuple(results), name, arguments
        self.dtype = dtype

    @property
    def name(self) -> str:
        return self._name

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self._arguments)

    @property
    def real(self) -> DType:
        """The type of the arithmetic."""
        is_double = self.dtype == np.float64 or self._converts_double
        return np.dtype(np.float64) if is_double else self.context.wide_dtype

    @property
    def values(self) -> tuple[Expr, ...]:
        """`results` for the kinds of the inputs, and without their stated gradients."""
        return _values(Trees(self.results), self._kinds)

    def setup(self, inputs: Specs) -> Specs:
        shapes = {x.shape for x in inputs}
        try:
            shape = shapes.pop() if len(shapes) == 1 else broadcast_shapes(*shapes)
        except ValueError:
            listed = " and ".join(str(x.shape) for x in inputs)
            raise ValueError(f"{self.name}: inputs of shapes {listed} do not broadcast") from None
        self._kinds = tuple(kind_of(x.dtype) for x in inputs)
        doubles = {i for i, x in enumerate(inputs) if x.dtype == np.float64}
        self._converts_double = bool(doubles) and self._makes_whole(doubles)
        if self.dtype is not None:
            return (Spec(shape, self.dtype),) * len(self.results)
        return tuple(Spec(shape, dtype_for(e.kind, self.context)) for e in self.values)

    def _makes_whole(self, positions: set[int]) -> bool:
        """Whether it casts these inputs or makes indices of them, so that they must not round."""
        if self.dtype is not None:
            return not is_float(self.dtype)
        indices = {e.payload for e in arguments_of(self.results) if e.kind is Kind.INT}
        return positions <= indices and all(e.kind is Kind.INT for e in self.values)

    def kernel(self, arrays: Sequence[Spec]) -> KernelIR:
        return broadcasting_kernel(arrays[-1].shape, arrays, self.values, self.real)

    @functools.cached_property
    def _evaluate(self) -> Evaluator:
        return Evaluator(self.values, self.real)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        values = self._evaluate(inputs)
        if len(outputs) > 1:  # An output may overwrite the input that another one copies.
            pairs = zip(self.values, values, strict=True)
            values = [np.array(value) if e.op == "argument" else value for e, value in pairs]
        for output, value in zip(outputs, values, strict=True):
            np.copyto(output, value, casting="unsafe")

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        seeded = tuple(grad is not None for grad in grads)
        operands = (*inputs, *outputs, *grads)
        gradients: list[Variable | None] = []
        smaller = tuple(i for i, x in enumerate(inputs) if x.size < outputs[0].size)
        for derived in _derive(Trees(self.results), len(inputs), seeded, smaller):
            if derived is None:
                gradients.append(None)
                continue
            result, used = derived
            gradient = operands[used[0]] if result.op == "argument" else None
            if gradient is None:
                function = Elementwise(
                    [convert(result, Kind.FLOAT)], self.name.removesuffix("Grad") + "Grad"
                )
                gradient = function(*(operands[i] for i in used))
            gradients.append(broadcast(gradient, outputs[0].shape))
        return tuple(gradients)


@functools.lru_cache(maxsize=2048)
def _values(results: Trees, kinds: tuple[Kind, ...]) -> tuple[Expr, ...]:
    open_leaves = (e for e in arguments_of(results) if e.kind is Kind.ANY)
    inputs = {e: argument(e.payload, kinds[e.payload]) for e in open_leaves}
    return substitute(typed(results, inputs), {}, keep_gradients=False)


@functools.lru_cache(maxsize=2048)
def _derive(
    results: Trees, input_count: int, seeded: tuple[bool, ...], smaller: tuple[int, ...]
) -> list[tuple[Expr, list[int]] | None]:
    """Each input's gradient, and which of the inputs, outputs and gradients it reads."""
    incoming = [
        argument(input_count + len(results) + i) if given else constant(0.0)
        for i, given in enumerate(seeded)
    ]
    # Reading a saved output spares computing it again, and often lets the input be freed.
    saved = {
        e: argument(input_count + i, e.kind)
        for i, e in enumerate(results)
        if e.args and e.kind >= Kind.FLOAT
    }
    smooth = {e.payload: e for e in arguments_of(results) if e.kind >= Kind.FLOAT}
    inputs = [smooth.get(i, argument(i)) for i in range(input_count)]
    derived: list[tuple[Expr, list[int]] | None] = []
    for tree in derivatives.gradients(results, incoming, inputs, smaller):
        if tree is None:
            derived.append(None)
            continue
        (tree,) = substitute([tree], saved)
        leaves = arguments_of([tree])
        used = sorted({leaf.payload for leaf in leaves})
        renumbered = {leaf: argument(used.index(leaf.payload), leaf.kind) for leaf in leaves}
        derived.append((substitute([tree], renumbered)[0], used))
    return derived


class Arange(Generated):
    """0, 1, ... `size` - 1 as int64. Inside a fused kernel it takes no memory."""

    def __init__(self, size: int) -> None:
        self.size = size

    def setup(self, inputs: Specs) -> Specs:
        return (Spec((self.size,), INDEX_DTYPE),)

    def kernel(self, arrays: Sequence[Spec]) -> KernelIR:
        index, real = [argument(0, Kind.INT)], self.context.wide_dtype
        return broadcasting_kernel((self.size,), arrays, index, real, positions=[Position((1,))])


def copier(source: DType, target: DType) -> Elementwise:
    """The function that copies `source` values to `target`, exactly where that is possible."""
    if source == target:
        return Elementwise([argument(0, kind_of(source))], "Copy", dtype=target)
    # A fused kernel may skip rounding a real to `target`, but must still truncate an integer.
    value = argument(0) if is_float(target) else narrowed(argument(0, Kind.ANY), target)
    return Elementwise([value], "Cast", dtype=target)


def cast(x: Variable, dtype: DTypeLike) -> Variable:
    result: Variable = x if x.dtype == dtype else copier(x.dtype, np.dtype(dtype))(x)
    return result


def full(shape: Shape, value: float, dtype: DTypeLike | None = None) -> Variable:
    """`value` everywhere, in `dtype` or else the compute type. It takes no memory."""
    stored = None if dtype is None else np.dtype(dtype)
    kind = Kind.FLOAT if stored is None else kind_of(stored)
    leaf = convert(value, kind) if value in (0, 1) else number(value, kind)
    return broadcast(Elementwise([leaf], "Constant", dtype=stored)(), shape)


def positions(shape: Shape, axis: int) -> Variable:
    """Each element's int64 index along `axis`, with size 1 on the other axes."""
    axis %= len(shape)
    sizes = [n if i == axis else 1 for i, n in enumerate(shape)]
    return reshape(Arange(shape[axis])(), sizes)


def add(a: Variable, b: Variable) -> Variable:
    result: Variable = BUILDER.get().call(_ADD, (a, b))[0]
    return result


_ADD = Elementwise([argument(0) + argument(1)], "Add2")
