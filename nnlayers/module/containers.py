"""Finds objects of some kinds in nested lists, tuples and dicts, and names each by its place."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

_CONTAINERS = (list, tuple, dict, deque, set, frozenset)


def find(
    kinds: tuple[type, ...], named: Iterable[tuple[str, Any]]
) -> Iterator[tuple[str | None, Any]]:
    """The instances of `kinds` among `named` and inside its containers, as in `layers.0.head`.

    What lies in a set has no place, and so its name is None.
    """
    seen: set[int] = set()
    wanted = kinds + _CONTAINERS

    def visit(name: str | None, value: Any) -> Iterator[tuple[str | None, Any]]:
        if isinstance(value, kinds):
            yield name, value
        elif isinstance(value, _CONTAINERS) and id(value) not in seen:
            seen.add(id(value))
            items = value.values() if isinstance(value, dict) else value
            # A vocabulary or a history may be long, and is passed over without a loop in Python.
            if any(issubclass(kind, wanted) for kind in set(map(type, items))):
                placed = name is not None and not isinstance(value, (set, frozenset))
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    yield from visit(f"{name}.{_escaped(key)}" if placed else None, item)

    for name, value in named:
        yield from visit(name, value)


def _escaped(key: Any) -> str:
    """A slash would open a scope, and a dot a container."""
    return str(key).replace("%", "%25").replace("/", "%2F").replace(".", "%2E")
