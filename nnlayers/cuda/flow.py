"""Flow: a graph of GPU tasks that runs, any number of times, as one CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnlayers.cuda import device
from nnlayers.graph.context import CONTEXT, Context
from nnlayers.graph.extension import Task


class Flow:
    def __init__(self, context: Context | None = None) -> None:
        self._context = context or CONTEXT.get()
        self._tasks: Sequence[Task] = ()

    @classmethod
    def _of(cls, tasks: Sequence[Task], context: Context) -> Flow:
        flow = cls(context)
        flow._tasks = tasks
        return flow

    def _instantiate(self) -> Callable[[], None]:
        return device.gpu_of(self._context).capture(self._tasks)
