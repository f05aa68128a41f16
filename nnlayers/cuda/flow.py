"""Flow: a graph of GPU tasks that runs, any number of times, as one CUDA graph."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from nnlayers.cuda import device, ranges
from nnlayers.cuda.kernel import Kernel, launch_size
from nnlayers.graph.context import CONTEXT, Context
from nnlayers.graph.extension import Task
from nnlayers.graph.spec import Array


class FlowTask:
    """One task of a Flow. Tasks that are not ordered may run at the same time."""

    def __init__(self, owner: _Tasks, position: int) -> None:
        self._owner, self._position = owner, position

    def precede(self, *others: FlowTask) -> Self:
        """Make each of `others` wait for this task."""
        for other in others:
            other.succeed(self)
        return self

    def succeed(self, *others: FlowTask) -> Self:
        """Make this task wait for each of `others`."""
        if any(other._owner is not self._owner for other in others):
            raise ValueError("only tasks of the same Flow can be ordered")
        self._owner.after[self._position].update(other._position for other in others)
        self._owner.launch = None
        return self


class _Tasks:
    def __init__(self) -> None:
        self.runs: list[Callable[[], object]] = []
        self.names: list[str] = []
        self.after: list[set[int]] = []
        self.launch: Callable[[], None] | None = None

    def in_order(self) -> list[Task]:
        if all(j < i for i, after in enumerate(self.after) for j in after):
            order = list(range(len(self.after)))
        else:
            try:
                order = list(graphlib.TopologicalSorter(dict(enumerate(self.after))).static_order())
            except graphlib.CycleError as error:
                cycle = " -> ".join(f"{self.names[i]} (task {i})" for i in error.args[1])
                raise ValueError(f"the Flow's tasks wait for each other: {cycle}") from None
        place = {task: i for i, task in enumerate(order)}
        return [Task(self.runs[i], tuple(sorted(place[j] for j in self.after[i]))) for i in order]


class Flow:
    """Tasks on CuPy arrays, ordered by `precede` and `succeed`. A slice is a range.

    Adding a task runs nothing. The Flow keeps its arrays alive, and each run sees their values at
    that time. `context`, by default the current one, names the GPU.
    """

    def __init__(self, context: Context | None = None) -> None:
        self._context = context or CONTEXT.get()
        self._gpu = device.gpu_of(self._context)
        self._tasks = _Tasks()

    def copy(self, target: Array, source: Array) -> FlowTask:
        """Copy between contiguous arrays of equal size and dtype. Either may be a NumPy array."""
        if (target.size, target.dtype) != (source.size, source.dtype):
            raise ValueError(
                f"copy: {source.size} {source.dtype} elements do not fit "
                f"{target.size} of {target.dtype}"
            )
        to, origin = (self._start_of(array, "copy") for array in (target, source))
        return self._add("copy", lambda: self._gpu.copy(to, origin, target.nbytes), target, source)

    def memset(self, target: Array, byte: int = 0) -> FlowTask:
        """Set every byte of a contiguous array."""
        if byte not in range(256):
            raise ValueError(f"memset: byte must be from 0 to 255, got {byte!r}")
        ranges.check_on_gpu(self._gpu, "memset", target)
        start = self._start_of(target, "memset")
        return self._add("memset", lambda: self._gpu.memset(start, byte, target.nbytes), target)

    def kernel(self, kernel: Any, *arguments: Any, elements: int | None = None) -> FlowTask:
        """Launch a `Kernel`, or a `cupy.RawKernel` with at least one thread for each of `elements`.

        Numbers among `arguments` must be NumPy scalars of the parameters' types.
        """
        if isinstance(kernel, Kernel) == (elements is not None):
            raise TypeError("kernel: give elements= for a RawKernel; a Kernel has its own size")
        if elements is None:
            return self._add("kernel", functools.partial(kernel, *arguments))
        blocks, threads = launch_size(elements)
        return self._add(
            "kernel", lambda: kernel((blocks,), (threads,), arguments) if blocks else None
        )

    def transform(
        self, formula: Callable[..., Any], *inputs: Array, out: Any, **numbers: Any
    ) -> FlowTask:
        """`out[i] = formula(*inputs[i], **numbers)`. The inputs broadcast to the shape of `out`.

        `formula` is an `@elementwise` one, or a function that could be. If it has several
        results, `out` is a tuple.
        """
        outputs = out if isinstance(out, tuple) else (out,)
        run = ranges.formula_over(self._context, formula, inputs, outputs, numbers)
        return self._add("transform", run)

    def for_each(self, formula: Callable[..., Any], array: Array, **numbers: Any) -> FlowTask:
        """`array[i] = formula(array[i], **numbers)`."""
        return self.transform(formula, array, out=array, **numbers)

    def run(self, times: int = 1) -> None:
        """Run every task `times` times, and wait for the end. An edit records the graph anew."""
        launch = self._recorded()
        for _ in range(times):
            launch()
        self._gpu.synchronize()

    @classmethod
    def _of(cls, tasks: Sequence[Task], context: Context) -> Flow:
        flow = cls(context)
        for task in tasks:
            flow._add("stage", task.run)
            flow._tasks.after[-1].update(task.after)
        return flow

    def _recorded(self) -> Callable[[], None]:
        """Queues one run, and waits for nothing."""
        if self._tasks.launch is None:
            self._tasks.launch = self._gpu.capture(self._tasks.in_order())
        return self._tasks.launch

    def _add(self, name: str, run: Callable[[], object], *arrays: Array) -> FlowTask:
        """`run` is skipped if one of `arrays` is empty, and keeps them alive."""
        tasks = self._tasks
        tasks.runs.append(lambda: run() if all(array.size for array in arrays) else None)
        tasks.names.append(name)
        tasks.after.append(set())
        tasks.launch = None
        return FlowTask(tasks, len(tasks.runs) - 1)

    def _start_of(self, array: Array, task: str) -> int:
        if not array.flags.c_contiguous:
            raise ValueError(f"{task}: the array must be contiguous; transform takes any strides")
        return array.ctypes.data if isinstance(array, np.ndarray) else self._gpu.address(array)
