"""Cuts a nest's sum of more than two factors into a matrix product and a formula."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.ir.affine import Affine
from nnlayers.ir.expression import Expr, Kind, argument, arguments_of, constant
from nnlayers.ir.nest import Nest, Read
from nnlayers.notation.run_nest import run_nest
from nnlayers.notation.whole_arrays import as_whole, whole_axes


def with_scale_after(nest: Nest, inputs: Sequence[Variable]) -> Variable | None:
    """A sum such as that of `q * k / 8`, as a product of two arrays and then a formula."""
    summed = {v for v in nest.reduced if nest.extents[v] > 1}
    arrays = [e for e in _arrays(nest, inputs) if summed & _variables(nest, e)]
    if len(arrays) != 2 or (rest := _without(nest.values[0], arrays[0])) is None:
        return None
    if (scale := _without(rest, arrays[1])) is None or summed & _variables(nest, scale):
        return None
    product = run_nest(replace(nest, values=(arrays[0] * arrays[1],)), inputs)
    scaled = _times(nest, scale, Read(len(inputs), nest.target), product)
    return run_nest(_only_over(scaled, nest.kept), [*inputs, product])


def with_weights_before(nest: Nest, inputs: Sequence[Variable]) -> Variable | None:
    """A sum such as that of `e / total * v`, as a formula and then its product with one array."""
    if all(e.op == "argument" for e in nest.values[0].args):
        return None  # There is nothing to cut off.
    for values in _arrays(nest, inputs):
        rest = _without(nest.values[0], values)
        variables = [] if rest is None else sorted(_variables(nest, rest))
        # The weights lack the features, and are the larger of the two.
        own = nest.count(_variables(nest, values))
        if rest is not None and own <= nest.count(variables) < nest.size:
            axes, shape = (
                tuple(map(Affine.variable, variables)),
                [nest.extents[v] for v in variables],
            )
            formula = replace(nest, values=(rest,), shape=tuple(shape), target=axes)
            weights = run_nest(_only_over(formula, variables), inputs)
            product = _times(nest, values, Read(len(inputs), axes), weights)
            return run_nest(product, [*inputs, weights])
    return None


def _arrays(nest: Nest, inputs: Sequence[Variable]) -> list[Expr]:
    """The leaves that read reals, or none unless the nest is a sum over whole arrays."""
    is_whole = all(as_whole(nest, read, inputs) is not None for read in nest.reads)
    is_plain = nest.reduction == "sum" and not nest.guards
    if not (is_whole and is_plain) or whole_axes(nest, nest.target, nest.shape) is None:
        return []
    leaves = ((e, nest.leaves[e.payload]) for e in arguments_of(nest.values))
    return [e for e, x in leaves if isinstance(x, Read) and is_float(inputs[x.operand].dtype)]


def _variables(nest: Nest, e: Expr) -> set[int]:
    leaves = (nest.leaves[x.payload] for x in arguments_of([e]))
    forms = (form for x in leaves for form in (x.subscripts if isinstance(x, Read) else [x]))
    return {v for form in forms for v in form.variables if nest.extents[v] > 1}


def _without(e: Expr, factor: Expr) -> Expr | None:
    """`e` divided by `factor`, if that is one of its factors."""
    if e is factor:
        return constant(1.0)
    if e.op == "convert" and e.kind is Kind.FLOAT:
        return _without(e.args[0], factor)
    if e.op in ("mul", "div") and (rest := _without(e.args[0], factor)) is not None:
        return rest * e.args[1] if e.op == "mul" else rest / e.args[1]
    if e.op == "mul" and (rest := _without(e.args[1], factor)) is not None:
        return e.args[0] * rest
    return None


def _times(nest: Nest, e: Expr, read: Read, x: Variable) -> Nest:
    """`nest` with one more operand `x`, whose element times `e` is the term."""
    term = argument(len(nest.leaves), Kind.ANY) * e
    operands, leaves = (*nest.operands, x.shape), (*nest.leaves, read)
    return replace(nest, operands=operands, leaves=leaves, values=(term,))


def _only_over(nest: Nest, variables: Collection[int]) -> Nest:
    return replace(
        nest, extents=tuple(n if v in variables else 1 for v, n in enumerate(nest.extents))
    )
