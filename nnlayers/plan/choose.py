"""Expands composites, chooses each Function's class, and writes down the ops that result."""

from __future__ import annotations

from collections.abc import Callable

from nnlayers.graph.composite import Composite
from nnlayers.graph.context import CONTEXT, Context
from nnlayers.graph.elementwise import cast, copier, full
from nnlayers.graph.extension import load_extension
from nnlayers.graph.function import Function, Specs, Variables
from nnlayers.graph.generated import Generated
from nnlayers.graph.keys import Key
from nnlayers.graph.spec import DType, Spec
from nnlayers.graph.tracer import Tracer
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import Alias, Assemble, View
from nnlayers.plan.decline import has_declined
from nnlayers.plan.fallback import prefers_reference
from nnlayers.plan.ops import Op, Origin, Phase, Value

#: The functions that every extension runs through its one `KernelCall`.
_GENERATED = (Generated, Assemble, View)


class ZeroOnEmpty:
    """A base for a Function whose outputs are zero if an input is empty, as a product's are."""


def generating_extension(chain: tuple[str, ...]) -> str:
    """The extension in `chain` that runs generated kernels."""
    return next((name for name in chain if load_extension(name).generates_kernels), "numpy")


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
        self._load_foreign = load_foreign

    def chain(self, context: Context) -> tuple[str, ...]:
        extension = load_extension(context.extension)
        waiting = extension.waits_for_repeats and context.fallback and not self.native
        return ("numpy",) if waiting else extension.chain

    def value(self, x: Variable) -> Value:
        if x not in self.values:
            self.values[x] = self._load_foreign(x)
        return self.values[x]

    def copy_of(self, x: Variable) -> Op:
        """An op that would copy `x`, and is not written down. Most are never needed."""
        x, kind = self.state.get(x, x), (x.dtype, CONTEXT.get())
        if kind not in self._copies:
            copier(x.dtype, x.dtype)(x)
            self._copies[kind] = self.ops.pop()
        like, values = self._copies[kind], ((self.value(x),), (Value(x.shape, x.dtype),))
        place = (self.phase, self.origin, self.primal, self.recompute)
        return Op(like.function, like.extension, *values, like.key, *place)

    def differentiating(self, result: Variable) -> None:
        """Credit the next ops to the user's node that made `result`."""
        self.origin = self._origins.get(result, self.origin)

    def add_node(
        self, call: Function, function: Function, inputs: Variables, specs: Specs
    ) -> Variables:
        results = super().add_node(call, function, inputs, specs)
        self._origins[results[0]] = self.origin
        return results

    def standing_for(self, function: Function, inputs: Variables, values: Variables) -> Variables:
        """Results that hold `values`, and whose gradient is `function.backward` to `inputs`."""
        specs = tuple(Spec(y.shape, y.dtype) for y in values)
        results = self.add_node(function, function, inputs, specs)
        self.values.update(zip(results, map(self.value, values), strict=True))
        return results

    def apply(self, call: Function, inputs: Variables) -> Variables:
        context = CONTEXT.get()
        if isinstance(call, Alias):
            alias = call._copy()
            alias.context = context
            return self.standing_for(alias, inputs, inputs)
        function, input_specs, specs = call._prepared(context, inputs)
        inputs = tuple(cast(x, spec.dtype) for x, spec in zip(inputs, input_specs, strict=True))
        if isinstance(function, _GENERATED):
            extension = generating_extension(self.chain(context))
            # An extension's subclass may ask for other layouts.
            function = next(function._candidates([extension]), function)
            return self._emit(call, function, extension, inputs, specs)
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
        return self._emit(call, chosen, chosen.extension, inputs, specs)

    def _emit(
        self, call: Function, function: Function, extension: str, inputs: Variables, specs: Specs
    ) -> Variables:
        results = self.add_node(call, function, inputs, specs)
        outputs = tuple(Value(spec.shape, spec.dtype) for spec in specs)
        self.values.update(zip(results, outputs, strict=True))
        operands = tuple(map(self.value, inputs))
        place = (self.phase, self.origin, self.primal, self.recompute)
        self.ops.append(Op(function, extension, operands, outputs, Key(call), *place))
        return results


def _expands(function: Function, chain: tuple[str, ...]) -> bool:
    """Whether `function` runs as the functions of its `expand`, not through a `forward`."""
    has_kernel = function._overrides("forward", function._definition)
    if has_kernel or not function._overrides("expand") or prefers_reference(function):
        return False
    return chain[0] != "numpy" or not function._overrides("forward")
