"""Checkpoints: all that a run needs to go on with the same bits, in one safetensors file.

Parameters are stored as in a parameter file. The rest is JSON in the metadata, where each array
stands as a reference to a tensor whose name starts with "/", as no parameter's does.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

import nnlayers.random
from nnlayers.graph.ndarray import as_numeric
from nnlayers.graph.random import SEEDED_STATES, THREAD_STATE
from nnlayers.graph.variable import Variable
from nnlayers.io import parameters, safetensors, solver_states
from nnlayers.io.files import File, FileFormatError, atomic_write, name_of
from nnlayers.io.stored import StoredState, StoredStates
from nnlayers.parameter import (
    Scope,
    get_current_parameter_scope,
    get_parameters,
    parameter_scope,
    set_parameter,
)
from nnlayers.solvers.solver import Solver

__all__ = ["load_checkpoint", "save_checkpoint"]

VERSION = 1
_VERSION_KEY, _RUN_KEY = "nnlayers.checkpoint_version", "nnlayers.run"
_TENSOR = "nnlayers.tensor"


class Resumable(Protocol):
    """An iterator whose state is made of JSON's types and NumPy arrays."""

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: Mapping[str, Any]) -> None: ...


def save_checkpoint(
    path: File,
    solvers: Sequence[Solver] = (),
    iterators: Sequence[Resumable] = (),
    extra: Any = None,
    *,
    params: Mapping[str, Variable] | None = None,
) -> None:
    """Write the current scope's parameters, the solvers, the random state and the iterators.

    A failure, or a kill at any moment, keeps the old file.

    Args:
        extra: anything made of JSON's types and NumPy arrays. `load_checkpoint` returns it.
        params: in place of the current scope's, such as a Module's `get_parameters()`.
    """
    _check_lists("save_checkpoint", solvers, iterators)
    _check_keys(extra)
    tensors: dict[str, np.ndarray] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            name = f"/{len(tensors)}"
            tensors[name] = as_numeric(value)
            return {_TENSOR: name}
        if isinstance(value, np.generic):
            return value.item()
        raise TypeError(
            f"save_checkpoint: cannot store a {type(value).__name__}: use numbers, strings, "
            "lists, dicts and NumPy arrays"
        )

    params = get_parameters(grad_only=False) if params is None else params
    stored = parameters.snapshot(params)
    run = {
        "solvers": [_solver_record(solver, params) for solver in solvers],
        "iterators": [iterator.get_state() for iterator in iterators],
        "random": _Generators().get_state(),
        "extra": {} if extra is None else extra,
    }
    metadata = {_VERSION_KEY: str(VERSION), _RUN_KEY: json.dumps(run, default=encode)}
    with atomic_write(path) as scratch:
        safetensors.write_parameters(scratch, stored, tensors, metadata)


def load_checkpoint(
    path: File,
    solvers: Sequence[Solver] = (),
    iterators: Sequence[Resumable] = (),
    *,
    params: Mapping[str, Variable] | None = None,
) -> Any:
    """Restore what `save_checkpoint` wrote, and return its `extra`. A failure changes nothing.

    Pass the solvers and iterators in the order in which they were saved, or none of a kind.
    `params` are filled in place of the current scope's.
    """
    _check_lists("load_checkpoint", solvers, iterators)
    origin = name_of(path)
    with safetensors.opened(path) as reader:
        run = _read_run(reader, origin)
        stored = safetensors.parameters_in(reader)
        records = [_SolverRecord(**record) for record in run["solvers"]]
        positions, generators, extra = list(run["iterators"]), run["random"], run["extra"]
    for kind, given, saved in (("solvers", solvers, records), ("iterators", iterators, positions)):
        if given and len(given) != len(saved):
            raise ValueError(f"{origin} holds {len(saved)} {kind}, but {len(given)} are given")
    if params is not None and (odd := stored.keys() ^ params.keys()):
        raise ValueError(f"{origin} and params differ: only one of them has {min(odd)!r}")
    scope = get_current_parameter_scope() if params is None else _scope_of(params)
    with parameter_scope("", scope):
        parameters.check_fit(stored, origin)
    for solver, record in zip(solvers, records, strict=False):
        record.check_fit(solver, origin)
    with _all_or_none(origin) as set_state:
        for iterator, position in zip(iterators, positions, strict=False):
            set_state(iterator, position)
        set_state(_Generators(), generators)
    with parameter_scope("", scope):
        parameters.restore(stored)
    for solver, record in zip(solvers, records, strict=False):
        record.restore(solver)
    return extra


def is_checkpoint(path: Path) -> bool:
    if not safetensors.has_header(path):
        return False
    with safetensors.opened(path) as reader:
        return _VERSION_KEY in (reader.metadata() or {})


def _scope_of(params: Mapping[str, Variable]) -> Scope:
    with parameter_scope("", {}) as scope:
        for name, parameter in params.items():
            set_parameter(name, parameter)
    return scope


def _check_lists(function: str, solvers: Any, iterators: Any) -> None:
    for name, given, method in (
        ("solvers", solvers, "update"),
        ("iterators", iterators, "set_state"),
    ):
        if not isinstance(given, (list, tuple)) or not all(hasattr(x, method) for x in given):
            raise TypeError(f"{function}: {name} must be a list of nnlayers' {name}, got {given!r}")


def _check_keys(extra: Any) -> None:
    """JSON would silently turn other keys into strings."""
    if isinstance(extra, dict):
        if wrong := [key for key in extra if not isinstance(key, str) or key == _TENSOR]:
            raise TypeError(f"save_checkpoint: extra needs plain strings as keys, got {wrong[0]!r}")
        extra = list(extra.values())
    for item in extra if isinstance(extra, (list, tuple)) else ():
        _check_keys(item)


def _read_run(reader: Any, origin: str) -> Any:
    metadata = reader.metadata() or {}
    if _VERSION_KEY not in metadata:
        raise FileFormatError(f"{origin} is not a checkpoint: read it with load_parameters")
    if (version := int(metadata[_VERSION_KEY])) > VERSION:
        raise FileFormatError(
            f"{origin} is a checkpoint of version {version}, and this nnlayers reads up to "
            f"{VERSION}: upgrade it"
        )
    tensor = functools.cache(reader.get_tensor)
    return json.loads(
        metadata[_RUN_KEY], object_hook=lambda d: tensor(d[_TENSOR]) if _TENSOR in d else d
    )


@contextlib.contextmanager
def _all_or_none(origin: str) -> Iterator[Callable[[Resumable, Any], None]]:
    """A function that sets a state. If the block fails, every state is put back."""
    with contextlib.ExitStack() as undo:

        def set_state(target: Resumable, state: Any) -> None:
            undo.callback(target.set_state, target.get_state())
            try:
                target.set_state(state)
            except ValueError as error:
                raise ValueError(f"{origin}: {error}") from error
            except (KeyError, TypeError, IndexError) as error:
                raise ValueError(
                    f"{origin}: the saved state does not fit {type(target).__name__}: {error!r}"
                ) from error

        yield set_state
        undo.pop_all()


class _Generators:
    """Those of random functions and of initializers, and NumPy's and Python's global ones."""

    def get_state(self) -> dict[str, Any]:
        return {
            "functions": THREAD_STATE.get().data.get_data("r").tolist(),
            "seeded": [state.data.get_data("r").tolist() for state in SEEDED_STATES.values()],
            "initializers": nnlayers.random._generator().get_state(legacy=False),
            "numpy": np.random.get_state(legacy=False),
            "python": random.getstate(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        THREAD_STATE.get().d = np.array(state["functions"], np.int64)
        # Nodes with the same seed are matched from the newest, as older graphs may linger.
        draws = collections.defaultdict(list)
        for key, count in state["seeded"]:
            draws[key].append(count)
        for own in reversed(list(SEEDED_STATES.values())):
            if counts := draws[int(own.d[0])]:
                own.d[1] = counts.pop()
        nnlayers.random._generator().set_state(state["initializers"])
        np.random.set_state(state["numpy"])
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(words), gaussian))


class _SolverRecord:
    """One solver in a checkpoint. The arguments are its fields in the file."""

    def __init__(
        self,
        type: str,
        learning_rate: float,
        info: Mapping[str, Any],
        loss_scale: Sequence[float],
        states: Mapping[str, Any],
        parameters: Mapping[str, np.ndarray],
    ) -> None:
        self.type, self.learning_rate, self.info = type, float(learning_rate), dict(info)
        self.scale, self.streak = map(float, loss_scale)
        self.states: StoredStates = {
            k: StoredState(int(t), dict(a)) for k, (t, a) in states.items()
        }
        self.parameters = dict(parameters)

    def check_fit(self, solver: Solver, origin: str) -> None:
        if solver.name != self.type:
            raise ValueError(f"{origin} holds the solver {self.type}, but {solver.name} is given")
        solver_states.check_fit(solver, self.states, origin)
        if missing := solver.get_states().keys() - self.states.keys():
            raise ValueError(f"{origin} has no {self.type} state for {min(missing)!r}")
        for key, values in self.parameters.items():
            if values.shape != (shape := solver.get_parameters()[key].shape):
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
        if (info := solver.info | self.info) != solver.info:
            solver._initial_rate, solver._settings = info.pop(solver._rate_name), info
            solver._changed()


def _solver_record(solver: Solver, params: Mapping[str, Variable]) -> dict[str, Any]:
    saved = {w.data._storage for w in params.values()}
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
    }
