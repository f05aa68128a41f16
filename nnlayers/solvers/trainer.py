"""The solvers' part in a compiled step: all that happens between backward and the new weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, Context
from nnlayers.graph.elementwise import full
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.plan.numbering import UpdateGraph
from nnlayers.runtime.step import UpdateSettings
from nnlayers.solvers import gradients

if TYPE_CHECKING:
    from nnlayers.solvers.solver import Solver

Method = TypeVar("Method", bound=Callable[..., Any])
_INLINED: dict[str, Callable[..., Any]] = {}
_MOST_GRAPHS = 32


def inlined(method: Method) -> Method:
    """Marks a method of Solver whose work a compiled step does without calling it."""
    _INLINED[method.__name__] = method
    return method


class Call(NamedTuple):
    """What sets one call's graph apart from another's. The tuples have an entry for each solver."""

    updates: bool
    #: The parameters whose partial sums it reads.
    summed: tuple[frozenset[str], ...]
    checks_overflow: bool
    #: Whether `weight_decay` has set the rule's decay for this update alone.
    decay_is_set: tuple[bool, ...]


class _Entry(NamedTuple):
    """A parameter, by the position of its solver and its name there."""

    solver: int
    key: str


class Trainer:
    """Several solvers share one backward, one clipping and the first one's loss scale."""

    def __init__(self, solvers: Sequence[Solver], settings: UpdateSettings) -> None:
        self._solvers, self._settings = solvers, settings
        self._dynamic = settings.loss_scale == "dynamic"
        self._communicator = comm = settings.communicator
        self._rank = (comm.rank, comm.size) if comm is not None and comm.size > 1 else None
        self._methods = [
            (solver, name, MethodType(_INLINED[name], solver))
            for solver in solvers
            for name in _methods_behind(settings)
        ]
        count = len(solvers)
        self._plain = Call(True, (frozenset(),) * count, self._dynamic, (False,) * count)
        self._state: object = None
        self.revision = 0
        # Ranks exchange data when they build one, so the steps of all shapes share these.
        self._graphs: dict[tuple[Call, Context], UpdateGraph] = {}
        self._turns: dict[Storage, int] = {}
        self._reached: list[frozenset[str]] = []
        self._refuse_overrides()
        self._refuse_shared_parameters()

    def __repr__(self) -> str:
        return " and ".join(map(repr, self._solvers))

    def _refuse_overrides(self) -> None:
        for solver, name, method in self._methods:
            if getattr(solver, name) != method:
                raise TypeError(
                    f"compile: this {type(solver).__name__} has a {name} of its own, which a "
                    f"compiled step would not call: call solver.{name} yourself after "
                    "nn.compile(loss, backward=True), or define the solver by a rule"
                )

    def _refuse_shared_parameters(self) -> None:
        owners: dict[Storage, int] = {}
        for i, solver in enumerate(self._solvers):
            for key, w in solver._parameters.items():
                if (first := owners.setdefault(w._data._storage, i)) != i:
                    raise ValueError(
                        f"compile: parameter {key!r} is given to both solver {first} "
                        f"({self._solvers[first].name}) and solver {i} ({solver.name}): leave it "
                        "to one"
                    )

    def follow(self, reached: dict[Storage, Storage], roots: Sequence[Variable]) -> None:
        state = (reached, [solver._revision for solver in self._solvers])
        if state == self._state:
            return
        self._refuse_shared_parameters()
        if self._communicator is not None:
            self._start_alike(roots)
        self._turns = {storage: turn for turn, storage in enumerate(reached)}
        self._reached = [
            frozenset(key for key, w in solver._parameters.items() if w.grad._storage in reached)
            for solver in self._solvers
        ]
        if not any(self._reached):
            raise ValueError(
                "compile: the loss depends on none of the solver's parameters: call "
                "solver.set_parameters(nn.get_parameters()) after building the network, "
                "which for a compiled function is step.trace(...)"
            )
        for solver in self._solvers:
            solver._warn_if_empty()
        self._state, self._graphs = state, {}
        self.revision += 1

    def _start_alike(self, roots: Sequence[Variable]) -> None:
        for solver in self._solvers:
            self._communicator._start_alike(solver, roots)
        # Every rank must raise, or the others would wait for it.
        own = [(s._sums.calls, s._sums.rank in (None, self._rank)) for s in self._solvers]
        everyone = self._communicator._group().gather(own)
        if any(theirs != own for theirs in everyone) or not all(fits for _, fits in own):
            raise _foreign_sums()

    def next_call(self) -> Call:
        self._refuse_overrides()
        plain = self._settings.accumulate == 1
        for solver in self._solvers:
            if solver._sums.calls or solver._next_decay is not None:
                plain = False
        return self._plain if plain else self._accumulating_call()

    def _accumulating_call(self) -> Call:
        sums = [solver._sums for solver in self._solvers]
        if self._rank and any(each.rank not in (None, self._rank) for each in sums):
            raise _foreign_sums()
        updates = max(each.calls for each in sums) + 1 >= self._settings.accumulate
        summed, decay_is_set = [], []
        for solver, reached in zip(self._solvers, self._reached, strict=True):
            keys = solver._sums.keys
            # Other steps' sums count in an update, unless their parameter is frozen by now.
            unused = [
                k for k in keys - reached if not (updates and solver._parameters[k].need_grad)
            ]
            summed.append(keys.difference(unused) if unused else keys)
            decay = solver._next_decay if updates and self._settings.weight_decay is None else None
            if decay is not None:
                solver._decay.set(decay, "decay_rate")
            decay_is_set.append(decay is not None)
        checks = updates and (self._dynamic or any(each.may_overflow for each in sums))
        return Call(updates, tuple(summed), checks, tuple(decay_is_set))

    def finish(self, call: Call) -> None:
        if call is self._plain:
            return
        for solver, reached in zip(self._solvers, self._reached, strict=True):
            sums = solver._sums
            if call.updates:
                sums.clear()
                solver._next_decay = None
            else:
                sums.calls += 1
                sums.keys |= reached
                sums.may_overflow |= self._dynamic
                sums.rank = self._rank or sums.rank

    def seed(self) -> NdArray | None:
        scale = self._settings.loss_scale
        if scale == "dynamic":
            return self._solvers[0]._scale.data
        return None if scale is None else NdArray.from_numpy_array(np.float32(scale))

    def graph(self, call: Call, context: Context) -> UpdateGraph:
        if (call, context) not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[call, context] = UpdateGraph(self._new_graph(call, context))
        return self._graphs[call, context]

    def _new_graph(self, call: Call, context: Context) -> tuple[Variable, ...]:
        with CONTEXT.scope(context.widened()), AUTO_FORWARD.scope(False):
            grads = self._totals(call)
            if call.updates:
                return self._updates(call, grads)
            sums = [gradients.store(self._sum(entry), g) for entry, g in grads.items()]
            return (*sums, *(self._kept(grads).values() if self._settings.keep_grads else ()))

    def _sum(self, entry: _Entry) -> Variable:
        solver = self._solvers[entry.solver]
        return solver._sums.array(entry.key, solver._parameters[entry.key])

    def _gradient(self, entry: _Entry) -> Variable:
        return self._solvers[entry.solver]._gradient(entry.key)

    def _totals(self, call: Call) -> dict[_Entry, Variable]:
        """Each parameter's true gradient from this call, plus its partial sum."""
        scale = self._settings.loss_scale
        unscale = 1 / self._solvers[0]._scale if self._dynamic else None
        totals = {}
        for i, solver in enumerate(self._solvers):
            for key in solver._parameters:
                entry = _Entry(i, key)
                if key in self._reached[i]:
                    g = self._gradient(entry)
                    if scale is not None:
                        g = g / scale if unscale is None else g * unscale
                    totals[entry] = self._sum(entry) + g if key in call.summed[i] else g
                elif key in call.summed[i]:
                    totals[entry] = self._sum(entry)
        return totals

    def _updates(self, call: Call, grads: dict[_Entry, Variable]) -> tuple[Variable, ...]:
        settings, solvers = self._settings, self._solvers
        if self._communicator is not None:
            grads = self._averaged(grads)
        switch, last = None, []
        if call.checks_overflow:
            # Where they will do, the scaled gradients are read, which saves storing the others.
            alone = self._communicator is None and not any(call.summed)
            checked = map(self._gradient, grads) if alone else grads.values()
            overflowed = gradients.has_special(*checked, inf=True, nan=True)
            switch = 1 - overflowed
            last = [gradients.adapt_loss_scale(solvers[0]._scale, solvers[0]._streak, overflowed)]
        if settings.clip_norm is not None:
            clipped = gradients.clipped(list(grads.values()), full((), settings.clip_norm))
            grads = dict(zip(grads, clipped, strict=True))
        if rate := settings.weight_decay:
            grads = {
                e: g
                if solvers[e.solver].fuses_decay
                else solvers[e.solver]._decayed(e.key, g, rate)
                for e, g in grads.items()
            }
        if settings.keep_grads:
            grads = self._kept(grads)
        decays = [
            solver._decay.variable if is_set else full((), solver._decay_rate(rate))
            for solver, is_set in zip(solvers, call.decay_is_set, strict=True)
        ]
        counts = [solvers[i]._update(key, g, decays[i], switch) for (i, key), g in grads.items()]
        return (*counts, *last)

    def _averaged(self, grads: dict[_Entry, Variable]) -> dict[_Entry, Variable]:
        """The means over the ranks, sent in the order in which backward finishes the gradients."""
        several = len(self._solvers) > 1
        names = {e: f"{e.key} of solver {e.solver}" if several else e.key for e in grads}
        order = sorted(grads, key=lambda e: self._turns.get(self._gradient(e)._data._storage, -1))
        means = self._communicator._averaged({names[entry]: grads[entry] for entry in order})
        return {entry: means[name] for entry, name in names.items()}

    def _kept(self, grads: dict[_Entry, Variable]) -> dict[_Entry, Variable]:
        """`grads`, each written to its parameter's `.g` unless it is there already."""
        kept = {}
        for entry, g in grads.items():
            stored = self._gradient(entry)
            kept[entry] = g if g._data is stored._data else gradients.store(stored, g)
        return kept


def _methods_behind(settings: UpdateSettings) -> Collection[str]:
    """The methods that the loop would call, which a step with these settings stands for."""
    used = {
        "update": True,
        "zero_grad": True,
        "weight_decay": settings.weight_decay is not None,
        "clip_grad_by_global_norm": settings.clip_norm is not None,
        "scale_grad": settings.loss_scale is not None,
        "check_inf_or_nan_grad": settings.loss_scale == "dynamic",
    }
    return [name for name, is_used in used.items() if is_used]


def _foreign_sums() -> RuntimeError:
    return RuntimeError(
        "compile: the ranks must each hold their own partial sums, of equally many calls. Between "
        "two updates every rank needs a checkpoint of its own: load those, or call "
        "solver.discard_accumulated() on every rank"
    )
