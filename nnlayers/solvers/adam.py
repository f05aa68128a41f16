"""Adam and its relatives. `m` and `v` are moving averages of the gradient and of its square."""

from __future__ import annotations

from functools import partial
from typing import Any

from nnlayers.graph.elementwise import full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Variables
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr
from nnlayers.solvers.solver import Solver

__all__ = ["AMSGRAD", "AMSBound", "AdaBelief", "AdaBound", "Adam", "AdamW", "Adamax", "Lion"]


class MomentSolver(Solver):
    """Its rule takes `gap1 = 1 - beta1` and `gap2`: in float32, a beta loses most of its gap."""

    def __init__(self, **info: Any) -> None:
        super().__init__(**info)
        for name in ("beta1", "beta2"):
            if not 0 <= (beta := self._settings[name]) < 1:
                raise ValueError(
                    f"{type(self).__name__}: {name} must be at least 0 and below 1, got {beta}"
                )

    def _arguments(self) -> dict[str, Any]:
        arguments = super()._arguments()
        return {f"gap{i}": 1 - arguments.pop(f"beta{i}") for i in (1, 2)} | arguments


def weight_so_far(t: Expr, gap: float) -> Expr:
    """`1 - beta**t`: how much of a moving average comes from the first `t` values."""
    return -s.expm1(t * s.log1p(-gap))


def moments(g: Expr, m: Expr, v: Expr, gap1: float, gap2: float) -> tuple[Expr, Expr]:
    return m + gap1 * (g - m), v + gap2 * (g * g - v)


@elementwise
def _corrected_rate(lr: Expr, t: Expr, *, gap1: float, gap2: float) -> Expr:
    return lr * s.sqrt(weight_so_far(t, gap2)) / weight_so_far(t, gap1)


@elementwise
def _adam(
    w: Expr, g: Expr, m: Expr, v: Expr, rate: Expr, *, gap1: float, gap2: float, eps: float
) -> tuple[Expr, Expr, Expr]:
    m, v = moments(g, m, v, gap1, gap2)
    return w - rate * m / (s.sqrt(v) + eps), m, v


class Adam(MomentSolver):
    """`w -= alpha * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps)`."""

    state_names = ("mean", "var")

    def __init__(
        self, alpha: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-08
    ) -> None:
        super().__init__(alpha=alpha, beta1=beta1, beta2=beta2, eps=eps)

    @staticmethod
    def rule(*operands: Variable, eps: float, **gaps: float) -> Variables:
        *arrays, t, lr = operands
        return tuple(_adam(*arrays, _corrected_rate(lr, t, **gaps), eps=eps, **gaps))


@elementwise
def _adamw(
    w: Expr,
    g: Expr,
    m: Expr,
    v: Expr,
    rate: Expr,
    decay: Expr,
    *,
    gap1: float,
    gap2: float,
    eps: float,
) -> tuple[Expr, ...]:
    return tuple(_adam(w - decay * w, g, m, v, rate, gap1=gap1, gap2=gap2, eps=eps))


class AdamW(MomentSolver):
    """Adam, and `w -= learning_rate / alpha * wd * w`.

    `wd` is not multiplied by the rate: for PyTorch's `weight_decay`, pass `alpha * weight_decay`.
    """

    state_names = ("mean", "var")
    fuses_decay = _follows_schedule = True

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-08,
        wd: float = 0.0001,
    ) -> None:
        super().__init__(alpha=alpha, beta1=beta1, beta2=beta2, eps=eps, wd=wd)

    @staticmethod
    def rule(*operands: Variable, eps: float, per_rate: float, **gaps: float) -> Variables:
        *arrays, t, lr, decay = operands
        rate = _corrected_rate(lr, t, **gaps)
        return tuple(_adamw(*arrays, rate, lr * per_rate * decay, eps=eps, **gaps))


@elementwise
def _amsgrad(
    w: Expr,
    g: Expr,
    m: Expr,
    v: Expr,
    peak: Expr,
    rate: Expr,
    *,
    gap1: float,
    gap2: float,
    eps: float,
) -> tuple[Expr, ...]:
    m, v = moments(g, m, v, gap1, gap2)
    peak = s.maximum(peak, v)
    return w - rate * m / (s.sqrt(peak) + eps), m, v, peak


class AMSGRAD(MomentSolver):
    """Adam with the running maximum of `v`, and with its factor in `t` only if asked for."""

    state_names = ("m", "v", "v_hat")

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-08,
        bias_correction: bool = False,
    ) -> None:
        super().__init__(
            alpha=alpha, beta1=beta1, beta2=beta2, eps=eps, bias_correction=bias_correction
        )

    @staticmethod
    def rule(*operands: Variable, eps: float, bias_correction: bool, **gaps: float) -> Variables:
        *arrays, t, lr = operands
        rate = _corrected_rate(lr, t, **gaps) if bias_correction else lr
        return tuple(_amsgrad(*arrays, rate, eps=eps, **gaps))


@elementwise
def _bounds(lr: Expr, t: Expr, *, final: float, gamma: float, widens: bool) -> tuple[Expr, Expr]:
    above = t / gamma if widens else 1 / (gamma * t)
    return lr * final * (1 - 1 / (gamma * t + 1)), lr * final * (1 + above)


@elementwise
def _bounded(
    w: Expr, g: Expr, m: Expr, v: Expr, *others: Expr, gap1: float, gap2: float, eps: float
) -> tuple[Expr, ...]:
    *peak, rate, low, high = others
    m, v = moments(g, m, v, gap1, gap2)
    squares = (v, *(s.maximum(old, v) for old in peak))
    return w - s.clip(rate / (s.sqrt(squares[-1]) + eps), low, high) * m, m, *squares


def _bounded_rule(
    *operands: Variable,
    eps: float,
    final_lr: float,
    gamma: float,
    per_rate: float,
    widens: bool = False,
    bias_correction: bool = True,
    **gaps: float,
) -> Variables:
    *arrays, t, lr = operands
    rate = _corrected_rate(lr, t, **gaps) if bias_correction else lr
    low, high = _bounds(lr, t, final=final_lr * per_rate, gamma=gamma, widens=widens)
    return tuple(_bounded(*arrays, rate, low, high, eps=eps, **gaps))


class AdaBound(MomentSolver):
    """Adam, with each element's rate clipped to bounds that close in on `final_lr`.

    They are `1 - 1 / (gamma * t + 1)` and `1 + 1 / (gamma * t)` times
    `final_lr * learning_rate / alpha`.
    """

    state_names = ("mean", "var")
    _follows_schedule = True
    rule = staticmethod(_bounded_rule)

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-08,
        final_lr: float = 0.1,
        gamma: float = 0.001,
    ) -> None:
        super().__init__(
            alpha=alpha, beta1=beta1, beta2=beta2, eps=eps, final_lr=final_lr, gamma=gamma
        )


class AMSBound(MomentSolver):
    """AMSGRAD, with each element's rate clipped as in AdaBound.

    As in nnabla, and unlike in the paper, the upper bound has `1 + t / gamma`, and so widens.
    """

    state_names = ("m", "v", "v_hat")
    _follows_schedule = True
    rule = staticmethod(partial(_bounded_rule, widens=True))

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-08,
        final_lr: float = 0.1,
        gamma: float = 0.001,
        bias_correction: bool = False,
    ) -> None:
        super().__init__(
            alpha=alpha,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            final_lr=final_lr,
            gamma=gamma,
            bias_correction=bias_correction,
        )


@elementwise
def _belief_rates(
    lr: Expr, t: Expr, *, gap1: float, gap2: float, rectify: bool
) -> tuple[Expr, Expr, Expr]:
    """The rate, the correction of sqrt(v), and whether to divide by that at all."""
    seen = weight_so_far(t, gap2)
    rate, correction = lr / weight_so_far(t, gap1), 1 / s.sqrt(seen)
    if not rectify:
        return rate, correction, s.to_float(1)
    limit = 2 / gap2 - 1
    length = limit - 2 * t * (1 - seen) / seen
    trust = s.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    return s.where(length > 4, rate * trust, lr), correction, length > 4


@elementwise
def _belief(
    w: Expr, g: Expr, m: Expr, v: Expr, *others: Expr, gap1: float, gap2: float, eps: float
) -> tuple[Expr, ...]:
    *peak, rate, correction, adapts, decay = others
    m = m + gap1 * (g - m)
    v = v + gap2 * ((g - m) ** 2 - v)
    peak = [s.maximum(old, v) + eps for old in peak]
    squares = (v, *peak) if peak else (v + eps,)
    divisor = s.where(adapts, s.sqrt(squares[-1]) * correction + eps, 1)
    return w - decay * w - rate * m / divisor, m, *squares


class AdaBelief(MomentSolver):
    """Adam, in which `v` averages `(g - m) ** 2`.

    Args:
        wd: with `weight_decouple`, `w -= learning_rate * wd * w`. Otherwise it is not used.
        amsgrad: divide by the running maximum of `v`.
        fixed_decay: leave the learning rate out of that decay.
        rectify: shorten the first steps as RAdam does, while `v` is still unreliable.
    """

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-08,
        wd: float = 0.0,
        amsgrad: bool = False,
        weight_decouple: bool = False,
        fixed_decay: bool = False,
        rectify: bool = False,
    ) -> None:
        self.state_names = ("mean", "var", "s_max") if amsgrad else ("mean", "var")
        super().__init__(
            alpha=alpha,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            wd=wd,
            amsgrad=amsgrad,
            weight_decouple=weight_decouple,
            fixed_decay=fixed_decay,
            rectify=rectify,
        )

    @property
    def fuses_decay(self) -> bool:  # type: ignore[override]
        return bool(self._settings["weight_decouple"])  # A checkpoint may change it.

    def _arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super()._arguments().items() if name != "wd"}

    @staticmethod
    def rule(
        *operands: Variable,
        eps: float,
        amsgrad: bool,
        weight_decouple: bool,
        fixed_decay: bool,
        rectify: bool,
        **gaps: float,
    ) -> Variables:
        *arrays, t, lr, decay = operands if weight_decouple else (*operands, full((), 0))
        rates = _belief_rates(lr, t, rectify=rectify, **gaps)
        return tuple(
            _belief(*arrays, *rates, decay if fixed_decay else decay * lr, eps=eps, **gaps)
        )


@elementwise
def _unbiased_rate(lr: Expr, t: Expr, *, gap1: float) -> Expr:
    return lr / weight_so_far(t, gap1)


@elementwise
def _adamax(
    w: Expr, g: Expr, m: Expr, u: Expr, rate: Expr, *, gap1: float, gap2: float, eps: float
) -> tuple[Expr, Expr, Expr]:
    m, u = m + gap1 * (g - m), s.maximum(u - gap2 * u, abs(g))
    return w - rate * m / (u + eps), m, u


class Adamax(MomentSolver):
    """`u = max(beta2 * u, abs(g)); w -= alpha / (1 - beta1**t) * m / (u + eps)`."""

    state_names = ("m", "u")

    def __init__(
        self, alpha: float = 0.002, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-08
    ) -> None:
        super().__init__(alpha=alpha, beta1=beta1, beta2=beta2, eps=eps)

    @staticmethod
    def rule(*operands: Variable, gap1: float, gap2: float, eps: float) -> Variables:
        *arrays, t, lr = operands
        rate = _unbiased_rate(lr, t, gap1=gap1)
        return tuple(_adamax(*arrays, rate, gap1=gap1, gap2=gap2, eps=eps))


class Lion(MomentSolver):
    """`w -= lr * (sign(beta1 * m + (1 - beta1) * g) + decay * w)`; then `m` moves by `beta2`."""

    state_names = ("m",)
    fuses_decay = True

    def __init__(self, lr: float = 0.0001, beta1: float = 0.9, beta2: float = 0.99) -> None:
        super().__init__(lr=lr, beta1=beta1, beta2=beta2)

    @staticmethod
    @elementwise
    def rule(
        w: Expr, g: Expr, m: Expr, t: Expr, lr: Expr, decay: Expr, gap1: float, gap2: float
    ) -> tuple[Expr, Expr]:
        blend = m + gap1 * (g - m)
        sign = s.where(blend > 0, 1, s.where(blend < 0, -1, blend))
        return w - lr * (sign + decay * w), m + gap2 * (g - m)
