"""What the graph needs from the packages above it, which fill these in when imported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from nnlayers.graph.node import Node
    from nnlayers.graph.variable import Variable

F = TypeVar("F", bound=Callable[..., Any])
Hook = Callable[["Node"], object]

#: Each named operation by its nnabla type name, such as "Add2".
OPERATIONS: dict[str, Callable[..., Any]] = {}


def registered(type_name: str) -> Callable[[F], F]:
    """List a plain function, which calls one Function class, under that class's `type_name`."""

    def register(function: F) -> F:
        OPERATIONS[type_name] = function
        return function

    return register


class Indexer(Protocol):
    def get(self, x: Any, key: Any) -> Any: ...

    def set(self, x: Any, key: Any, value: Any) -> Any:
        """A copy of `x` with `value` at `key`."""


class Executor(Protocol):
    def evaluate(self, outputs: Sequence[Variable], since: int) -> None:
        """Compute `outputs` through the nodes whose serial number is at least `since`."""

    def forward(
        self,
        roots: Sequence[Variable],
        clear_buffer: bool,
        clear_no_need_grad: bool,
        hooks: tuple[Hook | None, Hook | None],
    ) -> None: ...

    def backward(
        self, root: Variable, grad: Any, clear_buffer: bool, hooks: tuple[Hook | None, Hook | None]
    ) -> None: ...


indexer: Indexer
executor: Executor
