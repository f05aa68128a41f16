"""What a Module keeps about its parameters, its children and its parent."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, NamedTuple

from nnlayers import parameter
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.solvers.models import Model

if TYPE_CHECKING:
    from nnlayers.module.module import Module


class ModuleState:
    """What a Module keeps, apart from its subclass's attributes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.scope: parameter.Scope = OrderedDict()
        self.children: OrderedDict[str, Module] = OrderedDict()
        #: The names of the children that were in containers at the last scan.
        self.contained: set[str] = set()
        #: The Variables that its attributes hold and that count as parameters, even if frozen
        #: since, and those that never do, since they came as arguments of `call`.
        self.adopted: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.inputs: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.parent: weakref.ref[Module] | None = None
        self.model: Model | None = None
        self.training = True

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a Module does not belong to the original's parent."""
        lists = {"adopted": list(self.adopted), "inputs": list(self.inputs)}
        return vars(self) | lists | {"parent": None, "model": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.adopted, self.inputs = weakref.WeakSet(self.adopted), weakref.WeakSet(self.inputs)

    def counts_as_parameter(self, leaf: Variable) -> bool:
        storage = leaf._data._storage
        if is_free(leaf) and storage not in self.inputs:
            self.adopted.add(storage)
        return storage in self.adopted


class Place(NamedTuple):
    """Where a parameter belongs: at `key` in a Module's scope, or in a `leaf` that it holds."""

    books: ModuleState
    key: str
    leaf: Variable | None

    def get(self) -> Variable | None:
        with parameter.parameter_scope("", self.books.scope):
            return parameter.get_parameter(self.key) if self.leaf is None else self.leaf

    def set(self, value: Variable) -> None:
        if self.leaf is None:
            with parameter.parameter_scope("", self.books.scope):
                parameter.set_parameter(self.key, value)
        else:  # A tuple cannot take another element, so the leaf shares the new one's arrays.
            self.leaf.apply(data=value.data, grad=value.grad, need_grad=value.need_grad)
            self.books.adopted.add(value._data._storage)


def is_free(x: Variable) -> bool:
    """Whether `x` needs a gradient and no graph computes it, as one does an unlinked result."""
    twins = x._twins.values() if x._twins else (x,)
    return x.need_grad and all(twin.parent is None for twin in twins)
