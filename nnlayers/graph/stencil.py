"""Stencil: an object with Symbols in it, of which copies are made with numbers in their place."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from nnlayers.graph.context import Context
from nnlayers.graph.memory import Memory
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.storage import Storage
from nnlayers.graph.tables import Table, filled
from nnlayers.graph.variable import Variable
from nnlayers.ir.expression import Expr, node
from nnlayers.ir.spans import SymbolicRange, span
from nnlayers.ir.symbols import Symbol, compiled

T = TypeVar("T")
#: From the names of an object's parts to a line that makes it.
_Builder = Callable[[Sequence[str]], str]

_ATOMS = (int, float, str, bytes, type(None), type, types.ModuleType, np.dtype, np.ndarray)
_BUILT_IN = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_SHARED = (Context, Memory)
#: These belong to no plan, so they are never copied. Each has the attribute that leads to its size.
_ARRAYS = {Variable: "_data", NdArray: "_storage", Storage: "size"}


class Opaque:
    """A base for what a Stencil need not look into, since it holds no Symbol."""


class Stencil(Generic[T]):
    """`fill` takes a number for each of `symbols`. The copies share every part that holds none.

    It raises TypeError if a Symbol lies where no copy can be made, as in a closure.
    """

    def __init__(self, original: T) -> None:
        writer = _Writer()
        result = writer.name(original)
        self.symbols = list(writer.symbols.values())
        unpacking = f"[{', '.join(writer.symbols)}] = numbers"
        lines = [unpacking, *writer.lines, f"return {result}"]
        self.fill: Callable[[Sequence[Any]], T] = compiled(["numbers"], lines, writer.shared)


class _Writer:
    def __init__(self) -> None:
        self.symbols: dict[str, Symbol] = {}
        self.shared: dict[str, Any] = {}
        self.lines: list[str] = []
        #: By id: each object met, and its name if it is made anew.
        self._seen: dict[int, tuple[Any, str | None]] = {}
        self._open: dict[int, bool] = {}  # Whether each has turned up among its own parts.
        #: By the code that makes it: each tuple's name. Equal ones need be made only once.
        self._tuples: dict[str, str] = {}

    def name(self, x: Any) -> str:
        return self._made(x) or self._share(x)

    def _share(self, x: Any) -> str:
        if type(x) is int or (type(x) is tuple and all(type(n) is int for n in x)):
            return repr(x)
        self.shared[f"o{id(x)}"] = x
        return f"o{id(x)}"

    def _made(self, x: Any) -> str | None:
        if issubclass(type(x), Symbol):
            self.symbols.setdefault(x.name, x)
            return str(x.name)
        if isinstance(x, (*_ATOMS, *_SHARED, Opaque)):
            return None
        if id(x) in self._open:
            self._open[id(x)] = True
            return None
        if id(x) not in self._seen:
            self._open[id(x)] = False
            parts, build = self._taken_apart(x)
            made, name = list(map(self._made, parts)), None
            is_cycle = self._open.pop(id(x))
            if any(made):
                if build is None or is_cycle:
                    raise TypeError(f"a {type(x).__name__} that holds a size cannot be copied")
                names = [own or self._share(part) for own, part in zip(made, parts, strict=True)]
                name = self._line(build(names), isinstance(x, tuple))
            self._seen[id(x)] = x, name
        return self._seen[id(x)][1]

    def _line(self, code: str, is_tuple: bool) -> str:
        name = f"x{len(self.lines)}"
        if is_tuple and self._tuples.setdefault(code, name) != name:
            return self._tuples[code]
        self.lines.append(f"{name} = {code}".replace("@", name))
        return name

    def _taken_apart(self, x: Any) -> tuple[Sequence[Any], _Builder | None]:
        kind: Any = type(x)
        if kind is tuple:
            return x, lambda names: f"({', '.join(names)},)"
        if kind is list:
            return x, lambda names: f"[{', '.join(names)}]"
        if isinstance(x, tuple) and not getattr(x, "__dict__", None):
            return (kind, tuple(x)), self._calling(tuple.__new__)
        if kind in (set, frozenset, dict):
            return (list(x.items() if kind is dict else x),), self._calling(kind)
        if kind is Table:
            return x.recipe, self._calling(filled)
        for array_type, attribute in _ARRAYS.items():
            if isinstance(x, array_type):
                return (getattr(x, attribute),), None
        if kind is Expr:
            return (x.op, x.args, x.kind, x.payload), self._calling(node)
        if kind is types.FunctionType:
            return (x.__closure__, x.__defaults__, x.__kwdefaults__), None
        if kind is SymbolicRange:
            return x.bounds, self._calling(span)
        if kind.__flags__ & _BUILT_IN or kind.__new__ is not object.__new__:
            return gc.get_referents(x), None
        return self._attributes(x)

    def _calling(self, function: Callable[..., Any]) -> _Builder:
        return lambda names: f"{self._share(function)}({', '.join(names)})"

    def _attributes(self, x: Any) -> tuple[Sequence[Any], _Builder]:
        kind, state = type(x), object.__getstate__(x)
        in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
        own = {
            name: value
            for name, value in ((in_dict or {}) | in_slots).items()
            if not isinstance(getattr(kind, name, None), functools.cached_property)
        }

        def build(names: Sequence[str]) -> str:
            named, assign = dict(zip(own, names, strict=True)), self._share(_ASSIGN)
            lines = [f"{assign}(@, {key!r}, {named.pop(key)})" for key in in_slots]
            if named:
                entries = ", ".join(f"{key!r}: {name}" for key, name in named.items())
                lines.append(f"{assign}(@, '__dict__', {{{entries}}})")
            return "; ".join([f"{self._share(_NEW)}({self._share(kind)})", *lines])

        return list(own.values()), build


_NEW, _ASSIGN = object.__new__, object.__setattr__
