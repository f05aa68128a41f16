"""What a function reads besides its arguments: globals, closure variables and their contents.

They are found from the names in the function's bytecode, and in that of the functions it reaches.
"""

from __future__ import annotations

import collections
import dis
import functools
import operator
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from nnlayers.graph.variable import Variable
from nnlayers.runtime.arguments import is_plain, plain_key

_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"nnlayers", "numpy", "cupy", "torch"}
#: The methods that run without their name in the caller's code.
_IMPLICIT = ("call", "__call__", "__getitem__", "__getattr__", "__iter__", "__len__")
_ABSENT = object()


class Capture(NamedTuple):
    name: str
    read: Callable[[], Any]
    #: What `read` gave before the trace.
    value: Any


class Captures:
    """The values that `sources` lead to, as they are now. Make it just before the trace."""

    def __init__(self, sources: Iterable[Any]) -> None:
        search = _Search(sources)
        self._captures, self.variables = search.captures, search.variables

    def forget_changed(self) -> list[Capture]:
        """What the trace itself changed, such as a log or a cache, is no input of it."""
        captures, self._captures = self._captures, []
        changed: list[Capture] = []
        for capture in captures:
            (self._captures if _same(capture.value, capture.read()) else changed).append(capture)
        return changed

    def first_change(self) -> str | None:
        """The name of a value that is no longer what the trace saw."""
        for name, read, old in self._captures:
            if (new := read()) is not old and not _same(old, new):
                return name
        return None


def reads_global(name: str, classes: Iterable[type], methods: Iterable[str]) -> bool:
    """Whether the user's code that these methods reach loads this global or built-in."""
    return name in _Search(classes, methods).global_names


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and (
            all(map(operator.is_, old, new)) or all(map(_same, old, new))
        )
    return is_plain(old) and plain_key(old) == plain_key(new)


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


@functools.lru_cache(1024)
def _names_read(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that `code` loads, or a function inside it."""
    names: dict[str, set[str]] = collections.defaultdict(set)
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            names[instruction.opname].add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            inner_globals, inner_attributes = _names_read(inner)
            names["LOAD_GLOBAL"] |= inner_globals
            names["LOAD_ATTR"] |= inner_attributes
    attributes = names["LOAD_ATTR"] | names["LOAD_METHOD"] | names["LOAD_SUPER_ATTR"]
    return frozenset(names["LOAD_GLOBAL"]), frozenset(attributes)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def _entries(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return *mapping, *mapping.values()


class _Search:
    """An object's attribute counts if any code that has been reached reads one of that name."""

    def __init__(self, sources: Iterable[Any], attributes: Iterable[str] = ()) -> None:
        self.captures: list[Capture] = []
        self.global_names: set[str] = set()
        self.variables: list[tuple[str, Variable]] = []
        self._attributes = {*_IMPLICIT, *attributes}
        #: Each object that has attributes, with the names of those that are not captured yet.
        self._objects: list[tuple[Any, set[str]]] = []
        self._entries: set[tuple[int, str]] = set()
        self._waiting = [("an argument", source) for source in sources]
        seen: dict[int, Any] = {}
        while self._waiting:
            while self._waiting:
                name, value = self._waiting.pop()
                if id(value) not in seen and not is_plain(value):
                    seen[id(value)] = value
                    self._visit(name, value)
            for owner, names in self._objects:
                for name in names & self._attributes:
                    names.remove(name)
                    self._capture_attribute(owner, name)

    def _capture(self, name: str, read: Callable[[], Any]) -> None:
        self.captures.append(Capture(name, read, value := read()))
        self._waiting.append((name, value))

    def _capture_entry(self, namespace: Mapping[str, Any], name: str, owner: object) -> None:
        if (id(owner), name) not in self._entries:
            self._entries.add((id(owner), name))
            self._capture(name, functools.partial(namespace.get, name, _ABSENT))

    def _visit(self, name: str, value: Any) -> None:
        parts: Iterable[Any] = ()
        if isinstance(value, Variable):
            self.variables.append((name, value))
        elif isinstance(value, np.ndarray):
            self._capture(name, functools.partial(_checksum, value))
        elif isinstance(value, tuple):
            parts = value
        elif isinstance(value, (list, set, collections.deque, dict)):
            contents: Any = _entries if isinstance(value, dict) else tuple
            self._capture(name, functools.partial(contents, value))
        elif isinstance(value, FunctionType):
            parts = self._visit_function(value)
        elif isinstance(value, MethodType):
            parts = value.__func__, value.__self__
        elif isinstance(value, functools.partial):
            parts = value.func, *value.args, *value.keywords.values()
        elif isinstance(value, property):
            parts = (value.fget,)
        elif isinstance(value, (staticmethod, classmethod)):
            parts = (value.__func__,)
        else:
            parts = self._visit_object(value)
        self._waiting += [(name, part) for part in parts]

    def _visit_function(self, function: FunctionType) -> list[Any]:
        wrapped = [vars(function).get("__wrapped__")]
        if _is_library(function.__globals__.get("__name__")):
            return wrapped
        code = function.__code__
        global_names, attributes = _names_read(code)
        self._attributes |= attributes
        self.global_names |= global_names
        for name in global_names & function.__globals__.keys():
            self._capture_entry(function.__globals__, name, function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._capture(name, functools.partial(_cell_value, cell))
        return [*wrapped, function.__defaults__, *(function.__kwdefaults__ or {}).values()]

    def _visit_object(self, value: Any) -> list[Any]:
        if isinstance(value, ModuleType) and _is_library(value.__name__):
            return []
        own = _namespace(value)
        is_ours = type(value).__module__.partition(".")[0] == "nnlayers"
        if not is_ours:
            names = {name for owner in _owners(value) for name in _namespace(owner)}
            self._objects.append((value, names))
        # A container of layers, such as Sequential, gets them by names that no code spells out.
        layers = filter(callable, own.values()) if "_module_state" in own else ()
        return [own.get("__wrapped__"), *layers]

    def _capture_attribute(self, value: Any, name: str) -> None:
        """The places that a look-up tries, as far as the one that has it. Methods are only read."""
        is_found = False
        for owner in _owners(value):
            namespace = _namespace(owner)
            if isinstance(namespace.get(name), MemberDescriptorType):
                self._capture(name, functools.partial(getattr, value, name, _ABSENT))
            elif callable(member := namespace.get(name)) and isinstance(owner, type):
                self._waiting.append((name, member))
            elif not is_found and (name in namespace or not callable(_inherited(value, name))):
                self._capture_entry(namespace, name, owner)
            is_found |= name in namespace


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return _ABSENT


def _namespace(value: Any) -> Mapping[str, Any]:
    """Its own attributes. No `__getattr__` runs, since a look must have no effects."""
    if isinstance(value, type):
        return vars(value)
    try:
        namespace: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return namespace


def _owners(value: Any) -> list[Any]:
    """Where its attributes are looked up, in turn, without the classes of libraries."""
    own, kind = ([], value) if isinstance(value, type) else ([value], type(value))
    return own + [cls for cls in kind.__mro__ if not _is_library(cls.__module__)]


def _inherited(value: Any, name: str) -> Any:
    return next((vars(cls)[name] for cls in type(value).__mro__ if name in vars(cls)), None)
