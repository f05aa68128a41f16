"""Recognises the weightings that libraries have kernels for."""

from __future__ import annotations

import math
from typing import NamedTuple

from nnlayers.attention.formula import VALUE, Normalizer, Weighting
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Kind, substitute, walk
from nnlayers.ir.symbols import as_int

#: Beside a visible key, a key with such a score has no weight.
_HIDING_SCORE = -1e9
_NUMBERS = ("constant", "number")
#: A sum of multiples of indices. The constant term is under None.
Linear = dict[Expr | None, float]


class Band(NamedTuple):
    """The keys with `least <= query - key <= most`."""

    least: float = -math.inf
    most: float = math.inf

    def mean_keys(self, keys: int) -> int:
        """About how many of so many keys a query sees."""
        return as_int(min(keys // (1 + (self.least == 0)), self.most - self.least + 1))

    def hiding(self, score: Expr, query: Expr, key: Expr) -> Expr:
        """`score` inside the band, and -inf outside."""
        if self.least > -math.inf:
            score = s.where(query - key >= int(self.least), score, -math.inf)
        if self.most < math.inf:
            score = s.where(query - key <= int(self.most), score, -math.inf)
        return score


class Standard(NamedTuple):
    """A softmax of `scale * q . k` over a band."""

    scale: float = 1.0
    band: Band = Band()
    #: Whether q and k have gradients.
    is_smooth: bool = True
    #: Whether the band hides with -inf alone.
    is_strict: bool = True


def as_standard(weighting: Weighting) -> Standard | None:
    if weighting.normalizer is Normalizer.NONE or weighting.weight is not VALUE:
        return None
    stopped = s.stop_gradient(VALUE)
    (score,) = substitute([weighting.score], {stopped: VALUE})
    is_smooth = score is weighting.score
    if not is_smooth and weighting.derivatives(VALUE)[0] is not None:
        return None
    form = _parsed(score, *weighting.indices[-2:])
    return form and form._replace(is_smooth=is_smooth)


def _parsed(e: Expr, query: Expr, key: Expr) -> Standard | None:
    if e is VALUE:
        return Standard()
    sides = [i for i, arg in enumerate(e.args) if any(x is VALUE for x in walk([arg]))]
    form = _parsed(e.args[sides[0]], query, key) if len(sides) == 1 else None
    if form is None or e.op not in ("mul", "div", "where"):
        return None
    (side,) = sides
    if e.op == "where":
        return _masked(form, e.args[0], side == 1, e.args[3 - side], query, key) if side else None
    other = e.args[1 - side]
    is_factor = e.op == "mul" or (e.op == "div" and side == 0)
    if not is_factor or other.op not in _NUMBERS or not 0 < other.payload < math.inf:
        return None
    factor = other.payload if e.op == "mul" else 1 / other.payload
    if not form.is_strict and factor < 1:
        return None  # It could lift the hidden scores into sight.
    return form._replace(scale=form.scale * factor)


def _masked(
    form: Standard, test: Expr, holds: bool, filling: Expr, query: Expr, key: Expr
) -> Standard | None:
    """`form` where `test` is `holds`, and `filling` elsewhere."""
    if filling.op not in _NUMBERS or not filling.payload <= _HIDING_SCORE:
        return None
    if test.op == "not":
        return _masked(form, test.args[0], not holds, filling, query, key)
    if test.op == ("and" if holds else "or"):
        first = _masked(form, test.args[0], holds, filling, query, key)
        return first and _masked(first, test.args[1], holds, filling, query, key)
    form = form._replace(is_strict=form.is_strict and filling.payload == -math.inf)
    band = _narrowed(form.band, test, holds, query, key)
    return band and form._replace(band=band)


def _narrowed(band: Band, test: Expr, holds: bool, query: Expr, key: Expr) -> Band | None:
    """The part of `band` where `test` is `holds`, if that is a band."""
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
            band = band._replace(least=max(band.least, -reach))
        else:
            band = band._replace(most=min(band.most, reach))
    return band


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
