"""Module and Sequential."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from nnlayers import parameter
from nnlayers.graph.variable import Variable
from nnlayers.io import checkpoint
from nnlayers.io import parameters as files
from nnlayers.io.files import File, name_of
from nnlayers.module import containers
from nnlayers.module.state import ModuleState, Place, is_free
from nnlayers.runtime.compiled_function import CompiledFunction
from nnlayers.runtime.tracing import Settings
from nnlayers.solvers.models import Model

__all__ = ["Module", "Sequential"]

_ATTRIBUTE_METHODS = ("__init__", "__getattribute__", "__getattr__", "__setattr__")


def _in_own_scope(method: Callable[..., Any]) -> Callable[..., Any]:
    takes_inputs = method.__name__ in ("__call__", "call")

    @functools.wraps(method)
    def scoped(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        # Not `self._module_state`, since the method may be `__getattribute__`.
        state = object.__getattribute__(self, "_module_state")
        if method.__name__ not in _ATTRIBUTE_METHODS:
            Settings.note_use(self)
        if takes_inputs:
            inputs = containers.find((Variable,), [("", args), ("", kwargs)])
            state.inputs.update(x._data._storage for _, x in inputs if is_free(x))
        with parameter.parameter_scope("", state.scope):
            result = method(self, *args, **kwargs)
        if method.__name__ == "__init__":
            self._scan_attributes()
        return result

    return scoped


class Module:
    """Subclass it and define `call`. The parameters that its methods make belong to it alone.

    A Module in an attribute is a child, whose parameters appear as `@attribute/...`, or as
    `@attribute.0/...` if it lies in a list, tuple, dict, dataclass or SimpleNamespace. A leaf
    Variable with `need_grad` in such a place is the parameter `@attribute` or `@attribute.0`,
    unless it was an argument of `call`.
    """

    _module_state: ModuleState

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member) or isinstance(member, CompiledFunction):
                setattr(cls, name, _in_own_scope(member))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not in `__init__`, which subclasses need not call.
        module = super().__new__(cls)
        module._module_state = ModuleState(cls.__name__.lower())
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        Settings.note_change()
        if isinstance(value, Module):
            self._module_state.children[name] = value
            self._become_parent(name, value)
        else:
            self._module_state.children.pop(name, None)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        Settings.note_change()
        self._module_state.children.pop(name, None)

    def _settings(self) -> dict[str, Any]:
        """What a compiled function follows."""
        return vars(self) | {"training": self._module_state.training}

    def _become_parent(self, name: str, child: Module) -> None:
        if not any(child is module for module in self._lineage()):
            child._module_state.name, child._module_state.parent = name, weakref.ref(self)

    def _scan_attributes(self) -> dict[str, Variable]:
        """Bring the children up to date, since containers change unseen.

        Returns the leaves that its attributes hold, by name.
        """
        state = self._module_state
        for name in state.contained:
            state.children.pop(name, None)
        state.contained = set()
        assigned = {id(child) for child in state.children.values()}
        found: dict[str, Module | Variable] = {}
        unnamed = []
        for place, value in containers.find((Module, Variable), vars(self).items()):
            if isinstance(value, Variable) and value.parent is not None:
                continue
            if place is None:
                unnamed.append(value)
            elif found.setdefault(place, value) is not value:
                raise ValueError(f"{self!r}: two dict keys give the one name {place!r}: change one")
        for name, value in found.items():
            if isinstance(value, Variable):
                state.counts_as_parameter(value)
            elif id(value) not in assigned:
                assigned.add(id(value))
                state.children[name] = value
                state.contained.add(name)
                if value.parent is None or value.parent is self:
                    self._become_parent(name, value)
        if any(isinstance(x, Module) and x.parent is None for x in unnamed):
            raise TypeError(f"{self!r}: a Module in a set has no name to save it by: use a list")
        return {name: value for name, value in found.items() if isinstance(value, Variable)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.update_parameter()
        for name in self._module_state.contained:
            self._become_parent(name, self._module_state.children[name])

    def __repr__(self) -> str:
        return type(self).__name__

    def __len__(self) -> int:
        return len(self.submodules)

    def __bool__(self) -> bool:
        return True

    @_in_own_scope
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Build the outputs from the inputs."""
        raise NotImplementedError(f"{type(self).__name__} must define call")

    @property
    def name(self) -> str:
        """Its attribute in its parent, or else the name of its class in lower case."""
        return self._module_state.name

    @name.setter
    def name(self, value: str) -> None:
        self._module_state.name = value

    @property
    def parent(self) -> Module | None:
        return self._module_state.parent() if self._module_state.parent else None

    @property
    def submodules(self) -> OrderedDict[str, Module]:
        """Its children, by attribute."""
        self._scan_attributes()
        return self._module_state.children

    @property
    def parameter_scope(self) -> parameter.Scope:
        """Its own parameters, in nested dictionaries."""
        return self._module_state.scope

    @property
    def training(self) -> bool:
        """A flag for `call` to read, at first True. Setting it also sets the children's."""
        Settings.note_use(self)
        return self._module_state.training

    @training.setter
    def training(self, value: bool) -> None:
        for _, module, _ in self._walk(set()):
            Settings.note_use(module)
            module._module_state.training = value

    def train(self, mode: bool = True) -> Self:
        """Set `training`, for compiled functions and for the graphs built from now on."""
        self.training = mode
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def is_root(self) -> bool:
        return self.parent is None

    def _lineage(self) -> list[Module]:
        line = [self]
        while (parent := line[0].parent) is not None:
            line.insert(0, parent)
        return line

    def get_path_name(self) -> str:
        """`@root/@child/...`, down to this Module."""
        return "/".join(f"@{module.name}" for module in self._lineage())

    def get_scope_name(self) -> str:
        """That path without the root: what its parameters' names start with, seen from there."""
        return self.get_path_name().partition("/")[2]

    def _walk(self, seen: set[int]) -> Iterator[tuple[str, Module, dict[str, Variable]]]:
        """Each Module once, children first, with its path and the leaves that it holds.

        Those in containers come last, so that a list of Modules that are also attributes further
        down does not rename them.
        """
        waiting = deque([("", self)])

        def visit(prefix: str, module: Module) -> Iterator[tuple[str, Module, dict[str, Variable]]]:
            if id(module) not in seen:
                seen.add(id(module))
                leaves = module._scan_attributes()
                for name, child in list(module._module_state.children.items()):
                    if name in module._module_state.contained:
                        waiting.append((f"{prefix}@{name}/", child))
                    else:
                        yield from visit(f"{prefix}@{name}/", child)
                yield prefix, module, leaves

        while waiting:
            yield from visit(*waiting.popleft())

    def get_parameters(
        self, recursive: bool = True, grad_only: bool = False, memo: set[int] | None = None
    ) -> OrderedDict[str, Variable]:
        """The parameters that it has so far. One that is shared appears once.

        `memo` holds the `id` of Modules and Variables to leave out, and gains those found.
        """
        seen = set() if memo is None else memo
        found = self._all_parameters(recursive, seen)
        root = self._lineage()[0]
        root._module_state.model = root._module_state.model or Model(root)
        root._module_state.model.hand_out(found.values())
        if grad_only:
            seen.difference_update(id(x) for x in found.values() if not x.need_grad)
        return OrderedDict((key, x) for key, x in found.items() if x.need_grad or not grad_only)

    def _all_parameters(
        self, recursive: bool = True, seen: set[int] | None = None
    ) -> dict[str, Variable]:
        seen = set() if seen is None else seen
        modules = self._walk(seen) if recursive else [("", self, self._scan_attributes())]
        made: dict[str, Variable] = {}
        held: dict[str, Variable] = {}
        for prefix, module, leaves in modules:
            state = module._module_state
            made |= parameter.get_parameters(state.scope, prefix.rstrip("/"), grad_only=False)
            held |= {f"{prefix}@{k}": x for k, x in leaves.items() if state.counts_as_parameter(x)}
        # An attribute often holds what a scope has too, perhaps as an unlinked twin.
        storages = {x._data._storage for x in made.values()}
        for key, x in held.items():
            if x._data._storage not in storages:
                storages.add(x._data._storage)
                made[key] = x
        found = {}
        for key, x in made.items():
            if id(x) not in seen:
                seen.add(id(x))
                found[key] = x
        return found

    def _places(self, keys: Iterable[str], strict: bool) -> dict[str, Place]:
        """Where each of `keys` leads. One that names no child is left out, or raises."""
        leaves = {id(module): held for _, module, held in self._walk(set())}
        places = {}
        for key in keys:
            module, rest = self, key.strip("/")
            while rest.startswith("@") and rest[1:] not in leaves[id(module)]:
                name, _, rest = rest[1:].partition("/")
                if name not in module._module_state.children:
                    if strict:
                        raise ValueError(
                            f"{module!r} has no child {name!r}: pass raise_if_missing=False to "
                            "skip its parameters"
                        )
                    break
                module = module._module_state.children[name]
            else:
                leaf = leaves[id(module)][rest[1:]] if rest.startswith("@") else None
                places[key] = Place(module._module_state, rest, leaf)
        return places

    def set_parameter(self, key: str, param: Variable, raise_if_missing: bool = False) -> None:
        """Put `param` at `key`. A key that names no child is skipped, or raises."""
        self.set_parameters({key: param}, raise_if_missing)

    def set_parameters(
        self, params: Mapping[str, Variable], raise_if_missing: bool = False
    ) -> None:
        """`set_parameter` for each of `params`. If a child is missing, none is set."""
        for key, place in self._places(params, raise_if_missing).items():
            place.set(params[key])

    def update_parameter(self) -> None:
        """Take in children that were put in `vars(self)` directly, not by assignment."""
        for name, value in list(vars(self).items()):
            if isinstance(value, Module):
                setattr(self, name, value)

    def zero_grad(self) -> None:
        """Set the gradient of every parameter to 0."""
        for value in self.get_parameters().values():
            value.grad.zero()

    def save_parameters(self, path: File, extension: str | None = ".h5") -> None:
        """As `nn.save_parameters`, for its parameters."""
        files.save_parameters(path, self.get_parameters(), extension)

    def load_parameters(
        self, path: File, extension: str | None = ".h5", raise_if_missing: bool = True
    ) -> None:
        """As `nn.load_parameters`, into its parameters. It need not have been called yet."""
        stored = checkpoint.read_for_module(path, extension, type(self).__name__)
        places = self._places(stored, raise_if_missing)
        stored = {key: stored.pop(key) for key in places}
        with parameter.parameter_scope("", OrderedDict()):
            for key, place in places.items():
                if (existing := place.get()) is not None:
                    parameter.set_parameter(key, existing)
            files.check_fit(stored, name_of(path))
            files.restore(stored)
            self.set_parameters(parameter.get_parameters(grad_only=False))


class Sequential(Module):
    """Layers, each called on the result of the one before.

    A layer is a Module or a function, alone, as a pair `(name, layer)` or as a keyword. One with
    no name is called after its class or function and its position, as in `@block_0`.
    """

    def __init__(self, *args: Any, **kwargs: Callable[..., Any]) -> None:
        self._layers: list[str] = []
        for position, entry in enumerate((*args, *kwargs.items())):
            kind = getattr(entry, "__name__", type(entry).__name__).lower().strip("<>")
            name, layer = entry if isinstance(entry, tuple) else (f"{kind}_{position}", entry)
            if not callable(layer):
                raise TypeError(f"Sequential: layer {position} must be callable, got {layer!r}")
            if hasattr(self, name):
                raise ValueError(f"Sequential: the name {name!r} is taken")
            self._layers.append(name)
            setattr(self, name, layer)

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, position: int) -> Any:
        return getattr(self, self._layers[position])

    def call(self, *args: Any, **kwargs: Any) -> Any:
        for name in self._layers:
            with parameter.parameter_scope(name):
                args, kwargs = (getattr(self, name)(*args, **kwargs),), {}
        return args[0]
