"""Learning-rate schedules: `solver.set_learning_rate(scheduler.get_learning_rate(i))`."""

from __future__ import annotations

import math
from collections.abc import Sequence

__all__ = [
    "BaseLearningRateScheduler",
    "CosineScheduler",
    "ExponentialScheduler",
    "LinearWarmupScheduler",
    "PolynomialScheduler",
    "StepScheduler",
]


class BaseLearningRateScheduler:
    """The base class of schedulers."""

    def get_learning_rate(self, iter: int) -> float:
        """The rate of iteration `iter`, counted from 0."""
        raise NotImplementedError(f"{type(self).__name__} must define get_learning_rate")

    def _positive(self, name: str, value: int) -> int:
        if not value > 0:
            raise ValueError(f"{type(self).__name__}: {name} must be positive, got {value}")
        return value


class CosineScheduler(BaseLearningRateScheduler):
    """`init_lr * (1 + cos(pi * iter / max_iter)) / 2`, which rises again after `max_iter`."""

    def __init__(self, init_lr: float, max_iter: int) -> None:
        self.init_lr, self.max_iter = init_lr, self._positive("max_iter", max_iter)

    def get_learning_rate(self, iter: int) -> float:
        return self.init_lr * (1 + math.cos(math.pi * iter / self.max_iter)) / 2


class ExponentialScheduler(BaseLearningRateScheduler):
    """`init_lr * gamma ** (iter // iter_interval)`."""

    def __init__(self, init_lr: float, gamma: float, iter_interval: int = 1) -> None:
        self.init_lr, self.gamma = init_lr, gamma
        self.iter_interval = self._positive("iter_interval", iter_interval)

    def get_learning_rate(self, iter: int) -> float:
        return self.init_lr * self.gamma ** (iter // self.iter_interval)


class PolynomialScheduler(BaseLearningRateScheduler):
    """`init_lr * (1 - iter / max_iter) ** power`, and 0 after `max_iter`."""

    def __init__(self, init_lr: float, max_iter: int, power: float) -> None:
        self.init_lr, self.power = init_lr, power
        self.max_iter = self._positive("max_iter", max_iter)

    def get_learning_rate(self, iter: int) -> float:
        return self.init_lr * math.pow(max(1 - iter / self.max_iter, 0), self.power)


class StepScheduler(BaseLearningRateScheduler):
    """`init_lr`, multiplied by `gamma` at each of `iter_steps`."""

    def __init__(self, init_lr: float, gamma: float, iter_steps: Sequence[int]) -> None:
        self.init_lr, self.gamma, self.iter_steps = init_lr, gamma, iter_steps

    def get_learning_rate(self, iter: int) -> float:
        return self.init_lr * self.gamma ** sum(iter >= step for step in self.iter_steps)


class LinearWarmupScheduler(BaseLearningRateScheduler):
    """`scheduler`'s rate, times `(iter + 1) / warmup_iter` for the first `warmup_iter`."""

    def __init__(self, scheduler: BaseLearningRateScheduler, warmup_iter: int) -> None:
        self.scheduler, self.warmup_iter = scheduler, warmup_iter

    def get_learning_rate(self, iter: int) -> float:
        share = (iter + 1) / self.warmup_iter if iter < self.warmup_iter else 1
        return share * self.scheduler.get_learning_rate(iter)
