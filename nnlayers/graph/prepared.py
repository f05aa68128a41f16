"""PreparedCall: what `setup` found for a call, which every equal call reuses."""

from __future__ import annotations

import functools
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
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Reshape
from nnlayers.ir.expression import Kind, argument, substitute, walk

_CAPACITY = 1024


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

    @functools.cached_property
    def general(self) -> GeneralCall | None:
        """Calls that differ only in their numbers have the same `prepared` here."""
        function, inputs = self.function, self._inputs
        if type(function) is not Elementwise or function.real != function.context.wide_dtype:
            return None
        has_exact_input = any(kind is not Kind.FLOAT for kind in function._kinds)
        numbers = [
            e
            for e in walk(function.results)
            if e.op == "number"
            and e.kind >= Kind.FLOAT
            and not (has_exact_input and isinstance(e.payload, int))
        ]
        if not numbers:
            return None
        arguments = {e: argument(len(inputs) + i, e.kind) for i, e in enumerate(numbers)}
        call = Elementwise(substitute(function.results, arguments), function.name)
        call.dtype = function.dtype
        blanks = [Variable._blank(x.shape, x.dtype) for x in inputs]
        blanks += [Variable._blank((), function.real) for _ in numbers]
        with np.errstate(over="ignore"):
            values = np.array([float(e.payload) for e in numbers], function.real)
        return GeneralCall(prepare(call, function.context, tuple(blanks)), values)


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
        found = _held.get(signature) or PreparedCall(call, key, context, inputs)
        if found.is_pure:
            if len(_known) >= _CAPACITY:
                _known.clear()
            _known[signature] = _held[signature] = found
    return found
