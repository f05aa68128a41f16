"""Finds the softmax in an expression for attention's weights, however it was written."""

from __future__ import annotations

import math

from nnlayers.attention.axes import Mismatch
from nnlayers.attention.formula import VALUE, Normalizer
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Kind, constant, node, substitute, walk

#: The reductions over the keys that an expression may hold.
ROW_OPS = ("sum", "max")
_NORMALIZERS = {"softmax": Normalizer.SOFTMAX, "masked_softmax": Normalizer.MASKED_SOFTMAX}


def over_keys(op: str, value: Expr) -> Expr:
    """The sum, the maximum or a softmax of `value`."""
    return node(op, (value,), Kind.FLOAT)


def with_softmaxes(weights: Expr) -> Expr:
    """`weights` with softmaxes in place of its maxima."""
    for e in walk([weights]):
        is_shifted = e.op == "exp" and e.args[0].op == "sub" and e.args[0].args[1].op == "max"
        if is_shifted and _degree(weights, e) == 0:
            _check_range(weights, e)
            # The exponentials are the softmax times a factor for each row, which cancels.
            softmax = over_keys("softmax", e.args[0].args[0])
            weights = _replaced(weights, e, softmax)
            weights = _replaced(weights, over_keys("sum", softmax), constant(1.0))
    for e in walk([weights]):
        if e.op == "softmax" and e.args[0].op == "where":
            scores = e.args[0].args[2]
            hidden = over_keys("max", scores) == -math.inf
            if e.args[0] is s.where(hidden, 0, scores):
                masked = over_keys("masked_softmax", scores)
                weights = _replaced(weights, s.where(hidden, 0, e), masked)
    if any(e.op == "max" for e in walk([weights])):
        raise Mismatch("a maximum over the keys does not cancel, as it would in a softmax")
    return weights


def split_at_softmax(weights: Expr, product: Expr) -> tuple[Expr, Normalizer, Expr]:
    """The formula of `product` before the softmax, the kind of that, and the formula after it."""
    softmaxes = [e for e in walk([weights]) if e.op in _NORMALIZERS]
    if not softmaxes:
        return _replaced(weights, product, VALUE), Normalizer.NONE, VALUE
    if len(softmaxes) > 1:
        raise Mismatch("it has more than one softmax")
    (softmax,) = softmaxes
    weight = _replaced(weights, softmax, VALUE)
    if any(e is product for e in walk([weight])):
        raise Mismatch("a formula after the softmax reads the scores again")
    return _replaced(softmax.args[0], product, VALUE), _NORMALIZERS[softmax.op], weight


def _check_range(weights: Expr, exponential: Expr) -> None:
    """A softmax shifts by its own maximum. If a sum drops that key, the others may underflow."""
    scores, peak = exponential.args[0].args
    shifted, searched = substitute([scores, peak.args[0]], {}, keep_gradients=False)
    terms = (e.args[0] for e in walk([weights]) if e.op == "sum" and e.args[0] is not exponential)
    if shifted is not searched and any(e is exponential for e in walk(terms)):
        raise Mismatch("its maximum is not that of the scores from which it is subtracted")


def _replaced(root: Expr, old: Expr, new: Expr) -> Expr:
    return substitute([root], {old: new})[0]


def _degree(root: Expr, scaled: Expr) -> int | None:
    """n, if multiplying `scaled` by any c for each row multiplies `root` by c ** n."""
    degrees: dict[Expr, int] = {}
    for e in walk([root], stop=lambda e: e is scaled):
        degree = 1 if e is scaled else _degree_of_node(e, [degrees[arg] for arg in e.args])
        if degree is None:
            return None
        degrees[e] = degree
    return degrees[root]


def _degree_of_node(e: Expr, args: list[int]) -> int | None:
    if not any(args):
        return 0
    if e.op == "mul":
        return args[0] + args[1]
    if e.op == "div":
        return args[0] - args[1]
    if e.op in ("sum", "neg", "add", "sub") or (e.op == "where" and args[0] == 0):
        terms = list(zip(e.args, args, strict=True))[e.op == "where" :]
        found = {degree for term, degree in terms if not _is_zero(term)}
        return found.pop() if len(found) == 1 else None
    return None


def _is_zero(e: Expr) -> bool:
    return e.op in ("constant", "number") and e.payload == 0
