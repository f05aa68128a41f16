"""A moving average of parameters."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from nnlayers.functions.control import incremented
from nnlayers.graph.composite import overwrite
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import detach
from nnlayers.kernels import scalar as s
from nnlayers.kernels.expression import Expr
from nnlayers.solvers.solver import Hook, Solver, SolverState

__all__ = ["ParameterAverage"]


@elementwise
def _share(t: Expr, *, gap: float, warmup: bool) -> Expr:
    return s.maximum(gap, 9 / (10 + t) if warmup else 0)


@operation("ParameterAverage")
def _follow(average: Variable, w: Variable, t: Variable, decay: float, warmup: bool) -> Variable:
    count: Variable = incremented(t)
    overwrite(average, average + _share(t, gap=1 - decay, warmup=warmup) * (w - average))
    overwrite(t, count)
    return count


@operation("Exchange")
def _exchange(a: Variable, b: Variable) -> Variable:
    old = detach(a)
    overwrite(a, b)
    overwrite(b, old)
    return old


class ParameterAverage(Solver):
    """An exponential moving average: each `update` does `average += (1 - decay) * (w - average)`.

    The averages start at the parameters' values. With `warmup`, the decay after `t` updates is
    at most `(1 + t) / (10 + t)`. To checkpoint it, list it among the `solvers`.
    """

    _state_names = ("average",)

    def __init__(
        self, parameters: Mapping[str, Variable], decay: float = 0.999, warmup: bool = False
    ) -> None:
        super().__init__(lr=0.0, decay=decay, warmup=warmup)
        if not 0 <= decay <= 1:
            raise ValueError(f"ParameterAverage: decay must be between 0 and 1, got {decay}")
        self._applied = False
        self.set_parameters(parameters)

    @property
    def averages(self) -> OrderedDict[str, Variable]:
        """The averages, under the parameters' names."""
        return OrderedDict((key, state.pstate["average"]) for key, state in self._states.items())

    def update(self, update_pre_hook: Hook = None, update_post_hook: Hook = None) -> None:
        """Move every average towards its parameter."""
        self._refuse_if_applied("update")

        def follow(key: str) -> Variable:
            state = self._states[key]
            average = state.pstate["average"]
            return _follow(average, self._weight(key), state._count, **self._settings)

        self._run("update", lambda keys: list(map(follow, keys)), update_pre_hook, update_post_hook)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the `with` block, the parameters and their averages have changed places."""
        self._refuse_if_applied("applied")
        self._change_places()
        try:
            yield
        finally:
            self._change_places()

    def _refuse_if_applied(self, method: str) -> None:
        if self._applied:
            raise RuntimeError(f"ParameterAverage.{method}: not possible inside applied()")

    def _change_places(self) -> None:
        pairs = self.averages.items()
        self._run("exchange", lambda _: [_exchange(self._weight(k), x) for k, x in pairs])
        self._applied = not self._applied

    def _fresh_state(self, parameter: Variable) -> SolverState:
        state = super()._fresh_state(parameter)
        state.pstate["average"].d = parameter.data.get_data("r", self._context.dtype)
        return state

    def _active(self) -> dict[str, tuple[Storage, ...]]:
        return {key: (w._data._storage,) for key, w in self._parameters.items()}

    def _update_graph(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "compile: a ParameterAverage trains nothing: call its update after the step"
        )
