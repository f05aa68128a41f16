"""Calls a function on Variables that have no values, and notes what else its graph depends on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from nnlayers.graph.context import AUTO_FORWARD, Mode
from nnlayers.graph.edits import next_serial
from nnlayers.graph.function import BUILDER, Function
from nnlayers.graph.random import SEEDED_STATES
from nnlayers.graph.storage import Storage, tick
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.parameter import get_parameters
from nnlayers.runtime.arguments import Values, is_array, is_plain, plain_key, replaced

NO_VALUES = (
    "nn.compile runs a function once for each shape, on Variables that have no values, and then "
    "replays the graph. So neither Python code nor a shape can depend on values: return the "
    "Variable and read it after the call, or choose with F.where"
)
_ANY = object()


class Model(Protocol):
    """What is needed of a Module."""

    @property
    def name(self) -> str: ...

    def _settings(self) -> dict[str, Any]: ...

    def _lineage(self) -> Sequence[Model]: ...

    def get_parameters(self) -> Mapping[str, Variable]: ...


class Settings:
    """The attributes of the Modules that a trace used, as they were when it first did."""

    #: When any Module's attributes last changed.
    last_change: ClassVar[int] = 0

    def __init__(self) -> None:
        self.seen: dict[int, tuple[Model, dict[str, Any]]] = {}
        self._checked, self._hold = -1, True

    @staticmethod
    def note_change() -> None:
        Settings.last_change = next_serial()

    @staticmethod
    def note_use(module: Model) -> None:
        if (settings := TRACING.get()) is not None and id(module) not in settings.seen:
            settings.seen[id(module)] = (module, module._settings())

    def forget_results(self) -> None:
        """An object that the trace itself put in an attribute is a result, not a setting."""
        for module, before in self.seen.values():
            now = module._settings()
            changed = (name for name, x in now.items() if before.get(name, _ANY) is not x)
            before.update({name: _ANY for name in changed if not is_plain(now[name])})

    def hold(self) -> bool:
        if self._checked != Settings.last_change:
            self._checked = Settings.last_change
            self._hold = all(_same(old, module._settings()) for module, old in self.seen.values())
        return self._hold


TRACING: Mode[Settings | None] = Mode("tracing", None)


def _same(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    def is_same(old: Any, new: Any) -> bool:
        return old is _ANY or old is new or (is_plain(old) and plain_key(old) == plain_key(new))

    return before.keys() == now.keys() and all(is_same(x, now[k]) for k, x in before.items())


class _Withholding:
    """Builds as usual, but reading a result raises, where it would give zeros."""

    def __init__(self) -> None:
        self._builder = BUILDER.get()

    def call(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        with BUILDER.scope(self._builder):
            results = self._builder.call(function, inputs)
        for y in () if AUTO_FORWARD.get() else results:
            if isinstance(y, Variable) and y.parent is not None:
                storage = y._data._storage
                if all(storage is not x._data._storage for x in y.parent._sources):  # No reshape.
                    storage.clear(NO_VALUES)
        return results


class TracedGraph:
    """The graph that `function` builds for one call, whose array arguments are `arrays`."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arrays: Sequence[Values],
    ) -> None:
        leaves = [Variable._blank(x.shape, x.dtype) for x in arrays]
        self.inputs = [x._data._storage for x in leaves]
        for storage in self.inputs:
            storage.clear(NO_VALUES)
        remaining = iter(leaves)
        args, kwargs = replaced((args, kwargs), is_array, lambda _: next(remaining))

        self.settings = Settings()
        first_serial, self.start = next_serial(), tick()
        with TRACING.scope(self.settings), AUTO_FORWARD.scope(False), BUILDER.scope(_Withholding()):
            #: What the function returned.
            self.results = function(*args, **kwargs)
        self.settings.forget_results()
        #: The generators of the nodes that have a seed of their own.
        self.generators = [x for serial, x in SEEDED_STATES.items() if serial > first_serial]

        roots: list[Variable] = []
        replaced(self.results, is_variable, roots.append)
        if not roots:
            raise TypeError(
                "compile: the function must return a Variable, or tuples, lists or dicts with "
                f"some, got {self.results!r}"
            )
        self.roots = tuple(roots)
        self._refuse_side_doors()

    def _refuse_side_doors(self) -> None:
        """Replays would silently miss a write to an argument, or a parameter's new values."""
        for node in ordered_nodes(self.roots):
            if any(node._sources[i]._data._storage in self.inputs for i in node._writes):
                raise ValueError(
                    f"compile: {node.name} overwrites an argument, of which the function has only "
                    "a copy: make that state a parameter, or use it from outside the function"
                )
        for name, w in self.parameters().items():
            if w._data._storage.written < self.start < w._data._storage.exposed:
                raise RuntimeError(f"compile: the function reads .d of {name!r}, but {NO_VALUES}")

    def parameters(self) -> dict[str, Variable]:
        """Those of the current scope and of the Modules used, that need a gradient, by name."""
        tops = (module._lineage()[0] for module, _ in self.settings.seen.values())
        groups: list[tuple[str, Mapping[str, Variable]]] = [("", get_parameters())]
        groups += [(top.name, top.get_parameters()) for top in {id(t): t for t in tops}.values()]
        named: dict[str, Variable] = {}
        known: set[Storage] = set()
        for number, (owner, group) in enumerate(groups):
            prefix = "" if named.keys().isdisjoint(group) else f"@{owner}_{number}/"
            for name, w in group.items():
                if w.need_grad and w._data._storage not in known:
                    known.add(w._data._storage)
                    named[prefix + name] = w
        return named


def is_variable(value: Any) -> bool:
    return isinstance(value, Variable)
