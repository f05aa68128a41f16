"""The `cpu` extension. Importing it registers every subclass."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from nnlayers.cpu import (  # noqa: F401
    attention,
    convolutions,
    depthwise,
    generated,
    library,
    matmul,
    pooling,
    recurrences,
    rows,
    sample_gradients,
    winning_rows,
    winograd,
)
from nnlayers.cpu.kernel import Native
from nnlayers.cpu.launches import POOL, LaunchList
from nnlayers.cpu.machine import instruction_set
from nnlayers.cpu.pooled_gradients import skip_zeros
from nnlayers.cpu.random_bits import draw_apart
from nnlayers.cpu.stored import read_as_stored
from nnlayers.graph.context import Context
from nnlayers.graph.extension import Extension, Task
from nnlayers.graph.function import Function
from nnlayers.plan.ops import Graph


class CpuExtension(Extension):
    name = "cpu"
    chain = ("cpu", "numpy")
    generates_kernels = True
    waits_for_repeats = True

    def check(self, context: Context) -> None:
        instruction_set()

    def rewrite(self, graph: Graph) -> Graph:
        return read_as_stored(skip_zeros(draw_apart(graph)))

    def build(self, functions: Sequence[Function]) -> None:
        units = [unit for f in functions if isinstance(f, Native) for unit in f.units()]
        if units:
            library.load([*units, POOL])

    def sources(self, function: Function) -> list[str]:
        return [unit.body for unit in function.units()] if isinstance(function, Native) else []

    def run(self, tasks: Sequence[Task], context: Context) -> None:
        self.record(tasks, context)()

    def record(self, tasks: Sequence[Task], context: Context) -> Callable[[], None]:
        parts: list[Callable[[], None]] = []
        for native, group in itertools.groupby(tasks, key=_is_native):
            if native:
                parts.append(LaunchList(_launches(task.run) for task in group))
            else:
                parts.append(functools.partial(super().run, list(group), context))
        return parts[0] if len(parts) == 1 else functools.partial(_run_all, parts)


def _is_native(task: Task) -> bool:
    """A task is a Function's `forward` with its arrays, and a user's may be Python."""
    forward = getattr(task.run, "func", None)
    return getattr(forward, "__func__", None) is Native.forward


def _launches(call: Any) -> Any:
    return call.func.__self__.launches(*call.args)


def _run_all(parts: Sequence[Callable[[], None]]) -> None:
    for part in parts:
        part()
