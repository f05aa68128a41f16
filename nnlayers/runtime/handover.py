"""Gives a compiled function's parameters to a lone solver that has none."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence

from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.runtime.step import Solver
from nnlayers.runtime.tracing import Namespace, TracedGraph


class Handover:
    def __init__(self, solvers: Sequence[Solver]) -> None:
        self._solvers, self._fills_solver = solvers, False
        #: Each is given once, so one that the user takes from the solver stays out.
        self._given: weakref.WeakSet[Storage] = weakref.WeakSet()
        #: Those with names, by their key in the solver, each with the place that named it.
        self._named: dict[str, tuple[Variable, Namespace]] = {}

    def update(self, graph: TracedGraph, leaves: Sequence[Variable], warns: bool) -> None:
        """Such a solver takes what the loss depends on. Others may be warned of what they lack."""
        solvers = self._solvers
        held = {w._data._storage for s in solvers for w in s.get_parameters().values()}
        if len(solvers) == 1 and not held:
            self._fills_solver = True
            self._given.clear()
        if not self._fills_solver and not (warns and held):
            return
        trained = {x._data._storage: x for x in leaves}
        missing = {s: x for s, x in trained.items() if s not in held and s not in self._given}
        if not missing:
            return
        named = {k: w for k, w in graph.parameters().items() if w._data._storage in missing}
        if self._fills_solver:
            self._take_back_replaced(set(trained))
            self._give(missing, named, graph.namespace)
        elif new := [k for k, w in named.items() if w._data._storage.written > graph.start]:
            warnings.warn(
                f"compile: this call created the parameter {new[0]!r}, which no solver of the "
                "step has: call step.trace(...) with a first batch, and then set_parameters",
                stacklevel=4,
            )

    def _give(
        self, missing: dict[Storage, Variable], named: dict[str, Variable], namespace: Namespace
    ) -> None:
        (solver,) = self._solvers
        taken = solver.get_parameters()
        with_names = {w._data._storage for w in named.values()}
        others = (x for storage, x in missing.items() if storage not in with_names)
        fresh: dict[str, Variable] = {}
        for name, w in (*named.items(), *(("", x) for x in others)):
            # Two Modules' parameters may have the same names.
            key, number = name, len(taken)
            while not key or key in taken or key in fresh:
                key, number = f"{name or 'unnamed'}/{number}", number + 1
            fresh[key] = w
            if name:
                self._named[key] = (w, namespace)
        solver.set_parameters(fresh, reset=False)
        self._given.update(missing)

    def _take_back_replaced(self, trained: set[Storage]) -> None:
        """Parameters that were cleared or replaced leave their keys to those that follow them."""
        (solver,) = self._solvers
        held = solver.get_parameters()
        namespaces = {namespace for _, namespace in self._named.values()}
        alive = trained | {w._data._storage for x in namespaces for w in x.all_parameters()}
        gone = {k: w for k, (w, _) in self._named.items() if w._data._storage not in alive}
        for key, w in gone.items():
            del self._named[key]
            self._given.discard(w._data._storage)
        if keys := [key for key, w in gone.items() if held.get(key) is w]:
            solver.remove_parameters(keys)
