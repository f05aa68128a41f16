"""Contexts, which choose the extension and compute type, and the other building modes."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

import ml_dtypes
import numpy as np

from nnlayers.graph.extension import load_extension
from nnlayers.graph.memory import Memory
from nnlayers.graph.spec import DType

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

COMPUTE_TYPES: dict[str, DType] = {
    "float": np.dtype(np.float32),
    "tf32": np.dtype(np.float32),
    "half": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "double": np.dtype(np.float64),
}
#: The `device_id` under which kernels are only written down, and never run.
NO_DEVICE = "none"


class Context:
    """An extension, a device and a compute type. `get_extension_context` makes a checked one.

    `backend` is nnabla's list of "extension:type" strings, of which the first counts.
    """

    def __init__(
        self,
        backend: Sequence[str] | None = None,
        array_class: str = "",
        device_id: str | int = "0",
        *,
        fallback: bool = True,
        deterministic: bool = False,
        winograd: bool = True,
    ) -> None:
        self.extension, _, type_config = (backend[0] if backend else "cpu").partition(":")
        self.type_config = type_config or "float"
        if self.type_config not in COMPUTE_TYPES:
            raise ValueError(
                f"unknown type_config {type_config!r}: choose from {', '.join(COMPUTE_TYPES)}"
            )
        self.array_class = array_class
        self.device_id = str(device_id)
        self.fallback = fallback
        self.deterministic = deterministic
        self.winograd = winograd
        #: The type of the values that functions return.
        self.dtype = COMPUTE_TYPES[self.type_config]
        #: The type of arithmetic, sums, parameters and solver state: never under 32 bits.
        self.wide_dtype = self.dtype if self.dtype.itemsize >= 4 else np.dtype(np.float32)

    def _key(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Context) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash((self.extension, self.type_config))

    def __repr__(self) -> str:
        return f"Context({self.extension}:{self.type_config}, device_id={self.device_id})"

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    @property
    def backend(self) -> list[str]:
        return [f"{name}:{self.type_config}" for name in load_extension(self.extension).chain]

    @property
    def memory(self) -> Memory:
        return load_extension(self.extension).memory(self)

    def replace(
        self,
        *,
        extension: str | None = None,
        type_config: str | None = None,
        device_id: str | int | None = None,
        **options: bool,
    ) -> Context:
        """A context like this one but for the given fields."""
        backend = f"{extension or self.extension}:{type_config or self.type_config}"
        kept = {name: getattr(self, name) for name in ("fallback", "deterministic", "winograd")}
        device = self.device_id if device_id is None else device_id
        return Context([backend], self.array_class, device, **(kept | options))

    def widened(self) -> Context:
        """This context, with float32 in place of a 16-bit type."""
        return self if self.dtype == self.wide_dtype else self.replace(type_config="float")


class Mode(Generic[T]):
    """A setting that each thread can change for itself. The main thread sets the default."""

    def __init__(self, name: str, default: T) -> None:
        self._local: ContextVar[T] = ContextVar(name)
        self.set_default(default)

    def set(self, value: T) -> None:
        self._local.set(value)
        if threading.current_thread() is threading.main_thread():
            self.set_default(value)

    def set_default(self, value: T) -> None:
        """For every thread that has set no value of its own."""
        self._default = value
        # Not a method, since building a node reads several modes.
        self.get: Callable[[], T] = functools.partial(self._local.get, value)

    def call(self, value: T, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """As calling `function` inside `scope`, which costs several times as much."""
        token = self._local.set(value)
        try:
            return function(*args, **kwargs)
        finally:
            self._local.reset(token)

    @contextmanager
    def scope(self, value: T) -> Iterator[None]:
        token = self._local.set(value)
        try:
            yield
        finally:
            self._local.reset(token)


CONTEXT = Mode("context", Context())
AUTO_FORWARD = Mode("auto_forward", False)
NO_GRAD = Mode("no_grad", False)
RECOMPUTE = Mode("recompute", False)
DEBUG_NANS = Mode("debug_nans", False)


def _checked(ctx: Context) -> Context:
    if not isinstance(ctx, Context):
        raise TypeError(f"ctx must come from get_extension_context, got {ctx!r}")
    return ctx


def get_current_context() -> Context:
    """The context under which new functions are built."""
    return CONTEXT.get()


def set_default_context(ctx: Context) -> None:
    """Build functions under `ctx` from now on."""
    CONTEXT.set(_checked(ctx))


def context_scope(ctx: Context) -> AbstractContextManager[None]:
    """Build the functions inside the `with` block under `ctx`."""
    return CONTEXT.scope(_checked(ctx))


def widened() -> AbstractContextManager[None]:
    """Inside the `with` block, results keep float32 even under a 16-bit context."""
    return CONTEXT.scope(CONTEXT.get().widened())


def auto_forward(auto: bool = True) -> AbstractContextManager[None]:
    """Inside the `with` block, each function's result has its values with no `forward`."""
    return AUTO_FORWARD.scope(auto)


def set_auto_forward(auto: bool) -> None:
    """From now on, give each result its values without a call of `forward`, or don't."""
    AUTO_FORWARD.set(auto)


def get_auto_forward() -> bool:
    """Whether functions are computed as they are called."""
    return AUTO_FORWARD.get()


def no_grad(no_grad_: bool = True) -> AbstractContextManager[None]:
    """Parameters that are used inside the `with` block get no gradient from that use.

    Under `auto_forward`, its results are leaves, so no gradient passes through it at all.
    """
    return NO_GRAD.scope(no_grad_)


def recompute(recompute_: bool = True) -> AbstractContextManager[None]:
    """Results built inside the `with` block are dropped after forward, and redone in backward."""
    return RECOMPUTE.scope(recompute_)


def recompute_fn(recompute_: bool = True) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator that runs each call of a function inside `recompute`."""
    return RECOMPUTE.scope(recompute_)


def set_global_recompute(recompute: bool) -> None:
    """Set `recompute` on every result built from now on."""
    RECOMPUTE.set(recompute)
