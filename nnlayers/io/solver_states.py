"""A solver's states in nnabla's .h5 and .protobuf files."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from nnlayers.io import hdf5, protobuf
from nnlayers.io.files import File, atomic_write, by_extension, name_of
from nnlayers.io.parameters import assign
from nnlayers.io.stored import StoredState, StoredStates
from nnlayers.solvers.solver import Solver

FORMATS = {".h5": hdf5, ".protobuf": protobuf}


def _format_of(file: File) -> ModuleType:
    return by_extension(FORMATS, file, stream_advice="pass a path that ends with")


def snapshot(solver: Solver) -> StoredStates:
    """Read-only views of the solver's states."""
    return {
        key: StoredState(state.t, {n: v.data.get_data("r") for n, v in state.pstate.items()})
        for key, state in solver.get_states().items()
    }


def check_fit(solver: Solver, stored: StoredStates, origin: str) -> None:
    """Raise whatever would stop `restore` halfway. `origin` names the file."""
    states = solver.get_states()
    for key, (t, arrays) in stored.items():
        if key not in states:
            raise ValueError(
                f"{origin} has a state for {key!r}, which the solver lacks: call "
                "solver.set_parameters first"
            )
        if not 0 <= t < 2**63:
            raise ValueError(f"{origin}: {key!r} has the step count {t}")
        expected = states[key].pstate
        if arrays.keys() != expected.keys():
            raise ValueError(
                f"{origin} has the states {sorted(arrays)} for {key!r}, but {solver.name} keeps "
                f"{sorted(expected)}"
            )
        for name, values in arrays.items():
            if values.shape != expected[name].shape:
                raise ValueError(
                    f"{origin}: state {name!r} of {key!r} has shape {values.shape} there, but "
                    f"{expected[name].shape} here"
                )


def restore(solver: Solver, stored: StoredStates) -> None:
    """Copy checked states into the solver's own arrays, so that compiled steps see them."""
    states = solver.get_states()
    for key, (t, arrays) in stored.items():
        states[key].t = t
        for name, values in arrays.items():
            assign(states[key].pstate[name], values)


class StateFiles:
    def save(self, solver: Solver, file: File) -> None:
        write = _format_of(file).write_states
        with atomic_write(file) as scratch:
            write(scratch, snapshot(solver))

    def load(self, solver: Solver, file: File) -> None:
        stored = _format_of(file).read_states(file)
        check_fit(solver, stored, name_of(file))
        restore(solver, stored)

    def to_protobuf(self, solver: Solver, optimizer: Any) -> None:
        protobuf.add_states(optimizer, snapshot(solver))

    def from_protobuf(self, solver: Solver, optimizer: Any) -> None:
        stored = protobuf.states_in(optimizer, "the Optimizer message")
        check_fit(solver, stored, "the Optimizer message")
        restore(solver, stored)
