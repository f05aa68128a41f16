"""Finds objects of some kinds in nested containers and records, and names each by its place."""

from __future__ import annotations

import dataclasses
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

# Not every Sequence and Mapping, since one may be a data set that loads what is asked of it.
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)
_CONTAINERS = (*_MAPPINGS, list, tuple, deque, UserList, set, frozenset, SimpleNamespace)


def find(
    kinds: tuple[type, ...], named: Iterable[tuple[str, Any]]
) -> Iterator[tuple[str | None, Any]]:
    """The instances of `kinds` among `named` and inside its containers, as in `layers.0.head`.

    What lies in a set has no place, and so its name is None.
    """
    seen: set[int] = set()

    def visit(name: str | None, value: Any) -> Iterator[tuple[str | None, Any]]:
        if isinstance(value, kinds):
            yield name, value
        elif _is_container(type(value)) and id(value) not in seen:
            seen.add(id(value))
            held = _contents(value)
            items = held.values() if isinstance(held, Mapping) else held
            # A vocabulary or a history may be long, and is passed over without a loop in Python.
            if any(issubclass(t, kinds) or _is_container(t) for t in set(map(type, items))):
                placed = name is not None and not isinstance(value, (set, frozenset))
                for key, item in held.items() if isinstance(held, Mapping) else enumerate(held):
                    yield from visit(f"{name}.{_escaped(key)}" if placed else None, item)

    for name, value in named:
        yield from visit(name, value)


def _is_container(kind: type) -> bool:
    return issubclass(kind, _CONTAINERS) or dataclasses.is_dataclass(kind)


def _contents(container: Any) -> Any:
    """The items of a container, or a record's values by field."""
    if isinstance(container, (UserDict, UserList)):
        return container.data
    if isinstance(container, SimpleNamespace):
        return vars(container)
    if isinstance(container, _CONTAINERS):
        return container
    return {f.name: getattr(container, f.name, None) for f in dataclasses.fields(container)}


def _escaped(key: Any) -> str:
    """A slash would open a scope, and a dot a container."""
    return str(key).replace("%", "%25").replace("/", "%2F").replace(".", "%2E")
