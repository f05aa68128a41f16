"""Expands composites, chooses each Function's class, and writes down the ops that result."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from nnlayers.graph.composite import Composite
from nnlayers.graph.context import CONTEXT, Context
from nnlayers.graph.elementwise import cast, copier, full
from nnlayers.graph.extension import load_extension
from nnlayers.graph.function import Function, Specs, Variables
from nnlayers.graph.generated import Generated
from nnlayers.graph.keys import Key
from nnlayers.graph.node import Node
from nnlayers.graph.spec import DType
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Alias, Assemble, View
from nnlayers.plan.decline import has_declined
from nnlayers.plan.fallback import prefers_reference
from nnlayers.plan.ops import Op, Origin, Phase, Value

#: The functions that every extension runs through its one `KernelCall`.
_GENERATED = (Generated, Assemble, View)
Values = tuple[Value, ...]


class ZeroOnEmpty:
    """A base for a Function whose outputs are zero if an input is empty, as a product's are."""


def generating_extension(chain: tuple[str, ...]) -> str:
    """The extension in `chain` that runs generated kernels."""
    return next((name for name in chain if load_extension(name).generates_kernels), "numpy")


class _Expansion(NamedTuple):
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]


class Chooser(Tracer):
    """The builder inside a plan. `native` is False while work is too rare to compile for."""

    def __init__(self, native: bool, load_foreign: Callable[[Variable], Value]) -> None:
        super().__init__()
        self.native = native
        self.ops: list[Op] = []
        self.values: dict[Variable, Value] = {}
        self.phase = Phase.FORWARD
        self.origin = Origin(-1, "", ("", 0))
        self.primal = True
        self.recompute = False
        self._origins: dict[Variable, Origin] = {}
        self._copies: dict[tuple[DType, Context], Op] = {}
        self._expansions: dict[Hashable, _Expansion] = {}
        #: For each kind of call of a generated function: its inputs' types, itself and its outputs.
        self._generated: dict[Hashable, tuple[Specs, Function, str, Specs]] = {}
        self._load_foreign = load_foreign

    def chain(self, context: Context) -> tuple[str, ...]:
        extension = load_extension(context.extension)
        waiting = extension.waits_for_repeats and context.fallback and not self.native
        return ("numpy",) if waiting else extension.chain

    def value(self, x: Variable) -> Value:
        value = self.values.get(x)
        return self.values.setdefault(x, self._load_foreign(x)) if value is None else value

    def symbol(self, value: Value) -> Variable:
        x = Variable._symbol(value.shape, value.dtype)
        self.values[x] = value
        return x

    def repeated(
        self, key: Hashable, expand: Callable[[Variables], Variables], inputs: Variables
    ) -> Variables:
        """`expand(inputs)` with no gradient. For a key seen before, it copies the ops."""
        given = list(map(self.value, inputs))
        key = key, *[(x.shape, x.dtype) for x in given]
        expansion = self._expansions.get(key)
        if expansion is None:
            start, blanks = len(self.ops), [Value(x.shape, x.dtype) for x in given]
            outputs = list(map(self.value, expand(tuple(map(self.symbol, blanks)))))
            expansion = _Expansion(blanks, self.ops[start:], outputs)
            del self.ops[start:]
            if all(op.key.shareable for op in expansion.ops):
                self._expansions[key] = expansion
        own = dict(zip(expansion.inputs, given, strict=True))
        for op in expansion.ops:
            own.update({y: Value(y.shape, y.dtype) for y in op.outputs})
            # A constant is not among them, since it is the same in every copy.
            reads, writes = (tuple(map(own.get, side, side)) for side in (op.inputs, op.outputs))
            function = op.function if isinstance(op.function, _GENERATED) else op.function._copy()
            self.ops.append(self._op(function, op.extension, reads, writes, op.key))
        return tuple(self.symbol(own.get(y, y)) for y in expansion.outputs)

    def copy_of(self, x: Variable) -> Op:
        """An op that would copy `x`, and is not written down. Most are never needed."""
        x, kind = self.state.get(x, x), (x.dtype, CONTEXT.get())
        if kind not in self._copies:
            copier(x.dtype, x.dtype)(x)
            self._copies[kind] = self.ops.pop()
        like, copy = self._copies[kind], Value(x.shape, x.dtype)
        return self._op(like.function, like.extension, (self.value(x),), (copy,), like.key)

    def differentiating(self, result: Variable) -> None:
        """Credit the next ops to the user's node that made `result`."""
        self.origin = self._origins.get(result, self.origin)

    def standing_for(self, function: Function, inputs: Variables, values: Variables) -> Variables:
        """Results that hold `values`, and whose gradient is `function.backward` to `inputs`."""
        return self._node(function, function, inputs, list(map(self.value, values)))

    def apply(self, call: Function, inputs: Variables) -> Variables:
        context = CONTEXT.get()
        if isinstance(call, Alias):
            alias = call._copy()
            alias.context = context
            return self.standing_for(alias, inputs, inputs)
        if isinstance(call, _GENERATED):
            return self._generate(call, inputs, context)
        function, input_specs, specs = call._prepared(context, inputs)
        inputs = _cast_to(inputs, input_specs)
        if isinstance(function, ZeroOnEmpty) and any(x.size == 0 for x in inputs):
            return tuple(full(spec.shape, 0, spec.dtype) for spec in specs)

        chain = self.chain(context)
        offered = (f for f in function._candidates(chain) if not has_declined(f, input_specs))
        chosen = next((f for f in offered if f.accepts(input_specs)), function)
        if _expands(chosen, chain):
            outputs = tuple(chosen.expand(inputs))
            generic = Composite if isinstance(chosen, Composite) else Function
            if chosen._overrides("backward", generic):
                return self.standing_for(chosen, inputs, outputs)
            return outputs
        if chosen is function and context.dtype != context.wide_dtype:
            with CONTEXT.scope(context.widened()):
                outputs = self.apply(call, inputs)
            return tuple(cast(y, spec.dtype) for y, spec in zip(outputs, specs, strict=True))
        return self._emit(call, Key(call), inputs, chosen, chosen.extension, specs)

    def _generate(self, call: Function, inputs: Variables, context: Context) -> Variables:
        """Equal calls share one function, since nothing sets a generated one up again."""
        key = Key(call)
        kind = key, context, *[(x.shape, x.dtype) for x in inputs]
        choice = self._generated.get(kind)
        if choice is None:
            function, input_specs, specs = call._prepared(context, inputs)
            extension = generating_extension(self.chain(context))
            # An extension's subclass may ask for other layouts.
            function = next(function._candidates([extension]), function)
            choice = self._generated[kind] = input_specs, function, extension, specs
        return self._emit(call, key, _cast_to(inputs, choice[0]), *choice[1:])

    def _emit(
        self,
        call: Function,
        key: Key,
        inputs: Variables,
        function: Function,
        extension: str,
        specs: Specs,
    ) -> Variables:
        outputs = tuple([Value(spec.shape, spec.dtype) for spec in specs])
        self.ops.append(self._op(function, extension, tuple(map(self.value, inputs)), outputs, key))
        return self._node(call, function, inputs, outputs)

    def _op(
        self, function: Function, extension: str, inputs: Values, outputs: Values, key: Key
    ) -> Op:
        place = (self.phase, self.origin, self.primal, self.recompute)
        return Op(function, extension, inputs, outputs, key, *place)

    def _node(
        self, call: Function, function: Function, inputs: Variables, values: Sequence[Value]
    ) -> Variables:
        results = tuple(map(self.symbol, values))
        Node(call, function, inputs)._adopt(results)
        self._origins[results[0]] = self.origin
        return results


def _cast_to(inputs: Variables, specs: Specs) -> Variables:
    return tuple([cast(x, spec.dtype) for x, spec in zip(inputs, specs, strict=True)])


def _expands(function: Function, chain: tuple[str, ...]) -> bool:
    """Whether `function` runs as the functions of its `expand`, not through a `forward`."""
    has_kernel = function._overrides("forward", function._definition)
    if has_kernel or not function._overrides("expand") or prefers_reference(function):
        return False
    return chain[0] != "numpy" or not function._overrides("forward")
