"""PreparedCall: what `setup` found for a call, which every equal call reuses."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from nnlayers.graph import precision
from nnlayers.graph.composite import Composite, index_checks
from nnlayers.graph.context import Context
from nnlayers.graph.elementwise import Elementwise
from nnlayers.graph.function import Function, Variables
from nnlayers.graph.keys import Key
from nnlayers.graph.recordings import Numbers, Recordings
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Reshape
from nnlayers.ir.expression import Expr, Kind, argument, substitute, walk
from nnlayers.ir.symbols import is_recording

_CAPACITY = 1024
#: A call is set up as it is for this many shapes, since a recording costs as much as several.
_FEW_SHAPES = 3


class GeneralCall(NamedTuple):
    """A formula's call with its real numbers as further inputs, and the values of those."""

    prepared: PreparedCall
    numbers: np.ndarray


class PreparedCall:
    """Equal calls of a pure function get the same object, so graphs compare by its identity."""

    def __init__(self, call: Function, key: Key, context: Context, inputs: Variables) -> None:
        self.call, self.key = call._copy(), key
        self.function, self._inputs, specs = call._prepared(context, inputs)
        self.outputs = [(spec.shape, spec.size, spec.dtype) for spec in specs]
        #: Whether it may run later than it is called, and its `setup` only once.
        self.is_pure = key.shareable and self.function._is_pure
        #: The global leaves that it reads after its inputs, and the sources that it overwrites.
        self.state: Variables = ()
        self.writes: tuple[int, ...] = ()
        if isinstance(self.function, Composite):
            self.state, self.writes = self.function._state, self.function._writes
        #: Whether its result is the storage of its input.
        self.aliases = isinstance(self.function, Reshape)
        self.nbytes = 0 if self.aliases else sum(spec.nbytes for spec in specs)
        self.checks = index_checks(self.function)
        self.usage = precision.usage_of(self.function, len(inputs))
        self.is_narrow = precision.is_narrow(context.dtype)
        reals = {i: x.dtype for i, x in enumerate(inputs) if is_float(x.dtype)}
        #: The positions of the reals that end up as indices.
        self.real_indices = sorted(self.usage.indices.intersection(reals))
        values = [dtype for i, dtype in reals.items() if i not in self.usage.indices]
        #: Whether it computes on float64 in a type that has fewer digits.
        self.rounds_doubles = np.float64 in values and context.dtype != np.float64
        self._numbers = _real_numbers(self.function)

    @property
    def general(self) -> GeneralCall | None:
        """Calls that differ only in their numbers have the same `prepared` here."""
        return self._general if self._numbers else None

    @functools.cached_property
    def _general(self) -> GeneralCall:
        function, inputs, numbers = self.function, self._inputs, self._numbers
        assert isinstance(function, Elementwise)
        arguments = {e: argument(len(inputs) + i, e.kind) for i, e in enumerate(numbers)}
        call = Elementwise(substitute(function.results, arguments), function.name)
        call.dtype = function.dtype
        blanks = [Variable._blank(x.shape, x.dtype) for x in inputs]
        blanks += [Variable._blank((), function.real) for _ in numbers]
        with np.errstate(over="ignore"):
            values = np.array([float(e.payload) for e in numbers], function.real)
        return GeneralCall(prepare(call, function.context, tuple(blanks)), values)


def _real_numbers(function: Function) -> list[Expr]:
    """The numbers in a formula that could be its inputs instead."""
    if type(function) is not Elementwise or function.real != function.context.wide_dtype:
        return []
    has_exact_input = any(kind is not Kind.FLOAT for kind in function._kinds)
    return [
        e
        for e in walk(function.results)
        if e.op == "number"
        and e.kind >= Kind.FLOAT
        and not (has_exact_input and isinstance(e.payload, int))
    ]


#: The latest calls, and all that a graph or a template still holds.
_known: dict[Hashable, PreparedCall] = {}
_held: weakref.WeakValueDictionary[Hashable, PreparedCall] = weakref.WeakValueDictionary()


def prepare(call: Function, context: Context, inputs: Variables) -> PreparedCall:
    key = getattr(call, "_known_key", None) or Key(call)
    parts: list[Hashable] = [key, context._key()]
    for x in inputs:
        array = x._data
        parts += (array._shape, array._storage.dtype, x._parent is None and x.need_grad)
    signature = tuple(parts)
    found = _known.get(signature)
    if found is None:
        found = _held.get(signature) or _new_call(call, key, context, inputs)
        if found.is_pure:
            if len(_known) >= _CAPACITY:
                _known.clear()
            _known[signature] = _held[signature] = found
    return found


@functools.lru_cache(256)
def _recordings(*family: Hashable) -> Recordings[PreparedCall]:
    return Recordings()


def _new_call(call: Function, key: Key, context: Context, inputs: Variables) -> PreparedCall:
    """A call that keeps meeting new shapes is set up once on Symbols, and then replayed."""
    replays = call._replays_trace if isinstance(call, Composite) else type(call) is Elementwise
    if not (replays and key.shareable) or is_recording():
        return PreparedCall(call, key, context, inputs)
    forms = [(len(x.shape), x.dtype, x._parent is None and x.need_grad) for x in inputs]
    sizes = tuple([n for x in inputs for n in x._data._shape])

    def on_sizes(numbers: Numbers) -> PreparedCall:
        rest, blanks = iter(numbers), []
        for ndim, dtype, need_grad in forms:
            blanks.append(Variable._blank(tuple(itertools.islice(rest, ndim)), dtype))
            blanks[-1]._need_grad = need_grad
        return PreparedCall(call, key, context, tuple(blanks))

    # Code treats the sizes 0 and 1 apart, as in a broadcast, and so each is a case of its own.
    known = _recordings(key, context._key(), *forms, *[n if n < 2 else None for n in sizes])
    if known.samples >= _FEW_SHAPES and (replayed := known.result(sizes, on_sizes)):
        return replayed
    prepared = PreparedCall(call, key, context, inputs)
    if prepared.is_pure:
        known.note(sizes)
    return prepared
