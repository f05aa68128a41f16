"""Runs a program's statements on Variables, as nests, recurrences, gathers and scatters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.elementwise import cast, full
from nnlayers.graph.function import Variables
from nnlayers.graph.spec import is_float
from nnlayers.graph.variable import Variable
from nnlayers.graph.views import detach
from nnlayers.ir.expression import FormulaError, Kind, kind_of
from nnlayers.ir.inlining import expands, inlined
from nnlayers.ir.nest import Nest
from nnlayers.ir.recurrence import copying
from nnlayers.notation.accumulation import accumulated, as_start
from nnlayers.notation.invariance import cancels_out
from nnlayers.notation.loaded import LoadedSubscripts
from nnlayers.notation.precision import wide_results
from nnlayers.notation.run_nest import run_nest, without_terms
from nnlayers.notation.run_recurrence import Call, State, run_recurrence
from nnlayers.notation.run_stream import can_stream, sum_over_states
from nnlayers.notation.sizing import Sizing
from nnlayers.notation.statement import Bounds, Program, Statement


class Interpreter:
    def __init__(self, program: Program, inputs: Variables, settings: Mapping[str, float]) -> None:
        self.program, self.settings = program, settings
        self.arrays = dict(zip(program.inputs, inputs, strict=True))
        #: How each array that is larger than its sources was made.
        self._expanded: dict[Variable, Call] = {}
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
        for position, wide in enumerate(wide_results(program)):
            statement, bounds = program.statements[position]
            with widened() if wide else nullcontext():
                y = self.result(statement, bounds)
            arrays[statement.array] = detach(y) if cancels_out(program, position) else y
        outputs, dtype = [arrays[name] for name in program.outputs], CONTEXT.get().dtype
        return tuple(cast(y, dtype) if is_float(y.dtype) else y for y in outputs)

    def define(self, name: str, array: Variable, padding: float | None = None) -> None:
        """Give later statements one more array to read."""
        self.arrays[name] = array
        if padding is not None:
            self.program = replace(self.program, padding={**self.program.padding, name: padding})

    def sizing(self, statement: Statement, bounds: Bounds) -> Sizing:
        shapes = {name: x.shape for name, x in self.arrays.items()}
        return Sizing(self.program, statement, bounds, shapes, self.settings)

    def result(self, statement: Statement, bounds: Bounds) -> Variable:
        """What the array that `statement` writes holds after it."""
        earlier = self.arrays.get(statement.array) if statement.accumulates else None
        loaded = LoadedSubscripts(self, self.sizing(statement, bounds))
        sized = loaded.gathered()
        if statement.own_reads:
            return self._recurrence(sized, earlier)
        y = loaded.scattered(sized) if statement.scatters else self._run(sized)
        return y if earlier is None else accumulated(statement.reduction, earlier, y)

    def _call(self, sized: Sizing) -> tuple[Nest, list[Any]]:
        nest, own = sized.nest(), sized.statement.array
        with widened():
            scalars = {k: full((), self.settings[k]) for k in sized.operands if k in self.settings}
        known = {**self.arrays, **scalars, own: State.OWN}
        return nest, [known[name] for name in sized.operands]

    def _run(self, sized: Sizing) -> Variable:
        """A sum over a recurrence's state computes that state again, and need not store it."""
        nest, inputs = self._call(sized)
        for name, state in zip(sized.operands, inputs, strict=True):
            if state in self._recurrences and nest.size and self._is_only_summed(name):
                calls, time, reverse = self._recurrences[state]
                total = nest, [State.OWN if x is state else x for x in inputs]
                kind = nest.typed([kind_of(x.dtype) for x in inputs]).values[0].kind
                if kind is Kind.FLOAT and can_stream(calls, total, time, reverse):
                    return sum_over_states([(calls, reverse)], [total], time)[0]
        y = run_nest(nest, inputs)
        if expands(nest):
            self._expanded[y] = self._from_sources(nest, inputs)
        return y

    def _is_only_summed(self, name: str) -> bool:
        others = (statement for statement, _ in self.program.statements if statement.array != name)
        readers = (statement for statement in others if name in statement.arrays)
        return name not in self.program.outputs and all(reader.reduces for reader in readers)

    def _from_sources(self, nest: Nest, operands: Sequence[Any]) -> Call:
        """This call, computing for itself the arrays that are larger than their sources."""
        for k, x in enumerate(list(operands)):
            if x in self._expanded:
                source, sources = self._expanded[x]
                nest, operands = inlined(nest, k, source), [*operands, *sources]
        return nest, operands

    def _recurrence(self, sized: Sizing, earlier: Variable | None) -> Variable:
        nest, operands = self._call(sized)
        kinds = [Kind.INT if x is State.OWN else kind_of(x.dtype) for x in operands]
        if 0 in nest.extents or 0 in nest.shape:
            nothing = without_terms(nest, kinds)
            return nothing if earlier is None else accumulated(nest.reduction, earlier, nothing)
        calls = [self._from_sources(nest, operands)]
        if earlier is not None:
            start = as_start(nest.reduction, earlier, nest.typed(kinds).values[0].kind)
            calls.insert(0, self._from_sources(copying(nest.shape, nest.reduction), [start]))
        time, reverse = sized.time()
        state = run_recurrence(calls, State.OWN, time, reverse)
        if is_float(state.dtype):
            self._recurrences[state] = calls, time, reverse
        return state
