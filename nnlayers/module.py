"""Module: a model as an object that holds its own parameters."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from nnlayers import parameter
from nnlayers.graph.variable import Variable
from nnlayers.io import parameters as files
from nnlayers.io.files import File, name_of

__all__ = ["Module", "Sequential"]


class _Books:
    """What a Module keeps, apart from its subclass's attributes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.scope: parameter.Scope = OrderedDict()
        self.children: OrderedDict[str, Module] = OrderedDict()
        self.parent: weakref.ref[Module] | None = None
        self.training = True

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a Module does not belong to the original's parent."""
        return vars(self) | {"parent": None}


def _in_own_scope(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        # Not `self._books`, since the method may be `__getattribute__`.
        with parameter.parameter_scope("", object.__getattribute__(self, "_books").scope):
            return method(self, *args, **kwargs)

    return scoped


class Module:
    """Subclass it and define `call`. The parameters that its methods make belong to it alone.

    An attribute that is a Module is a child, whose parameters appear as `@attribute/...`. Modules
    inside a list are not children: put them in a `Sequential`.
    """

    _books: _Books

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member):
                setattr(cls, name, _in_own_scope(member))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not in `__init__`, which subclasses need not call.
        module = super().__new__(cls)
        module._books = _Books(cls.__name__.lower())
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, Module):
            self._books.children[name] = value
            if value not in self._lineage():
                value._books.name, value._books.parent = name, weakref.ref(self)
        else:
            self._books.children.pop(name, None)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._books.children.pop(name, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.update_parameter()

    def __repr__(self) -> str:
        return type(self).__name__

    def __len__(self) -> int:
        return len(self._books.children)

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
        return self._books.name

    @name.setter
    def name(self, value: str) -> None:
        self._books.name = value

    @property
    def parent(self) -> Module | None:
        return self._books.parent() if self._books.parent else None

    @property
    def submodules(self) -> OrderedDict[str, Module]:
        """Its children, by attribute."""
        return self._books.children

    @property
    def parameter_scope(self) -> parameter.Scope:
        """Its own parameters, in nested dictionaries."""
        return self._books.scope

    @property
    def training(self) -> bool:
        """A flag for `call` to read, at first True. Setting it also sets the children's."""
        return self._books.training

    @training.setter
    def training(self, value: bool) -> None:
        for _, module in self._walk("", set()):
            module._books.training = value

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

    def _walk(self, prefix: str, seen: set[int]) -> Iterator[tuple[str, Module]]:
        """Each Module once with its path, children first."""
        if id(self) not in seen:
            seen.add(id(self))
            for name, child in self._books.children.items():
                yield from child._walk(f"{prefix}@{name}/", seen)
            yield prefix, self

    def get_parameters(
        self, recursive: bool = True, grad_only: bool = False, memo: set[int] | None = None
    ) -> OrderedDict[str, Variable]:
        """The parameters that its methods have made so far. One that is shared appears once.

        `memo` holds the `id` of Modules and Variables to leave out, and gains those found.
        """
        seen = set() if memo is None else memo
        found: OrderedDict[str, Variable] = OrderedDict()
        for prefix, module in self._walk("", seen) if recursive else [("", self)]:
            for key, value in parameter.get_parameters(module._books.scope, "", grad_only).items():
                if id(value) not in seen:
                    seen.add(id(value))
                    found[prefix + key] = value
        return found

    def _owner(self, key: str, strict: bool) -> tuple[Module, str] | None:
        module, key = self, key.strip("/")
        while key.startswith("@"):
            name, _, key = key[1:].partition("/")
            if name not in module._books.children:
                if strict:
                    raise ValueError(
                        f"{module!r} has no child {name!r}: pass raise_if_missing=False to skip "
                        "its parameters"
                    )
                return None
            module = module._books.children[name]
        return module, key

    def set_parameter(self, key: str, param: Variable, raise_if_missing: bool = False) -> None:
        """Put `param` at `key`. A key that names no child is skipped, or raises."""
        self.set_parameters({key: param}, raise_if_missing)

    def set_parameters(
        self, params: Mapping[str, Variable], raise_if_missing: bool = False
    ) -> None:
        """`set_parameter` for each of `params`. If a child is missing, none is set."""
        places = [self._owner(key, raise_if_missing) for key in params]
        for place, value in zip(places, params.values(), strict=True):
            if place is not None:
                with parameter.parameter_scope("", place[0]._books.scope):
                    parameter.set_parameter(place[1], value)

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
        stored = files.read_parameters(path, extension)
        with parameter.parameter_scope("", OrderedDict()):
            for key in list(stored):
                place = self._owner(key, raise_if_missing)
                if place is None:
                    del stored[key]
                    continue
                with parameter.parameter_scope("", place[0]._books.scope):
                    existing = parameter.get_parameter(place[1])
                if existing is not None:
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
