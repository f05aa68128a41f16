"""Runs a program's statements on Variables, as nests, recurrences, gathers and scatters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.elementwise import Elementwise, cast, full
from nnlayers.graph.function import Variables
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import detach
from nnlayers.ir.expression import FormulaError, Kind, argument, kind_of
from nnlayers.ir.inlining import inlined, only_spreads
from nnlayers.ir.nest import Nest
from nnlayers.ir.recurrence import copying
from nnlayers.ir.reducers import REDUCERS
from nnlayers.notation.invariance import cancels_out
from nnlayers.notation.loaded import LoadedSubscripts
from nnlayers.notation.run_nest import run_nest
from nnlayers.notation.run_recurrence import Call, State, run_recurrence
from nnlayers.notation.run_stream import can_stream, sum_over_states
from nnlayers.notation.sizing import Sizing
from nnlayers.notation.statement import Bounds, Program, Statement, nodes


class Interpreter:
    def __init__(self, program: Program, inputs: Variables, settings: Mapping[str, float]) -> None:
        self.program, self.settings = program, settings
        self.arrays = dict(zip(program.inputs, inputs, strict=True))
        #: The arrays that keep float32 under a 16-bit context.
        self._wide = _sources_of_subscripts(program)
        #: How each array that only spreads smaller ones was made.
        self._spreads: dict[Variable, Call] = {}
        #: How each real recurrence was made: its calls, its axis of time, and its direction.
        self._recurrences: dict[Variable, tuple[list[Call], int, bool]] = {}

    def outputs(self) -> Variables:
        program, arrays = self.program, self.arrays
        for name, ndim in program.inputs.items():
            if arrays[name].ndim != ndim:
                raise FormulaError(
                    f"{name} has {ndim} subscripts, but shape {arrays[name].shape}: give each "
                    "axis one subscript"
                )
        for position, (statement, bounds) in enumerate(program.statements):
            y = self.result(statement, bounds)
            arrays[statement.array] = detach(y) if cancels_out(program, position) else y
        outputs, dtype = [arrays[name] for name in program.outputs], CONTEXT.get().dtype
        return tuple(cast(y, dtype) if is_float(y.dtype) else y for y in outputs)

    def sizing(self, statement: Statement, bounds: Bounds) -> Sizing:
        shapes = {name: x.shape for name, x in self.arrays.items()}
        return Sizing(self.program, statement, bounds, shapes, self.settings)

    def result(self, statement: Statement, bounds: Bounds) -> Variable:
        """What the array that `statement` writes holds after it."""
        sized = self.sizing(statement, bounds)
        earlier = self.arrays.get(statement.array) if statement.accumulates else None
        loaded = LoadedSubscripts(self, sized)
        if loaded.in_reads:
            sized = self.sizing(*loaded.gathered())
        if statement.own_reads:
            self._wide.add(statement.array)
            return self._recurrence(sized, earlier)
        if self._keeps_wide(statement):
            self._wide.add(statement.array)
        with widened() if statement.array in self._wide else nullcontext():
            y = LoadedSubscripts(self, sized).scattered() if loaded.in_target else self._run(sized)
            if earlier is None:
                return y
            # On a tie the second operand has the gradient, and the earlier term should.
            new, old = ((argument(k, Kind.ANY),) for k in range(2))
            merge = Elementwise(REDUCERS[statement.reduction].merge(new, old), "LoopNest")
            merged: Variable = merge(y, earlier)
            return merged

    def _call(self, sized: Sizing) -> tuple[Nest, list[Variable | State]]:
        nest, own = sized.nest(), sized.statement.array
        with widened():
            scalars = {k: full((), self.settings[k]) for k in sized.operands if k in self.settings}
        known: dict[str, Variable | State] = {**self.arrays, **scalars, own: State.OWN}
        return nest, [known[name] for name in sized.operands]

    def _run(self, sized: Sizing) -> Variable:
        """A sum over one recurrence's state computes that state again, and need not store it."""
        nest, operands = self._call(sized)
        inputs = [x for x in operands if isinstance(x, Variable)]
        state = next((x for x in inputs if x in self._recurrences), None)
        if state is not None and nest.size and self._only_summed(sized, inputs, state):
            calls, time, reverse = self._recurrences[state]
            total = nest, [State.OWN if x is state else x for x in inputs]
            is_real = nest.typed([kind_of(x.dtype) for x in inputs]).values[0].kind is Kind.FLOAT
            if is_real and can_stream(calls, total):
                return sum_over_states([(calls, reverse)], [total], time)[0]
        y = run_nest(nest, inputs)
        if only_spreads(nest):
            self._spreads[y] = self._with_spreads(nest, inputs)
        return y

    def _with_spreads(self, nest: Nest, operands: Sequence[Any]) -> Call:
        """This call, computing for itself the arrays that would be larger than their sources."""
        for k, x in enumerate(list(operands)):
            if x in self._spreads:
                source, sources = self._spreads[x]
                nest, operands = inlined(nest, k, source), [*operands, *sources]
        return nest, operands

    def _only_summed(self, sized: Sizing, inputs: list[Variable], state: Variable) -> bool:
        name = next(name for name, x in zip(sized.operands, inputs, strict=True) if x is state)
        readers = (
            st for st, _ in self.program.statements if st.array != name and name in st.arrays
        )
        return name not in self.program.outputs and all(st.reduces for st in readers)

    def _recurrence(self, sized: Sizing, earlier: Variable | None) -> Variable:
        nest, operands = self._call(sized)
        if 0 in nest.extents or 0 in nest.shape:
            return full(nest.shape, nest.reducer.identity[0]) if earlier is None else earlier
        calls = [self._with_spreads(nest, operands)]
        if earlier is not None:
            calls.insert(0, (copying(nest.shape, nest.reduction), [earlier]))
        time, reverse = sized.time()
        state = run_recurrence(calls, State.OWN, time, reverse)
        if is_float(state.dtype):
            self._recurrences[state] = calls, time, reverse
        return state

    def _keeps_wide(self, statement: Statement) -> bool:
        """As with built-ins, an inner reduction and arithmetic on those alone keep float32."""
        value, arrays = statement.value, statement.arrays
        is_product = value.op == "mul" and all(arg.op == "element" for arg in value.args)
        reduces = statement.reduces and not (is_product and len(arrays) == 2)
        follows = arrays and arrays <= self._wide
        return bool(reduces or follows) and statement.array not in self.program.outputs


def _sources_of_subscripts(program: Program) -> set[str]:
    """The results that end up as positions, since sixteen bits would count only to 256."""
    names: set[str] = set()
    for statement, _ in reversed(program.statements):
        subscripts = [at for e in (statement.target, *statement.reads) for at in e.args]
        names |= {e.payload for e in nodes("element", subscripts)}
        names |= statement.arrays if statement.array in names else set()
    return names - program.inputs.keys()
