"""Which Module a solver's parameter came from, so that a checkpoint can hold all of that Module.

A solver is given only what it trains, and running statistics are not among that. Every reference
here is weak: a graph may outlive its Module, and must not be kept alive by it or for it.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable


class Owner(Protocol):
    """What is needed of a Module."""

    def _all_parameters(self) -> Mapping[str, Variable]: ...

    def _places(self, keys: Iterable[str], strict: bool) -> Mapping[str, object]: ...

    def set_parameters(self, params: Mapping[str, Variable]) -> None: ...


class Model:
    """A Module with no parent, as a checkpoint sees it."""

    def __init__(self, owner: Owner) -> None:
        self.type = type(owner).__name__
        self.owner = weakref.ref(owner)
        self._known: Mapping[str, Variable] = {}
        self._storages: weakref.WeakSet[Storage] = weakref.WeakSet()

    def parameters(self) -> dict[str, Variable]:
        """All of the Module's parameters. Once it is gone, those that are still in use."""
        if (owner := self.owner()) is not None:
            self._known = weakref.WeakValueDictionary(owner._all_parameters())
            self._storages.update(w._data._storage for w in self._known.values())
        return dict(self._known)

    def hand_out(self, parameters: Collection[Variable]) -> None:
        """Take note that `parameters` are leaving the Module, perhaps for a solver."""
        if any(w._data._storage not in self._storages for w in parameters):
            self.parameters()
        for parameter in parameters:
            _MODELS[parameter._data._storage] = self


_MODELS: weakref.WeakKeyDictionary[Storage, Model] = weakref.WeakKeyDictionary()


def models_of(parameters: Mapping[str, Variable]) -> dict[str, Model]:
    """The model that last handed out each of `parameters`, for those that have one."""
    found = {key: _MODELS.get(w._data._storage) for key, w in parameters.items()}
    return {key: model for key, model in found.items() if model is not None}
