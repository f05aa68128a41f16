"""RunNest: the Function behind every statement of a loop nest, and behind its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from nnlayers.functions.products import MatMul
from nnlayers.graph import views
from nnlayers.graph.elementwise import Elementwise, add, full
from nnlayers.graph.function import (
    INDEX_DTYPE,
    Arrays,
    Function,
    Gradients,
    Role,
    Specs,
    Variables,
)
from nnlayers.graph.spec import Shape, Spec
from nnlayers.graph.variable import Variable
from nnlayers.kernels.expression import walk
from nnlayers.kernels.nests.affine import Affine
from nnlayers.kernels.nests.blockwise import evaluate
from nnlayers.kernels.nests.gather import as_gather
from nnlayers.kernels.nests.nest import Nest, Read


class RunNest(Function):
    """Computes `nest`, which has no empty loop, operand or output."""

    takes_missing_grads = True

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        ranks = nest.integer_operands
        self.roles = tuple(
            Role.INDEX if k in ranks else Role.VALUE for k in range(len(nest.operands))
        )

    @functools.cached_property
    def gather(self) -> Nest:
        return as_gather(self.nest)

    def setup(self, inputs: Specs) -> Specs:
        dtypes = (self.context.dtype, INDEX_DTYPE)[: len(self.nest.values)]
        return tuple(Spec(self.nest.shape, dtype) for dtype in dtypes)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        evaluate(self.gather, inputs, outputs)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        totals: list[Variable | None] = [None] * len(inputs)
        if len(outputs) > 1:  # Only its ranks are used.
            return tuple(totals)
        operands = [*inputs, grads[0]]
        if self.nest.reduction != "sum":
            operands.append(RunNest(self.nest.ranked())(*inputs)[1])
        for k, summand in self.nest.gradients():
            part, total = run_nest(summand, operands), totals[k]
            totals[k] = part if total is None else add(total, part)
        return tuple(totals)

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return self.nest.count() * (1 + sum(bool(e.args) for e in walk(self.nest.values)))


def run_nest(nest: Nest, inputs: Sequence[Variable]) -> Variable:
    """The output of `nest`: from a formula or a matrix product if it is one, else a RunNest."""
    nest, used = nest.pruned()
    inputs = [inputs[k] for k in used]
    if 0 in nest.extents or 0 in nest.shape:
        return full(nest.shape, nest.identities[0])
    kept = _whole_axes(nest, nest.target, nest.shape)
    leaves = [_operand(nest, leaf, inputs) for leaf in nest.leaves]
    plain = [leaf for leaf in leaves if leaf is not None]
    if kept is not None and len(plain) == len(leaves) and not nest.guards:
        (value,) = nest.values
        if nest.count(nest.reduced) == 1:
            y = Elementwise([value], "LoopNest")(*(x.grouped([v] for v in kept) for x in plain))
            covered = [nest.extents[v] for v in kept]
            return views.reshape(views.broadcast(y, covered), nest.shape)
        is_product = value.op == "mul" and all(arg.op == "argument" for arg in value.args)
        if is_product and nest.reduction == "sum":
            a, b = (plain[arg.payload] for arg in value.args)
            summed = [v for v in nest.reduced if nest.extents[v] > 1]
            if all(v in a.variables and v in b.variables for v in summed):
                return views.reshape(_contract(a, b, kept, summed), nest.shape)
    result: Variable = RunNest(nest)(*inputs)
    return result


class _Plain:
    """An array whose axes are the given loop variables, each whole."""

    def __init__(self, x: Variable, variables: list[int], extents: Shape) -> None:
        self.variables, self.extents = variables, extents
        self.x = views.reshape(x, [extents[v] for v in variables])

    def grouped(self, groups: Iterable[Sequence[int]]) -> Variable:
        """With one axis for each group of variables. Those that it lacks count as size 1."""
        present = [[v for v in group if v in self.variables] for group in groups]
        ordered = views.transpose(self.x, [self.variables.index(v) for g in present for v in g])
        return views.reshape(ordered, [math.prod(self.extents[v] for v in g) for g in present])


def _whole_axes(nest: Nest, subscripts: Sequence[Affine], shape: Shape) -> list[int] | None:
    """The variable of each axis longer than 1, if those are distinct and cover the array."""
    variables = []
    for subscript, n in zip(subscripts, shape, strict=True):
        moving = [(v, c) for v, c in subscript.terms if nest.extents[v] > 1]
        if subscript.span(nest.extents) != (0, n - 1) or [c for _, c in moving] not in ([], [1]):
            return None
        variables += [v for v, _ in moving]
    return variables if len(set(variables)) == len(variables) else None


def _operand(nest: Nest, leaf: Read | Affine, inputs: Sequence[Variable]) -> _Plain | None:
    if isinstance(leaf, Read):
        x = inputs[leaf.operand]
        variables = _whole_axes(nest, leaf.subscripts, x.shape)
        return None if variables is None else _Plain(x, variables, nest.extents)
    return None


def _contract(a: _Plain, b: _Plain, kept: list[int], summed: list[int]) -> Variable:
    batch = [v for v in kept if v in a.variables and v in b.variables]
    rows, columns = ([v for v in kept if v in x.variables and v not in batch] for x in (a, b))
    leading = [batch] if batch else []
    y = MatMul()(a.grouped([*leading, rows, summed]), b.grouped([*leading, summed, columns]))
    ordered = _Plain(y, batch + rows + columns, a.extents).grouped([v] for v in kept)
    return views.broadcast(ordered, [a.extents[v] for v in kept])
