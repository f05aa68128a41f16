"""Gradients of any order, checked against finite differences in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import nnlayers.functions as F
from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, Context
from nnlayers.graph.differentiate import grad
from nnlayers.graph.spec import is_float
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable, forward_all


class GradientError(AssertionError):
    """A gradient disagrees with finite differences."""


class Kink(NamedTuple):
    """A point where the function has no derivative, so nothing was checked."""

    order: int
    input: int
    at: tuple[int, ...]


class GradientReport(NamedTuple):
    checked: int
    kinks: list[Kink]
    #: The largest error, as a share of its tolerance.
    worst: float


def check_gradients(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    order: int = 1,
    *,
    wrt: Sequence[int] | None = None,
    context: Context | None = None,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
    max_elements: int = 64,
    seed: int = 0,
) -> GradientReport:
    """Raise `GradientError` unless `function`'s gradients up to `order` are right at `inputs`.

    The outputs are summed with random weights, and each order checks the one below it.

    Args:
        inputs: arrays or Variables; None is passed on.
        wrt: the positions of the inputs to check; by default all that hold floats.
        context: where to run, by default the current one. Its type becomes "double".
        max_elements: a larger input is checked at this many random elements.
    """
    for argument, count in (("order", order), ("max_elements", max_elements)):
        if count < 1:
            raise ValueError(f"check_gradients: {argument} must be at least 1, got {count}")
    if isinstance(inputs, (np.ndarray, Variable)):
        raise TypeError("check_gradients: inputs must be a list, with one array for each input")
    arrays = [
        None if x is None else np.array(x.d if isinstance(x, Variable) else x) for x in inputs
    ]
    if wrt is None:
        wrt = [i for i, a in enumerate(arrays) if a is not None and is_float(a.dtype)]
    if not wrt:
        raise ValueError("check_gradients: no input holds floats, so there is nothing to check")
    present = [i for i, a in enumerate(arrays) if a is not None]
    if not set(wrt) <= set(present):
        raise ValueError(f"check_gradients: wrt must be among the positions {present}, got {wrt}")
    variables: list[Any] = [
        None if a is None else Variable.from_numpy_array(a.astype(float) if i in wrt else a)
        for i, a in enumerate(arrays)
    ]
    targets = {i: variables[i].apply(need_grad=True) for i in wrt}
    name = getattr(function, "__name__", type(function).__name__)
    checker = _Checker(name, step, rtol, atol, max_elements, np.random.default_rng(seed))
    double = (context or CONTEXT.get()).replace(type_config="double")
    with CONTEXT.scope(double), AUTO_FORWARD.scope(False):
        outputs = function(*variables)
        for current in range(1, order + 1):
            outputs = checker.check(current, outputs, targets)
    return GradientReport(checker.checked, checker.kinks, checker.worst)


def _by_backward(loss: Variable, targets: Sequence[Variable]) -> list[np.ndarray]:
    """The targets' gradients. Those of other leaves, such as parameters, stay as they are."""
    leaves = {x: x._grad for n in ordered_nodes([loss]) for x in n._sources if x._parent is None}
    for x in leaves:
        x._grad = None
    try:
        loss.forward()
        loss.backward()
        return [x.g for x in targets]
    finally:
        for x, gradient in leaves.items():
            x._grad = gradient


class _Checker:
    def __init__(
        self, name: str, step: float, rtol: float, atol: float, most: int, rng: np.random.Generator
    ) -> None:
        self._name, self._step, self._rtol, self._atol = name, step, rtol, atol
        self._most, self._rng = most, rng
        self.checked, self.worst = 0, 0.0
        self.kinks: list[Kink] = []

    def check(self, order: int, outputs: Any, targets: dict[int, Variable]) -> list[Variable]:
        """Check the gradients of `outputs`, and return them."""
        ys = outputs if isinstance(outputs, (tuple, list)) else [outputs]
        if not ys or not all(isinstance(y, Variable) for y in ys):
            raise TypeError(f"check_gradients: {self._name} must return Variables, got {outputs!r}")
        weights = [
            self._rng.uniform(0.5, 1.5, y.shape) * self._rng.choice([-1, 1], y.shape) for y in ys
        ]
        terms = [F.sum(y * weight) for y, weight in zip(ys, weights, strict=True)]
        loss = sum(terms[1:], terms[0])
        gradients = grad(loss, list(targets.values()))
        # Random counters and running statistics start every evaluation from the same values.
        states = {n._sources[i] for n in ordered_nodes([loss]) for i in n._writes}
        initial = [(state, state.d.copy()) for state in states]

        def restore() -> None:
            for state, values in initial:
                state.d = values

        def evaluate() -> float:
            loss.forward(clear_buffer=True)
            return float(loss.d)

        forward_all([loss, *gradients], clear_buffer=True)
        analytic = {
            "nn.grad": [
                np.broadcast_to(g.d, x.shape).copy()
                for g, x in zip(gradients, targets.values(), strict=True)
            ]
        }
        centre = float(loss.d)
        if order == 1 and not np.isfinite(centre):
            raise GradientError(
                f"{self._name}: an output is inf or NaN at these inputs, so its gradient cannot "
                "be checked: choose inputs inside its domain"
            )
        if order == 1:  # `backward` differentiates the plan, where extensions have their own rules.
            restore()
            analytic["backward"] = _by_backward(loss, list(targets.values()))

        for k, (position, x) in enumerate(targets.items()):
            for flat in sorted(self._rng.permutation(x.size)[: self._most]):
                at = tuple(int(i) for i in np.unravel_index(flat, x.shape))

                def slope(offset: float, x: Variable = x, at: tuple[int, ...] = at) -> float:
                    restore()
                    original = x.d[at]
                    x.d[at] = original + offset
                    value = evaluate()
                    x.d[at] = original
                    return (value - centre) / offset

                claims = {source: float(values[k][at]) for source, values in analytic.items()}
                self._compare(Kink(order, position, at), slope, claims, centre)
        restore()
        return gradients

    def _compare(
        self, point: Kink, slope: Callable[[float], float], claims: dict[str, float], centre: float
    ) -> None:
        right, left = slope(self._step), slope(-self._step)
        numeric = (right + left) / 2
        rounding = 8 * np.finfo(float).eps * abs(centre) / self._step
        tolerance = self._atol + rounding + self._rtol * abs(numeric)
        for source, claimed in claims.items():
            if abs(right - left) > 100 * tolerance:
                # Curvature makes the two slopes differ less at a shorter step; a kink does not.
                narrower = slope(self._step / 4) - slope(-self._step / 4)
                if abs(narrower) > 0.6 * abs(right - left) and np.isfinite(claimed):
                    self.kinks.append(point)
                    return
            if not abs(claimed - numeric) <= tolerance or np.isinf(tolerance):
                raise GradientError(
                    f"{self._name}: the gradient of order {point.order} is wrong for input "
                    f"{point.input} at index {point.at}: {source} gives {claimed:.9g}, finite "
                    f"differences give {numeric:.9g}"
                )
            self.worst = max(self.worst, abs(claimed - numeric) / tolerance)
        self.checked += 1
