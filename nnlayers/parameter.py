"""Named parameters, kept in nested scopes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nnlayers.graph.context import CONTEXT, NO_GRAD, Mode
from nnlayers.graph.edits import next_serial
from nnlayers.graph.spec import as_shape
from nnlayers.graph.variable import Variable

__all__ = [
    "clear_parameters",
    "get_current_parameter_scope",
    "get_parameter",
    "get_parameter_or_create",
    "get_parameters",
    "parameter_scope",
    "pop_parameter",
    "set_parameter",
]

R = TypeVar("R")
#: Maps a name to a Variable, or to a nested scope.
Scope: TypeAlias = dict[str, Any]
Initializer: TypeAlias = Callable[[Any], Any] | np.ndarray | None

_SCOPE: Mode[Scope] = Mode("parameter_scope", OrderedDict())


class _Replacements:
    """`count` changes when a name loses its Variable, so that compiled functions trace again."""

    count = 0

    def note(self) -> None:
        self.count = next_serial()


replacements = _Replacements()


class ParameterName(str):
    """The `name` that a parameter is made with. Unlike a user's, it marks no network input."""


def get_current_parameter_scope() -> Scope:
    """The dictionary in which names are now looked up."""
    return _SCOPE.get()


def _descend(scope: Scope, names: Iterable[str]) -> Scope:
    for name in names:
        scope = scope[name] if name in scope else scope.setdefault(name, OrderedDict())
        if not isinstance(scope, dict):
            raise ValueError(f"{name!r} is a parameter, so it cannot also be a scope")
    return scope


@contextmanager
def parameter_scope(name: str, scope: Scope | None = None) -> Iterator[Scope]:
    """Inside the `with` block, names are relative to `name`, in `scope` or the current scope."""
    inner = _descend(_SCOPE.get() if scope is None else scope, filter(None, name.split("/")))
    with _SCOPE.scope(inner):
        yield inner


def call_in_scope(name: str, layer: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """As calling `layer` inside `parameter_scope(name)`, but quick enough for every layer."""
    inner = _descend(_SCOPE.get(), filter(None, name.split("/")))
    return _SCOPE.call(inner, layer, *args, **kwargs)


def _locate(key: str) -> tuple[Scope, str]:
    scope = _SCOPE.get()
    if "/" not in key:
        return scope, key
    *path, name = key.strip("/").split("/")
    for step in path:
        found = scope.get(step)
        scope = found if isinstance(found, dict) else {}
    return scope, name


def get_parameter(key: str) -> Variable | None:
    """The parameter at `key` in the current scope, or None."""
    scope, name = _locate(key)
    found = scope.get(name)
    return found if isinstance(found, Variable) else None


def pop_parameter(key: str) -> Variable | None:
    """Remove the parameter at `key` from the current scope and return it, or None."""
    found = get_parameter(key)
    if found is not None:
        scope, name = _locate(key)
        del scope[name]
        replacements.note()
    return found


def set_parameter(key: str, param: Variable) -> None:
    """Put `param` at `key` in the current scope."""
    *path, name = key.strip("/").split("/")
    scope = _descend(_SCOPE.get(), [step for step in path if step])
    if isinstance(scope.get(name), dict) and scope[name]:
        raise ValueError(f"{key!r} is a scope, so it cannot also be a parameter")
    if scope.get(name, param) is not param:
        replacements.note()
    scope[name] = param


def _created(name: str, shape: Any, initializer: Initializer, need_grad: bool) -> Variable:
    if shape is None:
        if initializer is None or callable(initializer):
            raise ValueError(f"parameter {name!r} does not exist, and no shape is given")
        shape = np.shape(initializer)
    parameter = Variable(shape, need_grad)
    parameter.name = ParameterName(name.strip("/").rpartition("/")[2])
    if initializer is not None:
        values = np.asarray(initializer(parameter.shape) if callable(initializer) else initializer)
        if values.shape != parameter.shape:
            raise ValueError(
                f"parameter {name!r} has shape {parameter.shape}, but its initializer gives "
                f"{values.shape}"
            )
        exact = values.dtype.kind in "iu" and not need_grad
        parameter.d = values if exact else values.astype(CONTEXT.get().wide_dtype)
    return parameter


def get_parameter_or_create(
    name: str,
    shape: Any = None,
    initializer: Initializer = None,
    need_grad: bool = True,
    as_need_grad: bool | None = None,
) -> Variable:
    """The parameter `name` in the current scope, made from `initializer` if it is new.

    An array as `initializer` makes `shape` optional.
    `as_need_grad` applies to this use alone: the stored parameter keeps `need_grad`.
    """
    parameter = get_parameter(name)
    if parameter is None:
        parameter = _created(name, shape, initializer, need_grad)
        set_parameter(name, parameter)
    elif shape is not None and parameter.shape != as_shape(shape):
        raise ValueError(
            f"parameter {name!r} already has shape {parameter.shape}, not {as_shape(shape)}: give "
            "each layer a name or a parameter_scope of its own"
        )
    elif parameter._need_grad is not need_grad:
        parameter.need_grad = need_grad
    use_grad = (need_grad if as_need_grad is None else as_need_grad) and not NO_GRAD.get()
    if use_grad == need_grad:
        return parameter
    return parameter.get_unlinked_variable(use_grad).apply(name=parameter.name)


def get_parameters(
    params: Scope | None = None, path: str = "", grad_only: bool = True
) -> OrderedDict[str, Variable]:
    """The parameters under the current scope by relative name, depth first in creation order."""
    found: OrderedDict[str, Variable] = OrderedDict()
    for name, entry in (_SCOPE.get() if params is None else params).items():
        key = f"{path}/{name}" if path else name
        if isinstance(entry, dict):
            found.update(get_parameters(entry, key, grad_only))
        elif entry.need_grad or not grad_only:
            found[key] = entry
    return found


def clear_parameters() -> None:
    """Remove every parameter under the current scope."""
    _SCOPE.get().clear()
    replacements.note()
