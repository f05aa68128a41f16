"""Every named operation, so that Variable's operators and the file readers can look one up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

#: Each named operation by its type name, such as "Add2".
OPERATIONS: dict[str, Callable[..., Any]] = {}


def registered(type_name: str) -> Callable[[F], F]:
    """List a plain function, which calls one Function class, under that class's `type_name`."""

    def register(function: F) -> F:
        OPERATIONS[type_name] = function
        return function

    return register
