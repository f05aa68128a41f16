"""Works out from attention's formulas which keys have no weight, so that tiles can be skipped."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from nnlayers.attention.formula import VALUE, Normalizer, Weighting
from nnlayers.ir.expression import Expr, Kind, constant, is_constant, substitute, walk
from nnlayers.ir.intervals import Interval, intervals
from nnlayers.ir.operators import OPERATORS
from nnlayers.ir.symbols import is_symbolic

#: Users hide keys with such a score as well as with -inf.
_HIGHEST_HIDING_SCORE = -1e4
#: This far below a row's maximum, a score's exponential is 0 even in float64.
_UNDERFLOW = 1000
_MOST_CASES = 4
_ALWAYS = constant(True)
_LOGIC = ("and", "or", "not")
#: Constants that a value is known to take, each with a condition under which it does.
Cases = dict[float, Expr]
#: For an operator: which operand decides its result alone, with which value, and that result.
_ABSORBING = {
    "add": [(0, -math.inf, -math.inf), (1, -math.inf, -math.inf)],
    "sub": [(0, -math.inf, -math.inf), (1, math.inf, -math.inf)],
    "mul": [(0, 0.0, 0.0), (1, 0.0, 0.0)],
    "div": [(0, 0.0, 0.0)],
}


class Visibility(NamedTuple):
    #: Where this condition on the indices and operands fails, a key has no weight or gradient.
    visible: Expr
    #: That holds only in rows whose greatest score is this or more.
    least_peak: float

    def implied(self) -> dict[Expr, bool]:
        """The simple conditions that have one value wherever a key is visible."""
        nodes = walk([self.visible], stop=lambda e: e.op not in _LOGIC)
        simple = [e for e in nodes if e.op not in (*_LOGIC, "constant")]
        known: dict[Expr, bool] = {}
        for _, e, truth in itertools.product(simple, simple, (True, False)):
            if e not in known:
                values = {x: constant(value) for x, value in (known | {e: not truth}).items()}
                points = {x: Interval(value, value) for x, value in values.items()}
                if is_constant(intervals([self.visible], points)[self.visible].high, False):
                    known[e] = truth
        return known


def bounds_within(
    condition: Expr, ranges: Mapping[Expr, Interval], fixed: Iterable[Expr]
) -> Interval:
    """Whether `condition` must hold, and may hold, while some indices stay in `ranges`.

    The `fixed` leaves have one value meanwhile, and nothing is known of the others.
    """
    same, leaves = set(fixed), dict(ranges)
    for e in walk([condition]):
        if e in same or (e.op != "argument" and same.issuperset(e.args)):
            same.add(e)
            leaves |= {} if e.kind is Kind.FLOAT else {e: Interval(e, e)}
    return intervals([condition], leaves)[condition]


def visibility_of(weighting: Weighting, trained: Sequence[int] = ()) -> Visibility | None:
    """The gradients of the `trained` operands are wanted, even where one is 0 and so hides a key.

    All values are taken to be finite, but for the -inf of a mask. Kernels check q, k and v.
    """
    leaves = _of_operands(weighting)
    wanted = {weighting.operands[i] for i in trained}
    for e in wanted:
        if e not in leaves:
            return None
        del leaves[e][0]
    if weighting.normalizer is Normalizer.NONE:
        cases = _cases_without_gradient(weighting.score, leaves, wanted | {VALUE})
        return Visibility(~cases[0], -math.inf) if 0 in cases else None
    # The softmax gives a hidden score no gradient, so no stated one before it matters.
    cases = _cases(weighting.values[0], leaves)
    hiding = {value: when for value, when in cases.items() if value <= _HIGHEST_HIDING_SCORE}
    weights = _cases_without_gradient(weighting.weight, {VALUE: {0: _ALWAYS}}, wanted)
    if not hiding or weights.get(0) is not _ALWAYS:
        return None
    highest = max(hiding)
    least_peak = max(highest + _UNDERFLOW, highest / 2)  # Rounding loses a sum with -1e30.
    return Visibility(~functools.reduce(_either, hiding.values()), least_peak)


def _of_operands(weighting: Weighting) -> dict[Expr, Cases]:
    reals = (e for e in weighting.operands if e.kind is Kind.FLOAT)
    return {e: {-math.inf: e == -math.inf, 0: e == 0} for e in reals}


def _cases_without_gradient(root: Expr, given: Mapping[Expr, Cases], wanted: Set[Expr]) -> Cases:
    """The cases of a formula with stated gradients in which none reaches the `wanted` leaves.

    A step that passes its gradient straight through is constant, but what it reads still learns.
    """
    known = dict(given)
    for e in (e for e in walk([root]) if e.op == "stated"):
        value, *sources = substitute(e.args, {}, keep_gradients=False)
        cases = _cases(value, known)
        for source in (x for x in sources if not wanted.isdisjoint(walk([x]))):
            # The gradient stops only where the source is a constant too.
            fixed = list(_cases(source, known).values())
            cases = {
                result: when if when in set(fixed) else when & functools.reduce(_either, fixed)
                for result, when in cases.items()
                if fixed
            }
        known[value] = cases
    return _cases(substitute([root], {}, keep_gradients=False)[0], known)


def _cases(root: Expr, given: Mapping[Expr, Cases]) -> Cases:
    cases: dict[Expr, Cases] = {}
    # A condition must be cheap to test, before the product is made.
    costly: set[Expr] = set()
    # Random bits have no cases, and reading the sizes in their index would tie a plan to those.
    for e in walk([root], stop=lambda e: e.op == "philox"):
        if e is VALUE or e.op == "philox" or not costly.isdisjoint(e.args):
            costly.add(e)
        operands = [cases.get(x, {}) for x in e.args]
        found = given[e] if e in given else _node_cases(e, operands, costly)
        cases[e] = dict(sorted(found.items())[:_MOST_CASES])
    return cases[root]


def _node_cases(e: Expr, args: list[Cases], costly: set[Expr]) -> Cases:
    if e.op in ("constant", "number"):
        is_unknown = is_symbolic(e.payload) or math.isnan(e.payload)  # It varies with the shape.
        return {} if is_unknown else {float(e.payload): _ALWAYS}
    if e.kind is Kind.BOOL:
        return {} if e in costly else {0: ~e, 1: e}
    if e.op == "convert":
        return args[0] if e.kind > e.args[0].kind else {}
    found: Cases = {}

    def add(value: float, *conditions: Expr) -> None:
        if not math.isnan(value):
            when = functools.reduce(operator.and_, conditions)
            found[value] = _either(found[value], when) if value in found else when

    if e.op == "where":
        test, a, b = args
        for value in a.keys() & b.keys():
            add(value, a[value], b[value])
        for truth, branch in ((1, a), (0, b)) if test else ():
            for value, when in branch.items():
                add(value, test[truth], when)
    elif e.op in OPERATORS and e.kind is Kind.FLOAT:
        for position, value, result in _ABSORBING.get(e.op, ()):
            if value in args[position]:
                add(result, args[position][value])
        for case in itertools.product(*(x.items() for x in args)):
            values, conditions = zip(*case, strict=True)
            with np.errstate(all="ignore"):
                add(float(OPERATORS[e.op].numpy(*values)), *conditions)
    return found


def _either(a: Expr, b: Expr) -> Expr:
    return _ALWAYS if is_constant(a, True) or is_constant(b, True) else a | b
