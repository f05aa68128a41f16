"""Solver: the parameters, their state, and the graphs that update them."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

import nnlayers.functions as F
from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, Context
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.node import edits
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Keep, Options
from nnlayers.plan.pipeline import Recent
from nnlayers.plan.runner import Runner
from nnlayers.plan.step import UpdateSettings
from nnlayers.solvers import gradients, upcalls
from nnlayers.solvers.update import Update

__all__ = ["Solver", "SolverState"]

Hook = Callable[[], object] | None
_EFFECTS_ONLY = Options(forward=Keep.NONE, saves_state=False)


class SolverState:
    """One parameter's state: `pstate` maps names to Variables, and `t` counts its updates."""

    def __init__(self) -> None:
        self.pstate: dict[str, Variable] = {}
        self._count = Variable.from_numpy_array(np.int64(0))

    @property
    def t(self) -> int:
        return int(self._count.data.get_data("r"))

    @t.setter
    def t(self, value: int) -> None:
        self._count.d = int(value)


class Solver:
    """The base class of solvers. It runs under the context in which it is made.

    A parameter whose gradient nothing has touched since `zero_grad` is skipped.
    """

    #: An `update.Rule`: a formula, or a static method that calls formulas.
    _rule: ClassVar[Any]
    _state_names: tuple[str, ...] = ()

    def __init__(self, learning_rate: float = 0.0, **settings: Any) -> None:
        self._context = CONTEXT.get().widened()
        self._settings = settings
        self._parameters: OrderedDict[str, Variable] = OrderedDict()
        self._states: OrderedDict[str, SolverState] = OrderedDict()
        self._rate = Variable.from_numpy_array(np.float64(0))
        self._scale, self._streak = Variable(), Variable()
        self._scale.d = gradients.INITIAL_LOSS_SCALE
        self._revision = 0
        self._changed()
        self.set_learning_rate(learning_rate)

    def __repr__(self) -> str:
        return f"<{self.name}, rate {self._learning_rate:g}, {len(self._parameters)} parameters>"

    def _changed(self) -> None:
        self._revision += 1
        self._programs: Recent[tuple[Job, Runner]] = Recent(16)
        edits.note()

    @property
    def name(self) -> str:
        return type(self).__name__

    def learning_rate(self) -> float:
        return self._learning_rate

    def set_learning_rate(self, learning_rate: float) -> None:
        """Takes effect at the next update, compiled or not."""
        if getattr(self, "_learning_rate", None) != learning_rate:
            self._rate.d = self._learning_rate = float(learning_rate)

    def set_parameters(
        self, param_dict: Mapping[str, Variable], reset: bool = True, retain_state: bool = False
    ) -> None:
        """Update these parameters, in place of the present ones unless `reset` is False."""
        parameters = OrderedDict(() if reset else self._parameters, **param_dict)
        owners: dict[Storage, str] = {}
        for key, parameter in parameters.items():
            if owners.setdefault(parameter.data._storage, key) != key:
                first = owners[parameter.data._storage]
                raise ValueError(
                    f"set_parameters: {first!r} and {key!r} are one parameter: drop one"
                )
        states = OrderedDict()
        for key, parameter in parameters.items():
            known = key in self._states and self._parameters[key].shape == parameter.shape
            kept = known and (retain_state or key not in param_dict)
            states[key] = self._states[key] if kept else self._fresh_state(parameter)
        self._parameters, self._states = parameters, states
        self._changed()

    def _fresh_state(self, parameter: Variable) -> SolverState:
        state = SolverState()
        for name in self._state_names:
            state.pstate[name] = Variable._blank(parameter.shape, self._context.dtype)
        return state

    def get_parameters(self) -> OrderedDict[str, Variable]:
        return OrderedDict(self._parameters)

    def remove_parameters(self, keys: Iterable[str]) -> None:
        removed = set(keys)
        kept = {key: w for key, w in self._parameters.items() if key not in removed}
        self.set_parameters(kept, retain_state=True)

    def clear_parameters(self) -> None:
        self.set_parameters({})

    def get_states(self) -> OrderedDict[str, SolverState]:
        return OrderedDict(self._states)

    def save_states(self, path: str | os.PathLike[str]) -> None:
        """Write the states and step counts, without hyperparameters, as .h5 or .protobuf."""
        upcalls.state_files.save(self, path)

    def load_states(self, path: str | os.PathLike[str]) -> None:
        """Read what `save_states` wrote, after `set_parameters`. A failure changes nothing."""
        upcalls.state_files.load(self, path)

    def set_states_to_protobuf(self, optimizer: Any) -> None:
        """Put the states into an Optimizer message."""
        upcalls.state_files.to_protobuf(self, optimizer)

    def set_states_from_protobuf(self, optimizer_proto: Any) -> None:
        """Take the states from an Optimizer message."""
        upcalls.state_files.from_protobuf(self, optimizer_proto)

    def zero_grad(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad._storage.fill(0)

    def update(self, update_pre_hook: Hook = None, update_post_hook: Hook = None) -> None:
        def build(keys: Sequence[str]) -> list[Variable]:
            return [self._update(key, self._gradient(key)) for key in keys]

        self._run("update", build, update_pre_hook, update_post_hook)

    def weight_decay(
        self, decay_rate: float, pre_hook: Hook = None, post_hook: Hook = None
    ) -> None:
        """Add `decay_rate` times each parameter to its gradient."""
        if decay_rate:
            self._rewrite(
                ("decay", decay_rate), lambda w, g: g + w * decay_rate, pre_hook, post_hook
            )

    def _gradient(self, key: str) -> Variable:
        return Variable._on(self._parameters[key].grad)

    def _update(
        self, key: str, gradient: Variable, switch: Variable | None = None, **overrides: Any
    ) -> Variable:
        state, settings = self._states[key], tuple((self._settings | overrides).items())
        weight = Variable._on(self._parameters[key].data)
        operands = (weight, gradient, *state.pstate.values(), state._count, self._rate)
        update = Update(self.name, type(self)._rule, settings, switch is not None)
        count: Variable = update(*operands, *([switch] if switch else []))
        return count

    def _rewrite(
        self, name: Any, change: Callable[[Variable, Variable], Variable], before: Hook, after: Hook
    ) -> None:
        def build(keys: Sequence[str]) -> list[Variable]:
            pairs = ((Variable._on(self._parameters[k].data), self._gradient(k)) for k in keys)
            return [F.assign(g, change(w, g)) for w, g in pairs]

        self._run(name, build, before, after)

    def _run(
        self,
        name: Any,
        build: Callable[[Sequence[str]], Sequence[Variable]],
        before: Hook = None,
        after: Hook = None,
        results: bool = False,
    ) -> Sequence[Variable]:
        """Run the graph that `build` makes for the touched parameters. `name` identifies it."""
        arrays = {
            key: (w._data._storage, w._grad._storage)
            for key, w in self._parameters.items()
            if w._grad is not None and not w._grad._storage.blank
        }

        def program() -> tuple[Job, Runner]:
            with CONTEXT.scope(self._context), AUTO_FORWARD.scope(False):
                roots = tuple(build(list(arrays)))
            job = Job(roots, _EFFECTS_ONLY) if results else Job((), _EFFECTS_ONLY, update=roots)
            return job, Runner()

        if not arrays:
            return ()
        job, runner = self._programs.get((name, *arrays.values()), program)
        for _ in arrays if before else ():
            before and before()
        runner.run(job)
        for _ in arrays if after else ():
            after and after()
        return job.roots

    def _loss_scale(self, settings: UpdateSettings) -> NdArray | None:
        if settings.loss_scale == "dynamic":
            return self._scale.data
        return (
            None
            if settings.loss_scale is None
            else NdArray.from_numpy_array(np.float32(settings.loss_scale))
        )

    def _update_graph(
        self, touched: Collection[Storage], settings: UpdateSettings, context: Context
    ) -> tuple[Variable, ...]:
        keys = [key for key, w in self._parameters.items() if w.grad._storage in touched]
        if not keys:
            raise ValueError(
                "compile: the loss depends on none of the solver's parameters: call "
                "solver.set_parameters(nn.get_parameters()) after building the network"
            )
        with CONTEXT.scope(context.widened()), AUTO_FORWARD.scope(False):
            stored = grads = [self._gradient(key) for key in keys]
            if settings.communicator is not None:
                grads = settings.communicator._averaged(dict(zip(keys, grads, strict=True)))
            switch, last = None, []
            if settings.loss_scale == "dynamic":
                overflowed = gradients.has_special(*grads, inf=True, nan=True)
                unscale = 1 / self._scale
                grads, switch = [g * unscale for g in grads], 1 - overflowed
                last = [gradients.adapt_loss_scale(self._scale, self._streak, overflowed)]
            elif settings.loss_scale is not None:
                grads = [g / settings.loss_scale for g in grads]
            if settings.clip_norm is not None:
                factor = gradients.clip_factor(*grads, limit=settings.clip_norm)
                grads = [g * factor for g in grads]
            if settings.weight_decay:
                weights = (Variable._on(self._parameters[key].data) for key in keys)
                grads = [g + w * settings.weight_decay for g, w in zip(grads, weights, strict=True)]
            if grads is not stored:
                grads = list(map(F.assign, stored, grads))
            return (*(self._update(k, g, switch) for k, g in zip(keys, grads, strict=True)), *last)
