"""Callbacks that run around every function and every parameter's update, once they are set."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Hooks:
    """Callbacks by key, in the order in which they were set."""

    def __init__(self) -> None:
        self.by_key: dict[str, Callable[..., object]] = {}

    def set(self, key: str, hook: Callable[..., object]) -> None:
        if not callable(hook):
            raise TypeError(f"the hook for {key!r} must be callable, got {hook!r}")
        self.by_key[key] = hook

    def unset(self, key: str) -> None:
        self.by_key.pop(key, None)

    def before(self, hook: Callable[..., object] | None) -> Callable[..., object] | None:
        """These callbacks and then `hook`, as one; None if there are none."""
        return _chained([*self.by_key.values(), hook]) if self.by_key else hook

    def after(self, hook: Callable[..., object] | None) -> Callable[..., object] | None:
        """`hook` and then these callbacks."""
        return _chained([hook, *self.by_key.values()]) if self.by_key else hook


def _chained(hooks: list[Callable[..., object] | None]) -> Callable[..., None]:
    def call(*args: Any) -> None:
        for hook in filter(None, hooks):
            hook(*args)

    return call


FUNCTION_PRE, FUNCTION_POST, SOLVER_PRE, SOLVER_POST = Hooks(), Hooks(), Hooks(), Hooks()


def set_function_pre_hook(key: str, function_pre_hook: Callable[[Any], object]) -> None:
    """Call the hook with each node, before `forward` or `backward` runs that node."""
    FUNCTION_PRE.set(key, function_pre_hook)


def set_function_post_hook(key: str, function_post_hook: Callable[[Any], object]) -> None:
    """Call the hook with each node, after `forward` or `backward` has run that node."""
    FUNCTION_POST.set(key, function_post_hook)


def set_solver_pre_hook(key: str, solver_pre_hook: Callable[[], object]) -> None:
    """Call the hook once per parameter, before a solver's method runs."""
    SOLVER_PRE.set(key, solver_pre_hook)


def set_solver_post_hook(key: str, solver_post_hook: Callable[[], object]) -> None:
    """Call the hook once per parameter, after a solver's method has run."""
    SOLVER_POST.set(key, solver_post_hook)


unset_function_pre_hook, unset_function_post_hook = FUNCTION_PRE.unset, FUNCTION_POST.unset
unset_solver_pre_hook, unset_solver_post_hook = SOLVER_PRE.unset, SOLVER_POST.unset
