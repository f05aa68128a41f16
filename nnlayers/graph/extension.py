"""Extensions: the backends that a context can name. They load by name, on first use."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnlayers import forks
from nnlayers.graph.memory import HOST, Memory

if TYPE_CHECKING:
    from nnlayers.graph.context import Context
    from nnlayers.graph.function import Function

_ENTRY_POINT_GROUP = "nnlayers.extensions"
_BUILT_IN = {
    "numpy": "nnlayers.graph.extension:Extension",
    "cpu": "nnlayers.cpu.extension:CpuExtension",
    "cuda": "nnlayers.cuda.extension:CudaExtension",
    "cudnn": "nnlayers.cuda.cudnn.extension:CudnnExtension",
}


class KernelsUnavailable(RuntimeError):
    """An extension cannot build its kernels here, and the reference can do the work instead."""


class Task(NamedTuple):
    run: Callable[[], object]
    after: tuple[int, ...]  # Positions of the earlier tasks that it must wait for.
    compute_bound: bool = False  # Whether it keeps a whole GPU busy.


class Extension:
    """The NumPy reference, and the base class of every other backend."""

    name = "numpy"
    #: The extensions that are asked for a Function's subclass, in order.
    chain: tuple[str, ...] = ("numpy",)
    #: Whether it has a subclass of `KernelCall`, which runs every generated kernel.
    generates_kernels = False
    #: Whether work runs on the reference until it repeats.
    waits_for_repeats = False
    #: Whether independent tasks run at the same time.
    overlaps = False

    def check(self, context: Context) -> None:
        """Raise an error that says what to install, if `context` cannot work here."""

    def memory(self, context: Context) -> Memory:
        return HOST

    def rewrite(self, graph: Any) -> Any:
        """The planner's graph of ops, or one that gives the same results with less work."""
        return graph

    def rewrite_stages(self, stages: Sequence[Any], may_fuse: bool) -> Sequence[Any]:
        """The planner's stages once generated kernels are fused, or others that are faster."""
        return stages

    def build(self, functions: Sequence[Function]) -> None:
        """Compile together the kernels of a plan's `functions`, whose `setup` has run."""

    def sources(self, function: Function) -> list[str]:
        """The text of the kernels of `function`, whose `setup` has run, without shared headers."""
        return []

    def run(self, tasks: Sequence[Task], context: Context) -> None:
        """Run the tasks once, in order."""
        with np.errstate(all="ignore"):  # inf and NaN are values, as in generated code.
            for task in tasks:
                returned: object = task.run()
                if returned is not None:
                    name = getattr(getattr(task.run, "func", None), "__qualname__", "forward")
                    raise TypeError(
                        f"{name} must return nothing, and fill the arrays that it is handed: "
                        "outputs[0][...] = result"
                    )

    def record(self, tasks: Sequence[Task], context: Context) -> Callable[[], None]:
        """A callable that does what `run` does, for tasks that repeat. Runs nothing yet."""
        return functools.partial(self.run, tasks, context)


def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=_ENTRY_POINT_GROUP)}


def list_extensions() -> list[str]:
    """The built-in extensions, and those that other packages declare."""
    return list(_BUILT_IN | _installed())


@functools.cache
def load_extension(name: str) -> Extension:
    with forks.postponed():
        target = _BUILT_IN.get(name) or _installed().get(name)
        extension_class: Any = target and pkgutil.resolve_name(target)
    if extension_class is None:
        raise ValueError(f"unknown extension {name!r}: choose from {', '.join(list_extensions())}")
    extension: Extension = extension_class()
    return extension
