"""Muon, which moves each matrix along its orthogonalised momentum."""

from __future__ import annotations

import math
from collections.abc import Mapping

from numpy.typing import ArrayLike

import nnlayers.functions as F
from nnlayers.graph.variable import Variable
from nnlayers.solvers.solver import Solver

__all__ = ["Muon"]

# Each iteration maps a singular value s to A * s + B * s**3 + C * s**5, which is steep at 0.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_SMALLEST_NORM = 1e-7


def _orthogonalised(matrix: Variable, steps: int) -> Variable:
    """`matrix` with its singular values near 1, by Newton-Schulz iterations."""
    tall = matrix.shape[0] > matrix.shape[1]
    x: Variable = matrix / F.maximum_scalar(F.norm(matrix), _SMALLEST_NORM)
    for _ in range(steps):
        # The Gram matrix of the shorter side is the cheaper one.
        gram = F.batch_matmul(x, x, transpose_a=tall, transpose_b=not tall)
        factor = _B * gram + _C * (gram @ gram)
        x = _A * x + (x @ factor if tall else factor @ x)
    return x


class Muon(Solver):
    """`m += (1 - momentum) * (g - m); w -= lr * (sqrt(max(1, rows / columns)) * O(d) + wd * w)`.

    `d` is `m`, or with `nesterov` the blend `g + momentum * (m - g)`. `O` brings its singular
    values near 1 in `steps` iterations. A parameter's first axis gives the rows, and all others
    the columns. One with fewer than two axes, such as a bias, needs another solver.
    """

    state_names = ("m",)
    fuses_decay = True

    def __init__(
        self,
        lr: float = 0.02,
        momentum: float = 0.95,
        nesterov: bool = True,
        steps: int = 5,
        wd: float = 0.0,
    ) -> None:
        super().__init__(lr=lr, momentum=momentum, nesterov=nesterov, steps=steps, wd=wd)
        if not 0 <= momentum < 1:
            raise ValueError(f"Muon: momentum must be at least 0 and below 1, got {momentum}")
        if steps < 1 or steps % 1:
            raise ValueError(f"Muon: steps must be a positive integer, got {steps}")

    def initial_state(self, parameter: Variable) -> Mapping[str, ArrayLike]:
        if parameter.ndim < 2:
            raise ValueError(
                f"Muon updates matrices, got shape {parameter.shape}: give it to another solver, "
                "and both to nn.compile(solver=[muon, other])"
            )
        return {}

    @staticmethod
    def rule(
        w: Variable,
        g: Variable,
        m: Variable,
        t: Variable,
        lr: Variable,
        decay: Variable,
        *,
        momentum: float,
        nesterov: bool,
        steps: int,
    ) -> tuple[Variable, Variable]:
        m = m + (1 - momentum) * (g - m)
        direction = g + momentum * (m - g) if nesterov else m
        rows, columns = w.shape[0], math.prod(w.shape[1:])
        step = _orthogonalised(F.reshape(direction, (rows, columns)), int(steps))
        gain = math.sqrt(max(1, rows / max(columns, 1)))
        return w - lr * (gain * F.reshape(step, w.shape) + decay * w), m
