"""Recognises the few weightings that libraries have kernels for."""

from __future__ import annotations

import math
from typing import NamedTuple

from nnlayers.attention.formula import VALUE, Normalizer, Weighting
from nnlayers.ir.expression import Expr, Kind

#: Beside a visible key, a key with such a score has no weight.
_HIDING_SCORE = -1e9
_NUMBERS = ("constant", "number")
#: A sum of multiples of indices. The constant term is under None.
Linear = dict[Expr | None, float]


class Standard(NamedTuple):
    """A softmax of `scale * q . k`, over the keys with `least <= query - key <= most`."""

    scale: float = 1.0
    least: float = -math.inf
    most: float = math.inf
    #: Whether q and k have gradients.
    is_smooth: bool = True


def as_standard(weighting: Weighting) -> Standard | None:
    e, weight = weighting.values
    if weighting.normalizer is Normalizer.NONE or weight is not VALUE:
        return None
    through_score, through_weight = weighting.derivatives(VALUE)
    true = Weighting(e, weighting.normalizer, weight, weighting.ndim).derivatives(VALUE)
    if through_score is not None and (
        through_score is not true[0] or through_weight is not true[1]
    ):
        return None  # It states a gradient of its own.
    form: Standard | None = Standard(is_smooth=through_score is not None)
    while form is not None and e is not VALUE:
        form, e = _peeled(form, e, *weighting.indices[-2:])
    return form


def _peeled(form: Standard, e: Expr, query: Expr, key: Expr) -> tuple[Standard | None, Expr]:
    """`form` with the outermost operation of `e`, and the rest of `e`."""
    for x, factor in (e.args, e.args[::-1]) if e.op == "mul" else ():
        if factor.op in _NUMBERS and 0 < factor.payload < math.inf:
            return form._replace(scale=form.scale * factor.payload), x
    if e.op == "div" and e.args[1].op in _NUMBERS and 0 < e.args[1].payload < math.inf:
        return form._replace(scale=form.scale / e.args[1].payload), e.args[0]
    if e.op == "where":
        test, a, b = e.args
        for holds, x, filling in ((True, a, b), (False, b, a)):
            if filling.op in _NUMBERS and filling.payload * form.scale <= _HIDING_SCORE:
                return _banded(form, test, holds, query, key), x
    return None, e


def _banded(form: Standard, test: Expr, holds: bool, query: Expr, key: Expr) -> Standard | None:
    """`form` with only those keys for which `test` is `holds`, if they make a band."""
    if test.op == "not":
        return _banded(form, test.args[0], not holds, query, key)
    if test.op == ("and" if holds else "or"):
        first = _banded(form, test.args[0], holds, query, key)
        return first and _banded(first, test.args[1], holds, query, key)
    if test.op not in ("less", "less_equal"):
        return None
    a, b = test.args if holds else test.args[::-1]
    is_strict = (test.op == "less") == holds
    for smaller in (a.args[0], -a.args[0]) if a.op == "abs" else (a,):
        gap = _linear(b - smaller)
        slope, offset = gap.pop(query, 0), gap.pop(None, 0)
        if not slope or gap.pop(key, 0) != -slope or any(gap.values()):
            return None
        # Now slope * (query - key) + offset is positive, or at least 0.
        limit = offset / abs(slope)
        reach = math.ceil(limit) - 1 if is_strict else math.floor(limit)
        if slope > 0:
            form = form._replace(least=max(form.least, -reach))
        else:
            form = form._replace(most=min(form.most, reach))
    return form


def _linear(e: Expr) -> Linear:
    """Any other node counts as an index of its own."""
    if e.op in _NUMBERS and math.isfinite(e.payload):
        return {None: e.payload}
    if e.op == "convert" and e.kind is Kind.FLOAT:
        return _linear(e.args[0])
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(e.op)
    if signs is None:
        return {e: 1}
    total: Linear = {}
    for sign, arg in zip(signs, e.args, strict=True):
        for term, factor in _linear(arg).items():
            total[term] = total.get(term, 0) + sign * factor
    return total
