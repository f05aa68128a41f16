"""Guard: the state of the storages on which a plan depends, apart from the graph's structure."""

from operator import attrgetter
from typing import Any

from nnlayers.plan.job import Leaves
from nnlayers.plan.trace import Trace, keeps_its_type

_DTYPE, _HAS_VALUE, _BLANK = map(attrgetter, ("dtype", "has_value", "blank"))


class Guard:
    def __init__(self, trace: Trace) -> None:
        options, seed = trace.job.options, trace.job.seed
        grads = [x.grad._storage for x in trace.trained]
        self._saved = [] if options.forward else list(trace.computed)
        self._gradients = grads if options.leaves is Leaves.AS_FOUND else []
        self._typed = [*trace.inputs, *self._saved]
        self._typed += [seed._storage] if seed else []
        self._typed += [] if options.leaves is Leaves.OVERWRITE else grads
        self._retyped = trace.retyped
        self.state = self.read()
        #: Jobs with equal keys can share a plan.
        self.key = (trace.key, self.state)

    def read(self) -> tuple[Any, ...]:
        """The state as it is now. The plan holds while that equals `state`."""
        return (
            *map(_DTYPE, self._typed),
            *map(_HAS_VALUE, self._saved),
            *map(_BLANK, self._gradients),
            *map(keeps_its_type, self._retyped),
        )
