"""Planning again where a library turns out to have no plan for a call.

Only `setup` can tell, since it needs the strides, and asking earlier would tune kernels for results
that nothing reads. The class that declined is then passed over, and the next one takes the call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from nnlayers.graph.context import Mode
from nnlayers.graph.function import Function, Specs
from nnlayers.graph.spec import Shape

T = TypeVar("T")
#: An extension's subclass, and the shapes of the inputs that it was given.
Call = tuple[type[Function], tuple[Shape, ...]]

_DECLINED: Mode[frozenset[Call]] = Mode("declined", frozenset())


class Declined(RuntimeError):
    """Raised by a subclass's `setup`. `calls` are those to pass over, by default its own."""

    def __init__(self, reason: str, calls: Iterable[Call] = ()) -> None:
        super().__init__(reason)
        self.calls = frozenset(calls)


def call_of(subclass: type[Function], inputs: Specs) -> Call:
    return subclass, tuple(x.shape for x in inputs)


def has_declined(function: Function, inputs: Specs) -> bool:
    declined = _DECLINED.get()
    return bool(declined) and call_of(type(function), inputs) in declined


def until_accepted(make_plan: Callable[[], T]) -> T:
    """What `make_plan` returns, once no class that it chooses declines."""
    declined: frozenset[Call] = frozenset()
    while True:
        try:
            with _DECLINED.scope(declined):
                return make_plan()
        except Declined as error:
            if error.calls <= declined:
                raise
            declined |= error.calls
