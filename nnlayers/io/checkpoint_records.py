"""The solvers in a checkpoint, and the Modules that they train.

A record's arguments are its fields in the file.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.io import parameters, solver_states
from nnlayers.io.stored import StoredParameter, StoredParameters, StoredState, StoredStates
from nnlayers.parameter import Scope, get_parameters, parameter_scope, set_parameter
from nnlayers.solvers.models import Model
from nnlayers.solvers.solver import Solver


def scope_of(params: Mapping[str, Variable]) -> Scope:
    with parameter_scope("", {}) as scope:
        for name, parameter in params.items():
            set_parameter(name, parameter)
    return scope


def describe(
    solvers: Sequence[Solver], params: Mapping[str, Variable], chosen: bool
) -> dict[str, Any]:
    """The fields of all records. `params` are stored apart, and are the user's if `chosen`."""
    saved = {w.data._storage for w in params.values()}
    selection = set(saved) if chosen else set()
    modules, models = [], set()
    for position, solver in enumerate(solvers):
        for key, model in solver._models.items():
            if model not in models:
                models.add(model)
                own = model.parameters()
                if selection.isdisjoint(w.data._storage for w in own.values()):
                    saved.update(w.data._storage for w in own.values())
                    stored = parameters.snapshot(own)
                    modules.append(
                        {"type": model.type, "solver": position, "key": key, "parameters": stored}
                    )
    return {"solvers": [_solver_fields(solver, saved) for solver in solvers], "modules": modules}


def _solver_fields(solver: Solver, saved: set[Storage]) -> dict[str, Any]:
    sums, trained = solver._sums, solver._parameters
    return {
        "type": solver.name,
        "learning_rate": solver.learning_rate(),
        "info": solver.info,
        "loss_scale": [float(x.data.get_data("r")) for x in (solver._scale, solver._streak)],
        "states": solver_states.snapshot(solver),
        # Those that it trains, and that the checkpoint would otherwise lack.
        "parameters": {
            key: w.data.get_data("r")
            for key, w in solver.get_parameters().items()
            if w.data._storage not in saved
        },
        "accumulated": {
            "calls": sums.calls,
            "may_overflow": sums.may_overflow,
            "rank": sums.rank,
            "sums": {k: sums.array(k, trained[k]).data.get_data("r") for k in sorted(sums.keys)},
        },
    }


class SolverRecord:
    def __init__(
        self,
        type: str,
        learning_rate: float,
        info: Mapping[str, Any],
        loss_scale: Sequence[float],
        states: Mapping[str, Any],
        parameters: Mapping[str, np.ndarray],
        accumulated: Mapping[str, Any] | None = None,  # Version 1 has none.
    ) -> None:
        self.type, self.learning_rate, self.info = type, float(learning_rate), dict(info)
        self.scale, self.streak = map(float, loss_scale)
        self.states: StoredStates = {
            k: StoredState(int(t), dict(a)) for k, (t, a) in states.items()
        }
        self.parameters = dict(parameters)
        accumulated = accumulated or {"calls": 0, "may_overflow": False, "rank": None, "sums": {}}
        self.calls, self.sums = int(accumulated["calls"]), dict(accumulated["sums"])
        self.may_overflow = bool(accumulated["may_overflow"])
        self.rank = None if accumulated["rank"] is None else tuple(accumulated["rank"])

    def check_fit(self, solver: Solver, origin: str) -> None:
        if solver.name != self.type:
            raise ValueError(f"{origin} holds the solver {self.type}, but {solver.name} is given")
        solver_states.check_fit(solver, self.states, origin)
        if missing := solver.get_states().keys() - self.states.keys():
            raise ValueError(f"{origin} has no {self.type} state for {min(missing)!r}")
        shapes = {key: w.shape for key, w in solver.get_parameters().items()}
        for key, values in (*self.parameters.items(), *self.sums.items()):
            if values.shape != (shape := shapes.get(key)):
                raise ValueError(
                    f"{origin}: parameter {key!r} has shape {values.shape} there, but {shape} here"
                )

    def restore(self, solver: Solver) -> None:
        solver_states.restore(solver, self.states)
        trained = solver.get_parameters()
        for key, values in self.parameters.items():
            parameters.assign(trained[key], values)
        solver.set_learning_rate(self.learning_rate)
        solver._scale.d, solver._streak.d = self.scale, self.streak
        sums = solver._sums
        sums.calls, sums.keys = self.calls, frozenset(self.sums)
        sums.may_overflow, sums.rank = self.may_overflow, self.rank
        for key, values in self.sums.items():
            sums.array(key, trained[key]).d = values
        if (info := solver.info | self.info) != solver.info:
            solver._initial_rate, solver._settings = info.pop(solver._rate_name), info
            solver._changed()


class ModuleRecord:
    """The Module that holds the parameter `key` of the solver at the position `solver`."""

    def __init__(self, type: str, solver: int, key: str, parameters: Mapping[str, Any]) -> None:
        self.type, self.solver, self.key = type, int(solver), key
        self.parameters: StoredParameters = {
            name: StoredParameter(*entry) for name, entry in parameters.items()
        }

    def _model(self, solvers: Sequence[Solver]) -> Model | None:
        return solvers[self.solver]._models.get(self.key)

    def check_fit(self, solvers: Sequence[Solver], origin: str) -> None:
        model = self._model(solvers)
        if model is None:
            raise ValueError(
                f"{origin} holds the Module {self.type}, but the solver's {self.key!r} does not "
                "come from a Module's get_parameters"
            )
        own, owner = model.parameters(), model.owner()
        placed = self.parameters if owner is None else owner._places(self.parameters, strict=False)
        if homeless := self.parameters.keys() - placed.keys():
            raise ValueError(f"{origin} has {min(homeless)!r}, for which {model.type} has no place")
        trained = solvers[self.solver].get_parameters()[self.key].data._storage
        if not any(w.data._storage is trained and k in self.parameters for k, w in own.items()):
            raise ValueError(
                f"{origin} holds {self.key!r} as part of {self.type}, and it has another place in "
                f"{model.type} here"
            )
        with parameter_scope("", scope_of(own)):
            parameters.check_fit(self.parameters, origin)

    def restore(self, solvers: Sequence[Solver]) -> None:
        model = self._model(solvers)
        assert model is not None
        own = model.parameters()
        with parameter_scope("", scope_of(own)):
            parameters.restore(self.parameters)
            new = {k: w for k, w in get_parameters(grad_only=False).items() if k not in own}
        if (owner := model.owner()) is not None:
            owner.set_parameters(new)
