"""PreparedCall: what `setup` found for a call, which every equal call reuses."""

from __future__ import annotations

from collections.abc import Hashable

from nnlayers.graph import precision
from nnlayers.graph.composite import Composite, index_checks
from nnlayers.graph.context import Context
from nnlayers.graph.function import Function, Variables
from nnlayers.graph.keys import Key
from nnlayers.graph.views import Reshape

_CAPACITY = 4096


class PreparedCall:
    """Equal calls of a pure function get the same object, so graphs compare by its identity."""

    def __init__(self, call: Function, key: Key, context: Context, inputs: Variables) -> None:
        self.call, self.key = call._copy(), key
        self.function, _, specs = call._prepared(context, inputs)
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
        narrow = precision.is_narrow(context.dtype)
        self.usage = precision.usage_of(self.function, len(inputs)) if narrow else None


_known: dict[Hashable, PreparedCall] = {}


def prepare(call: Function, context: Context, inputs: Variables) -> PreparedCall:
    key = getattr(call, "_known_key", None) or Key(call)
    parts: list[Hashable] = [key, context._key()]
    for x in inputs:
        array = x._data
        parts += (array._shape, array._storage.dtype, x._parent is None and x.need_grad)
    signature = tuple(parts)
    found = _known.get(signature)
    if found is None:
        found = PreparedCall(call, key, context, inputs)
        if found.is_pure:
            if len(_known) >= _CAPACITY:
                _known.clear()
            _known[signature] = found
    return found
