"""Calls a function on Variables that have no values, and notes what else its graph depends on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from nnlayers.graph.context import AUTO_FORWARD, Mode
from nnlayers.graph.edits import next_serial
from nnlayers.graph.function import BUILDER, Function
from nnlayers.graph.node import Node
from nnlayers.graph.random import SEEDED_STATES, THREAD_STATE
from nnlayers.graph.storage import Storage, tick
from nnlayers.graph.traversal import ordered_nodes
from nnlayers.graph.variable import Variable
from nnlayers.parameter import Scope, get_current_parameter_scope, get_parameters
from nnlayers.runtime.arguments import Values, is_array, is_plain, leaves_of, plain_key, replaced
from nnlayers.runtime.captures import Capture, Captures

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

    @property
    def parameter_scope(self) -> Scope: ...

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
        #: A layer makes its parameters need gradients again, which a new shape must not do.
        self.frozen = _frozen(get_current_parameter_scope())
        #: The persistent results that the trace put in attributes.
        self._kept: list[tuple[Model, str, Variable]] = []

    @staticmethod
    def note_change() -> None:
        Settings.last_change = next_serial()

    @staticmethod
    def note_use(module: Model) -> None:
        if (settings := TRACING.get()) is not None and id(module) not in settings.seen:
            settings.seen[id(module)] = (module, module._settings())
            settings.frozen += _frozen(module.parameter_scope)

    def forget_results(self) -> None:
        """An object that the trace itself put in an attribute is a result, not a setting."""
        for module, before in self.seen.values():
            now = module._settings()
            changed = {name: x for name, x in now.items() if before.get(name, _ANY) is not x}
            before.update({name: _ANY for name, x in changed.items() if not is_plain(x)})
            self._kept += [
                (module, name, x) for name, x in changed.items() if _is_result(x) and x.persistent
            ]

    def restore_results(self) -> None:
        """A trace for another shape may have put its own results in those attributes since."""
        for module, name, x in self._kept:
            vars(module)[name] = x

    def hold(self) -> bool:
        if self._checked != Settings.last_change:
            self._checked = Settings.last_change
            self._hold = all(_same(old, module._settings()) for module, old in self.seen.values())
        return self._hold


TRACING: Mode[Settings | None] = Mode("tracing", None)


def _frozen(scope: Scope) -> list[Variable]:
    return [w for w in get_parameters(scope, grad_only=False).values() if not w.need_grad]


def _same(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    def is_same(old: Any, new: Any) -> bool:
        return old is _ANY or old is new or (is_plain(old) and plain_key(old) == plain_key(new))

    return before.keys() == now.keys() and all(is_same(x, now[k]) for k, x in before.items())


class Namespace:
    """The scope and the outermost Modules in which a trace found its parameters."""

    def __init__(self, settings: Settings) -> None:
        self._scope = get_current_parameter_scope()
        tops = (module._lineage()[0] for module, _ in settings.seen.values())
        self._modules = list({id(top): top for top in tops}.values())

    def groups(self) -> list[tuple[str, Mapping[str, Variable]]]:
        """The parameters that each has now, after its name."""
        in_modules = [(top.name, top.get_parameters()) for top in self._modules]
        return [("", get_parameters(self._scope, grad_only=False)), *in_modules]

    def all_parameters(self) -> list[Variable]:
        return [w for _, group in self.groups() for w in group.values()]


class _Withholding:
    """Builds as usual, but reading a result raises, where it would give zeros."""

    def __init__(self) -> None:
        self._builder = BUILDER.get()
        #: The nodes that overwrite their first operand, as `F.assign` does, each with its time.
        self.assignments: dict[Node, int] = {}
        self.results: set[Storage] = set()

    def call(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        results = BUILDER.call(self._builder, self._builder.call, function, inputs)
        for y in () if AUTO_FORWARD.get() else results:
            if isinstance(y, Variable) and (node := y._parent) is not None:
                storage = y._data._storage
                if storage not in [x._data._storage for x in node._sources]:  # No reshape.
                    storage.clear(NO_VALUES)
                    self.results.add(storage)
                if 0 in node._writes and node.inputs:
                    self.assignments[node] = tick()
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

        self.settings, builder = Settings(), _Withholding()
        self.captures = Captures([function, *leaves_of((args, kwargs))])
        first_serial, self.start = next_serial(), tick()
        with TRACING.scope(self.settings), AUTO_FORWARD.scope(False), BUILDER.scope(builder):
            try:
                #: What the function returned.
                self.results = function(*args, **kwargs)
            finally:
                for w in self.settings.frozen:
                    if w.need_grad:
                        w.need_grad = False
        self.settings.forget_results()
        self.namespace = Namespace(self.settings)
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
        nodes = ordered_nodes(self.roots)
        self._refuse_lost_writes(nodes, builder.assignments)
        _refuse_carried_state(nodes, self.captures.forget_changed())
        _refuse_unlinked_results(nodes, {s for s in builder.results if s.cleared == NO_VALUES})
        self._refuse_values_read()
        own = THREAD_STATE.own
        draws = any(x is own for node in nodes for x in node._sources)
        #: Each thread has a generator of its own, and the graph holds one.
        self._thread_state = own if draws else None

    def is_current(self) -> bool:
        """Whether the function would still build this graph."""
        if self._thread_state is not None and self._thread_state is not THREAD_STATE.own:
            return False
        return self.settings.hold() and self.captures.first_change() is None

    def _refuse_lost_writes(self, nodes: Sequence[Node], assignments: Mapping[Node, int]) -> None:
        for node in assignments.keys() - nodes:
            if node._sources[0]._data._storage.written < assignments[node]:
                raise ValueError(
                    f"compile: nothing that the function returns depends on its {node.name}, which "
                    "would never run: return that result too"
                )
        for node in nodes:
            if any(node._sources[i]._data._storage in self.inputs for i in node._writes):
                raise ValueError(
                    f"compile: {node.name} overwrites an argument, of which the function has only "
                    "a copy: make that state a parameter, or use it from outside the function"
                )

    def _refuse_values_read(self) -> None:
        """Replays would silently miss the new values."""
        for name, w in (*self.parameters().items(), *self.captures.variables):
            if w._data._storage.written < self.start < w._data._storage.exposed:
                raise RuntimeError(f"compile: the function reads .d of {name!r}, but {NO_VALUES}")

    def parameters(self) -> dict[str, Variable]:
        """Those of the current scope and of the Modules used, that need a gradient, by name."""
        named: dict[str, Variable] = {}
        known: set[Storage] = set()
        for number, (owner, group) in enumerate(self.namespace.groups()):
            prefix = "" if named.keys().isdisjoint(group) else f"@{owner}_{number}/"
            for name, w in group.items():
                if w.need_grad and w._data._storage not in known:
                    known.add(w._data._storage)
                    named[prefix + name] = w
        return named


def _refuse_carried_state(nodes: Sequence[Node], changed: Sequence[Capture]) -> None:
    """After `h = cell(h, x)`, every replay would start from the first `h` again."""
    read = {x for node in nodes for x in node._sources} if changed else set()
    for name, read_again, before in changed:
        old, new = ({*filter(is_variable, leaves_of(x))} for x in (before, read_again()))
        if not read.isdisjoint(old - new) and any(map(_is_result, new - old)):
            raise ValueError(
                f"compile: the function reads {name!r} and then puts a result in its place, which "
                "a replay cannot do: pass that state in and return it, or update it with F.assign"
            )


def _refuse_unlinked_results(nodes: Sequence[Node], results: set[Storage]) -> None:
    computed: set[Storage] = set()
    for node in nodes:
        sources = (x._data._storage for x in node._sources if x._parent is None)
        if any(storage in results and storage not in computed for storage in sources):
            raise ValueError(
                f"compile: {node.name} reads an unlinked Variable that nothing computes before it: "
                "use .detach() in place of .get_unlinked_variable()"
            )
        computed.update(array._storage for array in node._arrays)


def _is_result(value: Any) -> bool:
    return isinstance(value, Variable) and value.parent is not None


def is_variable(value: Any) -> bool:
    return isinstance(value, Variable)
