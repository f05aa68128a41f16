"""The decorator that `nnabla.functions` offers for functions of one's own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import nnlayers

__all__ = ["function_api"]


def function_api(func: Callable[..., Any]) -> Callable[..., Any]:
    """`func` without its first argument, which each call fills with the current context."""

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        return func(nnlayers.get_current_context(), *args, **kwargs)

    call.__signature__ = inspect.signature(functools.partial(func, None))  # type: ignore[attr-defined]
    return call
