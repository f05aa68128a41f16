"""Checkpoints: all that a run needs to go on with the same bits, in one safetensors file.

Parameters are stored as in a parameter file. The rest is JSON in the metadata, where each array
stands as a reference to a tensor whose name starts with "/", as no parameter's does.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

import nnlayers.random
from nnlayers.graph.ndarray import as_numeric
from nnlayers.graph.random import SEEDED_STATES, THREAD_STATE
from nnlayers.graph.variable import Variable
from nnlayers.io import parameters, safetensors
from nnlayers.io.checkpoint_records import ModuleRecord, SolverRecord, describe, scope_of
from nnlayers.io.files import File, FileFormatError, atomic_write, name_of
from nnlayers.io.stored import StoredParameter, StoredParameters
from nnlayers.parameter import get_current_parameter_scope, get_parameters, parameter_scope
from nnlayers.runtime.history import PlanState
from nnlayers.solvers.averaging import averages_set_aside
from nnlayers.solvers.solver import Solver

__all__ = ["load_checkpoint", "save_checkpoint"]

VERSION = 2
_VERSION_KEY, _RUN_KEY = "nnlayers.checkpoint_version", "nnlayers.run"
_TENSOR = "nnlayers.tensor"


class Resumable(Protocol):
    """An iterator whose state is made of JSON's types and NumPy arrays."""

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: Mapping[str, Any]) -> None: ...


def save_checkpoint(
    path: File,
    solvers: Iterable[Solver] = (),
    iterators: Iterable[Resumable] = (),
    extra: Any = None,
    *,
    params: Mapping[str, Variable] | None = None,
) -> None:
    """Write the current scope's parameters, the solvers, the random state and the iterators.

    A solver that was given a Module's parameters brings all the rest of that Module with it.
    A failure, or a kill at any moment, keeps the old file.

    Args:
        extra: anything made of JSON's types and NumPy arrays. `load_checkpoint` returns it.
        params: in place of the current scope's, and of all of any Module that has a part in them.
    """
    solvers = _listed("save_checkpoint", "solvers", solvers, "update")
    iterators = _listed("save_checkpoint", "iterators", iterators, "set_state")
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

    chosen = params is not None
    params = get_parameters(grad_only=False) if params is None else params
    with averages_set_aside(solvers, "save_checkpoint"):
        stored = parameters.snapshot(params)
        run = {
            **describe(solvers, params, chosen),
            "params_given": chosen,
            "iterators": [iterator.get_state() for iterator in iterators],
            "random": _Generators().get_state(),
            "plans": PlanState().get_state(),
            "extra": {} if extra is None else extra,
        }
        metadata = {_VERSION_KEY: str(VERSION), _RUN_KEY: json.dumps(run, default=encode)}
        with atomic_write(path) as scratch:
            safetensors.write_parameters(scratch, stored, tensors, metadata)


def load_checkpoint(
    path: File,
    solvers: Iterable[Solver] = (),
    iterators: Iterable[Resumable] = (),
    *,
    params: Mapping[str, Variable] | None = None,
) -> Any:
    """Restore what `save_checkpoint` wrote, and return its `extra`. A failure changes nothing.

    Pass the solvers and iterators in the order in which they were saved, or none of a kind.
    `params` are filled in place of the current scope's.
    """
    solvers = _listed("load_checkpoint", "solvers", solvers, "update")
    iterators = _listed("load_checkpoint", "iterators", iterators, "set_state")
    origin = name_of(path)
    with safetensors.opened(path) as reader:
        run = _read_run(reader, origin)
        stored = safetensors.parameters_in(reader)
        records = [SolverRecord(**record) for record in run["solvers"]]
        modules = _modules_in(run) if solvers else []
        positions, generators, extra = list(run["iterators"]), run["random"], run["extra"]
    for kind, given, saved in (("solvers", solvers, records), ("iterators", iterators, positions)):
        if given and len(given) != len(saved):
            raise ValueError(f"{origin} holds {len(saved)} {kind}, but {len(given)} are given")
    if params is not None and (odd := stored.keys() ^ params.keys()):
        raise ValueError(f"{origin} and params differ: only one of them has {min(odd)!r}")
    scope = get_current_parameter_scope() if params is None else scope_of(params)
    with parameter_scope("", scope):
        parameters.check_fit(stored, origin)
    for solver, record in zip(solvers, records, strict=False):
        record.check_fit(solver, origin)
    for module in modules:
        module.check_fit(solvers, origin)
    with averages_set_aside(solvers, "load_checkpoint"):
        with _all_or_none(origin) as set_state:
            for iterator, position in zip(iterators, positions, strict=False):
                set_state(iterator, position)
            set_state(_Generators(), generators)
            if solvers and "plans" in run:
                set_state(PlanState(), run["plans"])
        with parameter_scope("", scope):
            parameters.restore(stored)
        for module in modules:
            module.restore(solvers)
        for solver, record in zip(solvers, records, strict=False):
            record.restore(solver)
    return extra


def read_for_module(path: File, extension: str | None, module_type: str) -> StoredParameters:
    """A file's parameters or, if it is a checkpoint that has one, those of a solver's Module."""
    if not safetensors.has_header(path):
        return parameters.read_parameters(path, extension)
    origin = name_of(path)
    with safetensors.opened(path) as reader:
        run = _read_run(reader, origin) if _VERSION_KEY in (reader.metadata() or {}) else {}
        modules = [] if run.get("params_given") else _modules_in(run)
        stored = safetensors.parameters_in(reader)
    matches = [module for module in modules if module.type == module_type]
    if len(matches) == 1:
        return matches[0].parameters
    if matches or (modules and not stored):
        raise ValueError(
            f"{origin} holds the Modules {', '.join(module.type for module in modules)}, and not "
            f"exactly one {module_type}: read it with load_checkpoint and their solvers"
        )
    return stored


def all_parameters(path: File) -> StoredParameters:
    """The scope's, the Modules' and those that only a solver has.

    If two of these groups share a name, each but the scope's goes under its owner's type.
    """
    with safetensors.opened(path) as reader:
        run = _read_run(reader, name_of(path))
        stored = safetensors.parameters_in(reader)
        groups = [(module.type, module.parameters) for module in _modules_in(run)]
        for record in (SolverRecord(**fields) for fields in run["solvers"]):
            trained = {key: StoredParameter(w, True) for key, w in record.parameters.items()}
            groups += [(record.type, trained)] if trained else []
    names = [*stored, *(name for _, group in groups for name in group)]
    clash = len(set(names)) < len(names)
    owners = {name.partition("/")[0] for name in stored}
    for owner, group in groups:
        numbered = (f"{owner}_{n}" if n else owner for n in itertools.count())
        owners.add(scope := next(name for name in numbered if name not in owners))
        stored |= {f"{scope}/{name}" if clash else name: p for name, p in group.items()}
    return stored


def _modules_in(run: Mapping[str, Any]) -> list[ModuleRecord]:
    return [ModuleRecord(**record) for record in run.get("modules", ())]  # Version 1 has none.


def is_checkpoint(path: Path) -> bool:
    if not safetensors.has_header(path):
        return False
    with safetensors.opened(path) as reader:
        return _VERSION_KEY in (reader.metadata() or {})


def _listed(function: str, name: str, given: Any, method: str) -> list[Any]:
    # A data iterator is iterable too, and endless.
    several = isinstance(given, Iterable) and not hasattr(given, "set_state")
    items = list(given) if several else []
    if not several or not all(hasattr(x, method) for x in items):
        raise TypeError(f"{function}: {name} must be a list of nnlayers' {name}, got {given!r}")
    return items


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
            except (AttributeError, KeyError, TypeError, IndexError) as error:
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
