"""Executable: the plan of a layer's graph, which runs on whatever addresses each call brings."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnlayers import forks
from nnlayers.cpu.kernel import Native
from nnlayers.cpu.launches import LaunchList
from nnlayers.graph.extension import Task, load_extension
from nnlayers.graph.memory import HOST
from nnlayers.graph.spec import ALIGNMENT, Array, Spec
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.stage import Ref, Stage
from nnlayers.pytorch.layer_graph import LayerGraph
from nnlayers.runtime.plans import make_plan
from nnlayers.runtime.recent import Recent

#: The address of each input and output, then of the workspace, and last a zero, which is the base
#: of what stays in place.
Bases = Sequence[int]
Step = Callable[[Bases], None]

_WORKSPACE, _FIXED = -2, -1
#: A made-up address, at which launches are recorded and never run.
_PROBE = 1 << 40
#: Each of a model's layers brings other addresses.
_KEPT_ADDRESSES = 64


class Executable:
    """It owns no memory that a call writes, so calls on different streams may overlap.

    `offsets` are the inputs' addresses modulo `ALIGNMENT`. Outputs must be aligned on a GPU.
    """

    def __init__(self, graph: LayerGraph, offsets: Sequence[int]) -> None:
        leaves, trace = graph.instantiate(offsets)
        roots = trace.job.roots
        self._plan = plan = make_plan(trace, True)
        self._memory: Any = graph.context.memory
        for stage in plan.stages:
            if stage.memory is not self._memory or stage.is_collective:
                place = "other ranks" if stage.is_collective else f"{stage.memory.name} memory"
                raise NotImplementedError(
                    f"{graph.name} calls {stage.function.name}, which needs {place}, but "
                    f"nn.to_torch runs a layer in {self._memory.name} memory alone"
                )

        starts = [-offset for offset in offsets] + [0] * len(roots)
        places = {x._data._storage: (i, starts[i]) for i, x in enumerate(leaves + roots)}
        #: For each slot, the position of its base and its distance from that.
        self._places = [places[storage] for storage in trace.slots]
        self._constants = [self._uploaded(storage.read(HOST)) for storage in plan.constants]
        self._places += [(_FIXED, self._memory.address(array)) for array in self._constants]

        # Two sets of bases that tell, by how far a word moves, which base it belongs to.
        count = len(places) + 1
        self._probes = [[_PROBE] * count + [0], [_PROBE * (i + 2) for i in range(count)] + [0]]
        self._arena_bytes = self._used_bytes = plan.allocation.sizes.get(self._memory, 0)
        self._steps: list[Step] = []
        for native, group in itertools.groupby(plan.stages, key=_is_native):
            stages = list(group)
            if native:
                self._steps.append(self._launch_list(stages))
            else:
                self._steps += itertools.chain(*map(self._steps_of, stages))
        self._lock = forks.lock()
        #: Whether a GPU may record it.
        self.can_replay = bool(self._steps) and not any(s.function.waits for s in plan.stages)
        #: What each call must provide: the results, and then any workspace, with room to align it.
        self.buffers = [Spec(y.shape, y.dtype) for y in graph.results]
        if self._used_bytes:
            self.buffers.append(Spec((self._used_bytes + ALIGNMENT,), np.uint8))

    def run(self, addresses: Sequence[int]) -> None:
        """`addresses` are those of the inputs and the `buffers`. A GPU must be current."""
        bases = [*addresses, 0]
        if self._used_bytes:
            bases[_WORKSPACE] += -bases[_WORKSPACE] % ALIGNMENT
        if counters := self._used_bytes - self._arena_bytes:
            self._memory.memset(bases[_WORKSPACE] + self._arena_bytes, 0, counters)
        with self._lock:
            for step in self._steps:
                step(bases)

    def _uploaded(self, values: np.ndarray) -> Array:
        array = self._memory.allocate(values.size, values.dtype)
        self._memory.upload(array, values)
        return array

    def _arrays(self, stage: Stage, bases: Bases) -> list[tuple[Array, ...]]:
        sides = (stage.inputs, stage.outputs)
        return [tuple(self._array(ref, bases) for ref in refs) for refs in sides]

    def _place(self, ref: Ref) -> tuple[int, int]:
        """The position of its buffer's base, and the buffer's distance from that."""
        if ref.buffer.slot is None:
            return _WORKSPACE, self._plan.allocation.offsets[ref.buffer]
        return self._places[ref.buffer.slot]

    def _array(self, ref: Ref, bases: Bases) -> Array:
        buffer, (base, distance) = ref.buffer, self._place(ref)
        flat = self._bytes_at(bases[base] + distance, buffer.nbytes)
        return self._memory.view(flat, ref.offset * buffer.dtype.itemsize, ref.spec)

    def _bytes_at(self, address: int, nbytes: int) -> Array:
        address = address or ALIGNMENT  # An empty tensor has none.
        cupy = getattr(self._memory, "_cupy", None)
        if cupy is None:
            return np.asarray((ctypes.c_uint8 * nbytes).from_address(address))
        block = cupy.cuda.UnownedMemory(address, nbytes, None, self._memory.dlpack_device[1])
        return cupy.ndarray((nbytes,), np.uint8, cupy.cuda.MemoryPointer(block, 0))

    def _steps_of(self, stage: Stage) -> list[Step]:
        if isinstance(stage.function, KernelCall) and self._memory is not HOST:
            return self._launches(stage)
        return [self._forward(stage)]

    def _forward(self, stage: Stage) -> Step:
        """Making the arrays costs more than a launch, and a training loop's addresses repeat."""
        used = sorted({self._place(ref)[0] for ref in stage.inputs + stage.outputs})
        run, context = load_extension(stage.extension).run, stage.function.context
        tasks: Recent[list[Task]] = Recent(_KEPT_ADDRESSES)

        def step(bases: Bases) -> None:
            def make() -> list[Task]:
                return [
                    Task(functools.partial(stage.function.forward, *self._arrays(stage, bases)), ())
                ]

            run(tasks.get(tuple(map(bases.__getitem__, used)), make), context)

        return step

    def _launch_list(self, stages: Sequence[Stage]) -> Step:
        """CPU kernels, as one call of the thread pool."""

        def list_at(bases: Bases) -> LaunchList:
            natives: list[Any] = [stage.function for stage in stages]
            arrays = [self._arrays(stage, bases) for stage in stages]
            return LaunchList(f.launches(*own) for f, own in zip(natives, arrays, strict=True))

        lists = list(map(list_at, self._probes))
        tables = (np.frombuffer(each._pointers, np.uint64) for each in lists)
        return _relocating(lists[0], *tables)

    def _launches(self, stage: Stage) -> list[Step]:
        """Generated GPU kernels. Their counters move to the workspace, which each call clears."""
        function: Any = stage.function
        start, counters = self._used_bytes, Spec(function._counters.shape, function._counters.dtype)
        self._used_bytes += counters.nbytes

        def record(bases: Bases) -> list[tuple[Any, ...]]:
            flat = self._bytes_at(bases[_WORKSPACE] + start, counters.nbytes)
            recorded: list[tuple[Any, ...]] = []
            recorder = function._copy()
            recorder._counters = self._memory.view(flat, 0, counters)
            recorder._launches = [
                launch._replace(kernel=lambda *words, k=launch.kernel: recorded.append((k, *words)))
                for launch in function._launches
            ]
            recorder.forward(*self._arrays(stage, bases))
            return recorded

        return [
            _relocating(functools.partial(*first), _words(first[1]), _words(second[1]))
            for first, second in zip(*map(record, self._probes), strict=True)
        ]


def _is_native(stage: Stage) -> bool:
    """A user's subclass of a CPU kernel may have a `forward` in Python."""
    return getattr(stage.function.forward, "__func__", None) is Native.forward


def _words(argument: np.ndarray) -> np.ndarray:
    return argument.view(np.uint64).reshape(-1)


def _relocating(launch: Callable[[], None], words: np.ndarray, moved: np.ndarray) -> Step:
    """`launch` reads `words`, which are for the first probe. `moved` are for the second."""
    addresses, table = [], words.data
    for i, (word, other) in enumerate(zip(words.tolist(), moved.tolist(), strict=True)):
        steps, rest = divmod(other - word, _PROBE)
        assert not rest, "a launch has a word that is neither an address nor a constant"
        if steps:
            addresses.append((i, steps - 1, word - _PROBE))

    def step(bases: Bases) -> None:
        for i, base, distance in addresses:
            table[i] = bases[base] + distance
        launch()

    return step
