"""Intermediate values and gradients that no plan has stored, and that are computed when read."""

from __future__ import annotations

import contextvars
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from nnlayers.graph.deferred import LOCK
from nnlayers.graph.memory import HOST
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import Node
from nnlayers.graph.spec import DType
from nnlayers.graph.storage import Storage, nbytes_of
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Keep, Options
from nnlayers.runtime.runner import Runner


class Recipe:
    """Some calls that have yet to run, and copies of their inputs.

    It holds nothing of the user's graph, so that the graph's storages can hold it with no cycle.
    """

    def __init__(self, nodes: Sequence[Node], root: Variable) -> None:
        slots: dict[Storage, int] = {}
        numbers: dict[Variable, int] = {}
        #: Each slot's storage: a copy of an input, or the size and type of a result.
        self._storages: list[Storage | tuple[int, DType]] = []
        self._variables: list[tuple[int, tuple[int, ...], bool]] = []

        def number(x: Variable, is_result: bool) -> int:
            if x not in numbers:
                storage = x._data._storage
                if storage not in slots:
                    slots[storage] = len(slots)
                    own = (storage.size, storage.dtype) if is_result else storage.duplicate()
                    self._storages.append(own)
                numbers[x] = len(numbers)
                self._variables.append((slots[storage], x.shape, x.need_grad))
            return numbers[x]

        self._calls = [
            (
                node._prepared,
                node._input_count,
                [number(x, is_result=False) for x in node._sources],
                [number(y, is_result=True) for y in node._all_results()],
            )
            for node in nodes
        ]
        self._root = numbers[root]

    @property
    def nbytes(self) -> int:
        return nbytes_of([own for own in self._storages if isinstance(own, Storage)])

    def run(self, backward: bool) -> list[list[Variable]]:
        """The results of each call, in a private graph that keeps them all."""
        storages = [
            own.duplicate() if isinstance(own, Storage) else Storage(*own) for own in self._storages
        ]
        variables = []
        for slot, shape, need_grad in self._variables:
            variables.append(Variable._on(NdArray._on(storages[slot], shape)))
            variables[-1]._need_grad = need_grad
        nodes = []
        for prepared, input_count, sources, results in self._calls:
            assert prepared is not None
            operands = tuple(variables[i] for i in sources)
            node = Node(prepared.call, prepared.function, operands, prepared.writes, input_count)
            node._key = prepared.key
            node._adopt(variables[i] for i in results)
            nodes.append(node)
        options = Options(forward=Keep.ALL, backward=Keep.ALL if backward else None)
        job = Job((variables[self._root],), options, nodes=nodes)
        # The modes around a read have nothing to do with the calls.
        contextvars.Context().run(Runner().run, job)
        return [node._all_results() for node in nodes]


#: The position of a call, and that of one of its results.
Place = tuple[int, int]


class OnDemand:
    """Brings a recipe's results, or their gradients. It tells `note_read` which are wanted."""

    def __init__(self, recipe: Recipe, gradients: bool, note_read: Callable[[int], None]) -> None:
        self._recipe, self._gradients, self._note_read = recipe, gradients, note_read
        self._places: weakref.WeakKeyDictionary[Storage, Place] = weakref.WeakKeyDictionary()
        self._values: weakref.WeakKeyDictionary[Storage, Storage] = weakref.WeakKeyDictionary()
        _unchecked.append(weakref.ref(self))

    def promise(self, storage: Storage, place: Place, dtype: DType, time: int) -> None:
        """`storage`, which has no array, counts as written at `time`."""
        self._places[storage] = place
        storage.expect(self, dtype, time)

    def settle(self, storage: Storage) -> None:
        with LOCK:
            if storage.awaited is not self:
                return
            if storage not in self._values:
                self._compute()
            values = HOST.allocate(storage.size, storage.dtype)
            values[...] = self._values.pop(storage).read(HOST)
            storage.copies, storage.current, storage.awaited = {HOST: values}, (HOST,), None
            self._note_read(self._places.pop(storage)[0])

    def cancel(self, storage: Storage) -> None:
        with LOCK:
            storage.awaited = None
            self._places.pop(storage, None)
            self._values.pop(storage, None)

    def settle_if_smaller(self) -> None:
        """Bring all that is still awaited, if that takes less memory than the recipe does."""
        storages = list(self._places)
        if nbytes_of(storages) < self._recipe.nbytes:
            for storage in storages:
                self.settle(storage)

    def _compute(self) -> None:
        results = self._recipe.run(self._gradients)
        for storage, (call, position) in self._places.items():
            y = results[call][position]
            self._values[storage] = (y.grad if self._gradients else y._data)._storage


#: So many of the newest are not checked yet, since the loop may still hold their graphs.
_GRACE = 8
_unchecked: deque[weakref.ref[OnDemand]] = deque()


def settle_outlived() -> None:
    """An array that the program keeps without its graph must not keep a copy of all the weights."""
    while len(_unchecked) > _GRACE:
        if (work := _unchecked.popleft()()) is not None:
            work.settle_if_smaller()
