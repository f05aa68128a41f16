"""Choosing among a library's algorithms by timing them, once for each GPU and problem."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence

import numpy as np

from nnlayers.cuda.device import Gpu
from nnlayers.graph.context import NO_DEVICE, Context
from nnlayers.graph.spec import Array, DType, Spec
from nnlayers.plan.family import MEMBER
from nnlayers.plan.stage import Ref, Stage
from nnlayers.runtime import cache

#: Takes the addresses of the operands, and of the workspace last.
Run = Callable[[Sequence[int]], None]
#: Prepares the algorithm at an index: how to run it and its workspace's bytes, or None.
Candidate = Callable[[int], tuple[Run, int] | None]

_RUNS_PER_TIMING = 2
# A later algorithm must win by this much, so that noise does not decide.
_MARGIN = 0.98
_PATTERN_ELEMENTS = 1 << 16


def may_tune(context: Context) -> bool:
    """Whether the plan being made may time candidates, or compile kernels for its shapes alone.

    If not, take what needs neither, such as a library's first choice. The answer is no under
    `deterministic`, for a job's first run, and for the further shapes of a family. A plan that was
    told no is made again once its shape has proved to recur, so ask last, and only where the answer
    matters. Ask in `accepts` or `setup`: it is the same throughout one plan.
    """
    if context.deterministic or context.device_id == NO_DEVICE:
        return False
    member = MEMBER.get()
    return member is None or member.may_tune()


def fastest(gpu: Gpu, count: int, candidate: Candidate, operands: Sequence[Spec], *key: str) -> int:
    """The index of the fastest of `count` candidates. `key` names the problem in the cache.

    It is -1 if none works, or if no memory is left to time them in.
    """

    def measure() -> bytes:
        arrays = [_noise(gpu, spec) for spec in operands]
        best, best_seconds = -1, float("inf")
        for index in range(count):
            prepared = candidate(index)
            if prepared is not None:
                seconds = _seconds(gpu, *prepared, [gpu.address(array) for array in arrays])
                if seconds < best_seconds * _MARGIN:
                    best, best_seconds = index, seconds
        del arrays
        gpu.release_unused()
        return json.dumps(best).encode()

    try:
        return int(json.loads(cache.cached(measure, gpu.model, str(count), *key)))
    except MemoryError:
        return -1


def seconds_of_stages(gpu: Gpu, stages: Sequence[Stage]) -> float:
    """The time of stages that are set up, on arrays of their own."""
    buffers = dict.fromkeys(ref.buffer for s in stages for ref in s.inputs + s.outputs)
    flats = {buffer: _noise(gpu, Spec((buffer.size,), buffer.dtype)) for buffer in buffers}

    def arrays(refs: Sequence[Ref]) -> tuple[Array, ...]:
        return tuple(
            gpu.view(flats[r.buffer], r.offset * r.buffer.dtype.itemsize, r.spec) for r in refs
        )

    calls = [(s.function.forward, arrays(s.inputs), arrays(s.outputs)) for s in stages]

    def run(_: Sequence[int]) -> None:
        for forward, *operands in calls:
            forward(*operands)

    with gpu.current():
        return min(_seconds(gpu, run, 0, []) for _ in range(2))


def _seconds(gpu: Gpu, run: Run, workspace_bytes: int, addresses: list[int]) -> float:
    workspace = gpu.allocate(max(workspace_bytes, 1), np.dtype(np.uint8))

    def repeat() -> None:
        for _ in range(_RUNS_PER_TIMING):
            run([*addresses, gpu.address(workspace)])

    run([*addresses, gpu.address(workspace)])
    return gpu.timed(repeat) / _RUNS_PER_TIMING


@functools.cache
def _pattern(dtype: DType) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, _PATTERN_ELEMENTS).astype(dtype)


def _noise(gpu: Gpu, spec: Spec) -> Array:
    """Room for `spec`, filled with random values, since zeros run faster than real data."""
    size = 1 + sum((n - 1) * step for n, step in zip(spec.shape, spec.strides, strict=True))
    array = gpu.allocate(size, spec.dtype)
    filled = min(size, _PATTERN_ELEMENTS)
    gpu.upload(array[:filled], _pattern(spec.dtype)[:filled])
    while filled < size:
        more = min(filled, size - filled)
        gpu.copy(gpu.address(array[filled:]), gpu.address(array), more * spec.dtype.itemsize)
        filled += more
    return array
