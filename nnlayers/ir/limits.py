"""How large a formula may be."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

MAX_NODES = 20_000
MAX_DEPTH = 2_000
# Tracing also makes nodes that do not end up in the result.
_MAX_NEW_NODES = 3 * MAX_NODES
_new_nodes: ContextVar[Iterator[int] | None] = ContextVar("new_nodes", default=None)


class FormulaError(TypeError, ValueError):
    """A formula or loop nest that cannot be turned into a kernel."""

    _explained = False  # Whether the message already names the formula and the line.


def too_large() -> FormulaError:
    return FormulaError(f"it has more than {MAX_NODES:,} operations: split it")


@contextmanager
def bounded_growth() -> Iterator[None]:
    """Stops the code inside as soon as its trees are far past the limit, even if it never ends."""
    token = _new_nodes.set(_new_nodes.get() or itertools.count())
    try:
        yield
    finally:
        _new_nodes.reset(token)


def note_new_node() -> None:
    counter = _new_nodes.get()
    if counter is not None and next(counter) > _MAX_NEW_NODES:
        raise too_large()
