"""Tasks recorded as one CUDA graph, in which the longest chain has priority over the rest."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from nnlayers.graph.extension import Task

_URGENT, _ORDINARY = -1, 0


def slack(tasks: Sequence[Task]) -> list[int]:
    """For each task, by how many tasks the longest chain through it falls short of the longest."""
    depths: list[int] = []
    for task in tasks:
        depths.append(1 + max((depths[i] for i in task.after), default=0))
    heights = [0] * len(tasks)
    for position in reversed(range(len(tasks))):
        for i in tasks[position].after:
            heights[i] = max(heights[i], heights[position] + 1)
    longest = max(depths, default=0)
    return [longest - depth - height for depth, height in zip(depths, heights, strict=True)]


def staggered(tasks: Sequence[Task]) -> list[Task]:
    """Of two compute-bound tasks that become ready together, the one with more slack waits.

    So a convolution's weight gradient runs beside the stages after its input's gradient, which are
    bound by memory.
    """
    spare, result = slack(tasks), list(tasks)
    for i, j in itertools.pairwise(k for k, task in enumerate(tasks) if task.compute_bound):
        if max(tasks[j].after, default=None) in tasks[i].after and spare[j] > spare[i]:
            result[j] = tasks[j]._replace(after=(*tasks[j].after, i))
    return result


class CudaGraph:
    """Make it and launch it while its GPU is current."""

    def __init__(self, cupy: Any, tasks: Sequence[Task]) -> None:
        from cuda.bindings import driver

        self._runtime = runtime = cupy.cuda.runtime
        origin = cupy.cuda.Stream(non_blocking=True)
        runtime.streamBeginCapture(origin.ptr, runtime.streamCaptureModeRelaxed)
        try:
            _queue(cupy.cuda, tasks, origin)
        finally:
            graph = runtime.streamEndCapture(origin.ptr)
        # CuPy's own graphs ignore their kernels' priorities.
        flags = driver.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
        status, executable = driver.cuGraphInstantiate(driver.CUgraph(graph), flags)
        runtime.graphDestroy(graph)
        if status:
            raise RuntimeError(f"CUDA could not build the step's graph: {status.name}")
        self._executable = int(executable)
        weakref.finalize(self, runtime.graphExecDestroy, self._executable).atexit = False

    def launch(self, stream: int) -> None:
        self._runtime.graphLaunch(self._executable, stream)


def _queue(cuda: Any, tasks: Sequence[Task], origin: Any) -> None:
    """A task continues the stream of one that it follows, or else starts a new stream."""
    priorities = [_ORDINARY if spare else _URGENT for spare in slack(tasks)]
    start = origin.record(cuda.Event(disable_timing=True))
    finished: list[Any] = []
    tails: dict[int, Any] = {}
    try:
        for position, (task, priority) in enumerate(zip(tasks, priorities, strict=True)):
            alike = (i for i in task.after if i in tails and priorities[i] == priority)
            previous = max(alike, default=-1)
            stream = tails.pop(previous, None) or cuda.Stream(non_blocking=True, priority=priority)
            tails[position] = stream
            others = [finished[i] for i in task.after if i != previous]
            for event in others if task.after else [start]:
                stream.wait_event(event)
            with stream:
                task.run()
            finished.append(stream.record(cuda.Event(disable_timing=True)))
    finally:
        for stream in tails.values():
            origin.wait_event(stream.record(cuda.Event(disable_timing=True)))
