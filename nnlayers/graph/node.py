"""Node: one call of a Function in the graph. Results own their node, never the reverse."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from nnlayers.graph.edits import next_serial
from nnlayers.graph.variable import Variable
from nnlayers.services import services

if TYPE_CHECKING:
    from nnlayers.graph.context import Context
    from nnlayers.graph.function import Function
    from nnlayers.graph.ndarray import NdArray
    from nnlayers.graph.prepared import PreparedCall
    from nnlayers.graph.rewind import Operands
    from nnlayers.graph.storage import Storage

Hook = Callable[["Node"], object]
_NEED_GRAD = attrgetter("need_grad")


class Info(NamedTuple):
    type_name: str
    args: dict[str, Any]
    tags: dict[str, str]


class Node:
    """What `Variable.parent` gives.

    A node that overwrites state has that state among `_sources`, after the user's inputs, at
    the positions `_writes`. Its last results are then the values from before each write, which
    backward and recomputation read.
    """

    __slots__ = (
        "__weakref__",
        "_arrays",
        "_call",
        "_input_count",
        "_key",
        "_line",
        "_operands",
        "_prepared",
        "_ran_at_call",
        "_results",
        "_serial",
        "_sources",
        "_state_times",
        "_writes",
        "context",
        "function",
        "rank",
    )

    def __init__(
        self,
        call: Function,
        function: Function,
        sources: tuple[Variable, ...],
        writes: tuple[int, ...] = (),
        input_count: int | None = None,
    ) -> None:
        #: The Function as the user made it, and its copy on which `setup` ran.
        self._call = call
        self.function = function
        self.context: Context = function.context
        self._sources = sources
        self._writes = writes
        self._input_count = len(sources) if input_count is None else input_count
        self._serial = next_serial()
        rank = 0
        for x in sources:
            if x._parent is not None and x._parent.rank >= rank:
                rank = x._parent.rank + 1
        self.rank: int = rank
        #: For a call that may be put off: what it shares with all equal calls.
        self._prepared: PreparedCall | None = None
        #: Whether its values are those of its call under auto_forward, with no forward since.
        self._ran_at_call = False
        #: Under auto_forward: when each state that it overwrites had last been written.
        self._state_times: dict[Storage, int] | None = None
        self._operands: Operands | None = None
        self._key: Any = None
        self._line: tuple[str, int] = ("", 0)
        self._results: list[weakref.ref[Variable]] = []
        self._arrays: list[NdArray] = []

    def __repr__(self) -> str:
        return f"<Function {self.name}>"

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def arguments(self) -> dict[str, Any]:
        return self._call.arguments

    @property
    def info(self) -> Info:
        """The type name, and `arguments` under nnabla's names and with its defaults filled in."""
        return Info(self.name, services.nnabla_arguments(self), {})

    @property
    def need_grad(self) -> bool:
        return any(map(_NEED_GRAD, self._sources))

    @property
    def inputs(self) -> list[Variable]:
        return list(self._sources[: self._input_count])

    @property
    def outputs(self) -> list[Variable]:
        return self._all_results()[: len(self._arrays) - len(self._writes)]

    def _adopt(self, results: Iterable[Variable]) -> None:
        for result in results:
            result._parent = self
            self._results.append(weakref.ref(result))
            self._arrays.append(result._data)

    def _all_results(self) -> list[Variable]:
        """Every result. One that was dropped is made again, on the array that the node kept."""
        results = []
        for position, reference in enumerate(self._results):
            result = reference()
            if result is None:
                result = Variable._on(self._arrays[position], self)
                result._inherits_grad = self.need_grad
                self._results[position] = weakref.ref(result)
            results.append(result)
        return results

    def _position(self, result: Variable) -> int:
        """Where `result` stands among the results. After rewiring, two may share a place."""
        for position, reference in enumerate(self._results):
            if reference() is result:
                return position
        return next(i for i, array in enumerate(self._arrays) if array is result._data)

    def _store(self, result: Variable, array: NdArray) -> None:
        self._arrays[self._position(result)] = array

    def _replace_result(self, old: Variable, new: Variable) -> None:
        self._results[self._position(old)] = weakref.ref(new)
