"""A moving average of parameters."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from numpy.typing import ArrayLike

from nnlayers.functions.arrays.control import incremented
from nnlayers.graph.composite import overwrite
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import detach
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr
from nnlayers.solvers.solver import Hook, Solver, SolverState

__all__ = ["ParameterAverage"]

#: The averages whose `applied` block is open, outermost first.
_APPLIED: list[ParameterAverage] = []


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

    state_names = ("average",)

    def __init__(
        self, parameters: Mapping[str, Variable], decay: float = 0.999, warmup: bool = False
    ) -> None:
        super().__init__(lr=0.0, decay=decay, warmup=warmup)
        if not 0 <= decay <= 1:
            raise ValueError(f"ParameterAverage: decay must be between 0 and 1, got {decay}")
        self._applied = False
        self._set_parameters(parameters)

    @property
    def averages(self) -> OrderedDict[str, Variable]:
        """The averages, under the parameters' names."""
        return OrderedDict((k, state.pstate["average"]) for k, state in self.get_states().items())

    def get_states(self) -> OrderedDict[str, SolverState]:
        states = super().get_states()
        if self._applied:  # The averages are in the parameters' arrays for now.
            for key in states:
                states[key] = copy.copy(states[key])
                states[key].pstate = {"average": self._weight(key)}
        return states

    def initial_state(self, parameter: Variable) -> Mapping[str, ArrayLike]:
        return {"average": parameter.data.get_data("r")}

    def set_parameters(
        self, param_dict: Mapping[str, Variable], reset: bool = True, retain_state: bool = False
    ) -> None:
        self._refuse_if_applied("set_parameters")
        super().set_parameters(param_dict, reset, retain_state)

    def update(self, update_pre_hook: Hook = None, update_post_hook: Hook = None) -> None:
        """Move every average towards its parameter."""
        self._refuse_if_applied("update")
        self._warn_if_empty()

        def follow(key: str) -> Variable:
            state = self._states[key]
            average = state.pstate["average"]
            return _follow(average, self._weight(key), state._count, **self._settings)

        self._run("update", lambda keys: list(map(follow, keys)), update_pre_hook, update_post_hook)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the `with` block, the parameters hold their averages, and stand for them."""
        self._refuse_if_applied("applied")
        self._change_places()
        _APPLIED.append(self)
        try:
            yield
        finally:
            _APPLIED.remove(self)
            self._change_places()

    def _refuse_if_applied(self, method: str) -> None:
        if self._applied:
            raise RuntimeError(f"ParameterAverage.{method}: not possible inside applied()")

    def _change_places(self) -> None:
        pairs = [(key, state.pstate["average"]) for key, state in self._states.items()]
        self._run("exchange", lambda _: [_exchange(self._weight(k), x) for k, x in pairs])
        self._applied = not self._applied

    def _active(self) -> dict[str, tuple[Storage, ...]]:
        return {key: (w._data._storage,) for key, w in self._parameters.items()}


@contextmanager
def averages_set_aside(solvers: Sequence[Solver], caller: str) -> Iterator[None]:
    """Inside the `with` block, the parameters of `solvers` hold their trained values."""
    trained = {w.data._storage for solver in solvers for w in solver.get_parameters().values()}
    with ExitStack() as stack:
        for average in reversed(_APPLIED):
            if any(average is solver for solver in solvers):
                average._change_places()
                stack.callback(average._change_places)
            elif any(w.data._storage in trained for w in average._parameters.values()):
                raise RuntimeError(
                    f"{caller}: inside applied(), the solvers' parameters hold their averages: "
                    "list the ParameterAverage among the solvers, or do this outside the block"
                )
        yield
