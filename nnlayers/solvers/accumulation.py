"""The partial sums of `nn.compile(accumulate=N)`, which a solver keeps between its updates."""

from __future__ import annotations

from collections.abc import Mapping

from nnlayers.graph.variable import Variable


class PartialSums:
    """The gradients of the calls since the last update, with the loss scale taken off.

    They lie apart from `.g`, which any other backward may overwrite.
    """

    def __init__(self) -> None:
        #: By parameter name. They outlast an update, since plans are bound to them.
        self._arrays: dict[str, Variable] = {}
        self.clear()

    def clear(self) -> None:
        self.calls = 0
        #: The parameters that any of the calls reached. The other arrays hold nothing of use.
        self.keys: frozenset[str] = frozenset()
        #: Whether any call had a dynamic loss scale, so that the update must look for overflow.
        self.may_overflow = False
        #: The rank whose batches were summed and the number of ranks, if there are several.
        self.rank: tuple[int, int] | None = None

    def array(self, key: str, parameter: Variable) -> Variable:
        if key not in self._arrays:
            self._arrays[key] = Variable(parameter.shape)
        return self._arrays[key]

    def rename(self, old_keys: Mapping[str, str]) -> None:
        """Keep only the sums that `old_keys` maps to, under their new names."""
        self._arrays = {new: self._arrays[old] for new, old in old_keys.items() if old in self.keys}
        self.keys = frozenset(self._arrays)
        if not old_keys:
            self.clear()
