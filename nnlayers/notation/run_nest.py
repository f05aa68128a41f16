"""RunNest: the Function behind every statement of a loop nest, and behind its gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

from nnlayers.functions.indexing.rows import take
from nnlayers.functions.indexing.segments import unwritten
from nnlayers.functions.linalg.products import MatMul
from nnlayers.functions.reductions import reduction
from nnlayers.functions.reductions.log_sums import logsumexp
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.elementwise import Elementwise, add, cast, dtype_for, positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Gradients, Specs, Variables, takes_missing_grads
from nnlayers.graph.generated import Generated
from nnlayers.graph.spec import Spec, is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.affine import Affine, Guard, address
from nnlayers.ir.expression import (
    Expr,
    Int,
    Kind,
    argument,
    arguments_of,
    constant,
    kind_of,
    substitute,
    wrap,
)
from nnlayers.ir.gather import as_gather
from nnlayers.ir.kernel import KernelIR, row_major
from nnlayers.ir.nest import Nest, Read
from nnlayers.notation.nest_convolution import as_convolution
from nnlayers.notation.whole_arrays import WholeArray, as_whole, whole_axes
from nnlayers.plan.layout import Layouts

_REDUCTIONS: dict[str, Callable[..., Variable]] = {
    "sum": reduction.sum,
    "max": reduction.max,
    "min": reduction.min,
    "logsumexp": logsumexp,
}


class RunNest(Generated):
    """Computes `nest`, which has no empty loop, operand or output."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest

    @functools.cached_property
    def _gather(self) -> Nest:
        return as_gather(self.nest.typed(self._kinds))

    def setup(self, inputs: Specs) -> Specs:
        self._kinds = [kind_of(x.dtype) for x in inputs]
        values = self.nest.typed(self._kinds).values
        return tuple(Spec(self.nest.shape, dtype_for(e.kind, self.context)) for e in values)

    def layouts(self, inputs: Specs) -> Layouts:
        c_order = [tuple(range(len(shape))) for shape in (*self.nest.operands, self.nest.shape)]
        return Layouts(c_order[:-1], c_order[-1:] * len(self.nest.values))

    def kernel(self, arrays: Sequence[Spec]) -> KernelIR:
        return self._gather.kernel([(x.dtype, x.strides) for x in arrays], self.context.wide_dtype)

    def expand(self, inputs: Variables) -> Variables:
        """Computes every term at once, which only an export does."""
        nest = self._gather
        terms, axes = _all_terms(nest, inputs, nest.kept), nest.reduced
        results = [_REDUCTIONS[nest.reduction](terms[0], axes, keepdims=True)]
        if len(terms) > 1:
            results.append(reduction.min(_rank_if_attained(*terms, results[0]), axes))
        covered = [nest.count(subscript.variables) for subscript in nest.target]
        return tuple(
            views.window(views.reshape(y, covered), *map(slice, nest.shape)) for y in results
        )

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        totals: list[Variable | None] = [None] * len(inputs)
        if len(outputs) > 1:  # Only the ranks of a ranked nest are used.
            return tuple(totals)
        operands = [*inputs, grads[0]]
        if self.nest.reduction == "logsumexp":
            operands.append(outputs[0])
        elif self.nest.reduction != "sum":
            operands.append(RunNest(self.nest.ranked())(*inputs)[1])
        for k, summand in self.nest.gradients():
            part, total = run_nest(summand, operands), totals[k]
            totals[k] = part if total is None else add(total, part)
        return tuple(totals)


@elementwise
def _rank_if_attained(term: Expr, rank: Int, extreme: Expr) -> Int:
    return s.where((term == extreme) | (term != term), rank, 2**63 - 1)


def run_nest(nest: Nest, inputs: Sequence[Variable]) -> Variable:
    """The output of `nest`, from the same functions that `F` would use where there are such."""
    nest, used = nest.pruned()
    inputs = [inputs[k] for k in used]
    if 0 in nest.extents or 0 in nest.shape:
        return without_terms(nest, [kind_of(x.dtype) for x in inputs])
    kept = whole_axes(nest, nest.target, nest.shape)
    whole = [x for read in nest.reads if (x := as_whole(nest, read, inputs)) is not None]
    if kept is not None and len(whole) == len(nest.reads) and not nest.guards:
        summed = [v for v in nest.reduced if nest.extents[v] > 1]
        if not summed or any(x.array.size == nest.size for x in whole):
            return views.reshape(_reduced_formula(nest, inputs, kept), nest.shape)
        if _is_product(nest, inputs) and all(v in x.variables for v in summed for x in whole):
            return views.reshape(_contract(whole[0], whole[1], kept, summed), nest.shape)
    if _is_product(nest, inputs) and (y := as_convolution(nest, inputs)) is not None:
        return y
    result: Variable = RunNest(nest)(*inputs)
    return result


def without_terms(nest: Nest, kinds: Sequence[Kind]) -> Variable:
    """The output of a nest that has an empty loop, for operands of these kinds."""
    return unwritten(nest.reduction, nest.shape, nest.typed(kinds).values[0].kind)


def _is_product(nest: Nest, inputs: Sequence[Variable]) -> bool:
    (value,) = nest.values
    value = value.args[0] if value.op == "convert" and value.kind is Kind.FLOAT else value
    of_two = value.op == "mul" and all(arg.op == "argument" for arg in value.args)
    has_reals = len(nest.reads) == 2 and any(is_float(x.dtype) for x in inputs)
    return of_two and has_reals and nest.reduction == "sum"


def _contract(a: WholeArray, b: WholeArray, kept: list[int], summed: list[int]) -> Variable:
    batch = [v for v in kept if v in a.variables and v in b.variables]
    rows, columns = ([v for v in kept if v in x.variables and v not in batch] for x in (a, b))
    leading = [batch] if batch else []
    y = MatMul()(a.grouped([*leading, rows, summed]), b.grouped([*leading, summed, columns]))
    ordered = WholeArray(y, batch + rows + columns, a.extents).grouped([v] for v in kept)
    return views.broadcast(ordered, [a.extents[v] for v in kept])


def _reduced_formula(nest: Nest, inputs: Sequence[Variable], kept: Sequence[int]) -> Variable:
    if nest.count(nest.reduced) == 1:
        return _all_terms(nest, inputs, kept)[0]
    with widened():
        (terms,) = _all_terms(nest, inputs, kept)
    y: Variable = _REDUCTIONS[nest.reduction](terms, tuple(range(len(kept), terms.ndim)))
    return cast(y, CONTEXT.get().dtype) if is_float(y.dtype) else y


def _all_terms(nest: Nest, inputs: Sequence[Variable], kept: Sequence[int]) -> list[Variable]:
    """Each of the nest's values as a formula, over the variables `kept` and then the reduced."""
    order = [*kept, *(v for v in nest.reduced if nest.extents[v] > 1)]
    shape = tuple(nest.extents[v] for v in order)
    indices = [positions(shape, axis) for axis in range(len(shape))]
    operands = list(indices)

    def integer(form: Affine) -> Expr:
        terms = (c * argument(order.index(v), Kind.INT) for v, c in form.terms if v in order)
        return sum(terms, constant(form.offset))

    def inside(guards: Iterable[Guard], value: Expr, otherwise: Expr) -> Expr:
        for form, size in guards:
            value = s.where((integer(form) >= 0) & (integer(form) < size), value, otherwise)
        return value

    def leaf(source: Read | Affine) -> Expr:
        if isinstance(source, Affine):
            return integer(source)
        x, value = inputs[source.operand], argument(len(operands), Kind.ANY)
        if (whole := as_whole(nest, source, inputs)) is not None:
            operands.append(whole.grouped([v] for v in order))
            return value
        checks = nest.checks(source.subscripts, x.shape)
        place = inside(checks, integer(address(source.subscripts, row_major(x.shape))), wrap(0))
        operands.append(take(views.reshape(x, (x.size,)), _formula(place, indices)))
        return inside(checks, value, constant(source.padding))

    leaves = {e: leaf(nest.leaves[e.payload]) for e in arguments_of(nest.values)}
    values = substitute(nest.values, leaves)
    if nest.guards:
        identities = nest.reducer.start([value.kind for value in values])
        values = tuple(inside(nest.guards, *pair) for pair in zip(values, identities, strict=True))
    return [views.broadcast(_formula(value, operands), shape) for value in values]


def _formula(value: Expr, operands: Sequence[Variable]) -> Variable:
    """`value` as a function of just those `operands` that it uses."""
    used = arguments_of([value])
    if value.op == "argument":
        return operands[int(value.payload)]
    results = substitute([value], {e: argument(i, e.kind) for i, e in enumerate(used)})
    y: Variable = Elementwise(results, "LoopNest")(*(operands[e.payload] for e in used))
    return y
