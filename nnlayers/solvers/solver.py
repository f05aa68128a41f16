"""Solver: the parameters, their state, and the graphs that update them."""

from __future__ import annotations

import math
import numbers
import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

import nnlayers.functions as F
from nnlayers.graph.context import AUTO_FORWARD, CONTEXT
from nnlayers.graph.edits import edits
from nnlayers.graph.hooks import SOLVER_POST, SOLVER_PRE
from nnlayers.graph.storage import Storage
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Keep, Options
from nnlayers.plan.numbering import UpdateGraph
from nnlayers.runtime.recent import Recent
from nnlayers.runtime.runner import Runner
from nnlayers.runtime.step import UpdateSettings
from nnlayers.services import services
from nnlayers.solvers import gradients, models
from nnlayers.solvers.accumulation import PartialSums
from nnlayers.solvers.trainer import Trainer, inlined
from nnlayers.solvers.update import Update, rule_of

__all__ = ["Solver", "SolverState"]

Hook = Callable[[], object] | None
_EFFECTS_ONLY = Options(forward=Keep.NONE, saves_state=False)


def _as_number(value: Any, name: str) -> Any:
    """`value`, or the one element of an array."""
    if isinstance(value, (np.ndarray, np.bool_)) and value.size == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return value


class _Number:
    """A number that plans read from memory, so that changing it plans nothing anew."""

    def __init__(self) -> None:
        self.value = 0.0
        self.variable = Variable.from_numpy_array(np.float64(0))

    def set(self, value: float, name: str) -> Variable:
        if value != self.value:
            value = _as_number(value, name)
            if not math.isfinite(value):
                raise ValueError(f"{name} must be finite, got {value}")
            self.variable.d = self.value = float(value)
        return self.variable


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

    A solver of your own passes its hyperparameters to `__init__`, names its `state_names`, and
    defines a static method `rule(w, g, *states, t, lr, **hyperparameters)`, as a formula or with
    `F` calls, that returns the new weight and the new states. `t` is 1 in the first update.
    """

    rule: ClassVar[Any]
    #: The arrays that it keeps for each parameter, in the order in which `rule` takes them.
    state_names: tuple[str, ...] = ()
    #: Set if `rule` takes the rate of weight decay after `lr`. The hyperparameter `wd` is then
    #: that rate's default, and is not passed by name.
    fuses_decay = False
    #: Set if the rule takes `per_rate`, the inverse of the initial learning rate.
    _follows_schedule = False

    def __init__(self, **info: Any) -> None:
        """`info` holds the hyperparameters, the learning rate first."""
        # This calls no public method, since a subclass's may need the rest of its own `__init__`.
        kind = type(self).__name__
        info = {name: _as_number(value, f"{kind}: {name}") for name, value in info.items()}
        self._context = CONTEXT.get().widened()
        self._settings = dict(info)
        self._rate_name = next(iter(info), "lr")
        self._initial_rate: float = self._settings.pop(self._rate_name, 0.0)
        if self._follows_schedule and self._initial_rate == 0:
            raise ValueError(
                f"{kind}: {self._rate_name} must not be 0, since later rates count relative to "
                "it: pass the peak rate, then call set_learning_rate"
            )
        self._parameters: OrderedDict[str, Variable] = OrderedDict()
        self._states: OrderedDict[str, SolverState] = OrderedDict()
        self._rate, self._decay, self._factor, self._limit = (_Number() for _ in range(4))
        self._next_decay: float | None = None
        self._scale, self._streak = Variable(), Variable()
        self._scale.d = gradients.INITIAL_LOSS_SCALE
        self._sums = PartialSums()
        self._models: dict[str, models.Model] = {}
        self._revision = 0
        self._changed()
        self._rate.set(self._initial_rate, "learning_rate")

    def __repr__(self) -> str:
        return f"<{self.name}, rate {self._rate.value:g}, {len(self._parameters)} parameters>"

    def _changed(self) -> None:
        self._revision += 1
        self._programs: Recent[tuple[Job, Runner]] = Recent(16)
        edits.note()

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def info(self) -> dict[str, Any]:
        """The arguments with which it was made."""
        return {self._rate_name: self._initial_rate, **self._settings}

    def learning_rate(self) -> float:
        return self._rate.value

    def set_learning_rate(self, learning_rate: float) -> None:
        """Takes effect at the next update, compiled or not."""
        self._rate.set(learning_rate, "learning_rate")

    @property
    def accumulated(self) -> int:
        """How many calls of compiled steps have added their gradients since the last update."""
        return self._sums.calls

    def discard_accumulated(self) -> None:
        """Forget the gradients of those calls, so that the next call starts a new sum."""
        self._sums.clear()

    def set_parameters(
        self, param_dict: Mapping[str, Variable], reset: bool = True, retain_state: bool = False
    ) -> None:
        """Update these parameters, in place of the present ones unless `reset` is False.

        Their state starts anew. With `retain_state`, a known name of the same shape keeps it.
        """
        self._set_parameters(param_dict, reset, retain_state)

    def _set_parameters(
        self, param_dict: Mapping[str, Variable], reset: bool = True, retain_state: bool = False
    ) -> None:
        if not hasattr(param_dict, "items"):
            raise TypeError(
                "set_parameters: param_dict must map names to Variables, got "
                f"{type(param_dict).__name__}"
            )
        given = dict(param_dict.items())
        parameters = OrderedDict(() if reset else self._parameters)
        parameters.update(given)
        owners: dict[Storage, str] = {}
        for key, parameter in parameters.items():
            if not isinstance(parameter, Variable):
                raise TypeError(
                    f"set_parameters: {key!r} must be a Variable, got {type(parameter).__name__}"
                )
            if owners.setdefault(parameter.data._storage, key) != key:
                first = owners[parameter.data._storage]
                raise ValueError(
                    f"set_parameters: {first!r} and {key!r} are one parameter: drop one"
                )
        states = OrderedDict()
        for key, parameter in parameters.items():
            known = key in self._states and self._parameters[key].shape == parameter.shape
            kept = known and (retain_state or key not in given)
            states[key] = self._states[key] if kept else self._fresh_state(key, parameter)
        # A partial sum is a gradient, so it follows its parameter even where the state starts anew.
        former = {w.data._storage: key for key, w in self._parameters.items()}
        self._sums.rename({key: former[s] for s, key in owners.items() if s in former})
        unchanged = {k: m for k, m in self._models.items() if k in parameters and k not in given}
        self._models = unchanged | models.models_of(given)
        self._parameters, self._states = parameters, states
        self._changed()

    def setup(self, params: Mapping[str, Variable]) -> None:
        """The old name of `set_parameters`."""
        self.set_parameters(params)

    def initial_state(self, parameter: Variable) -> Mapping[str, ArrayLike]:
        """First values, of any shape, for the states that are not zeros of `parameter`'s shape.

        An override may raise a ValueError to refuse the parameter.
        """
        return {}

    def _fresh_state(self, key: str, parameter: Variable) -> SolverState:
        try:
            initial = self.initial_state(parameter)
        except ValueError as error:
            raise ValueError(f"set_parameters: {key!r}: {error}") from error
        if unknown := set(initial).difference(self.state_names):
            raise ValueError(
                f"{self.name}: initial_state gives {min(unknown)!r}, not in state_names"
            )
        state, dtype = SolverState(), self._context.dtype
        for name in self.state_names:
            if name in initial:
                state.pstate[name] = Variable.from_numpy_array(np.asarray(initial[name], dtype))
            else:
                state.pstate[name] = Variable._blank(parameter.shape, dtype)
        return state

    def get_parameters(self) -> OrderedDict[str, Variable]:
        return OrderedDict(self._parameters)

    def remove_parameters(self, keys: Iterable[str]) -> None:
        removed = {keys} if isinstance(keys, str) else set(keys)
        kept = {key: w for key, w in self._parameters.items() if key not in removed}
        self.set_parameters(kept, retain_state=True)

    def clear_parameters(self) -> None:
        self.set_parameters({})

    def get_states(self) -> OrderedDict[str, SolverState]:
        return OrderedDict(self._states)

    def save_states(self, path: str | os.PathLike[str]) -> None:
        """Write the states and step counts, without hyperparameters, as .h5 or .protobuf."""
        services.state_files.save(self, path)

    def load_states(self, path: str | os.PathLike[str]) -> None:
        """Read what `save_states` wrote, after `set_parameters`. A failure changes nothing."""
        services.state_files.load(self, path)

    def set_states_to_protobuf(self, optimizer: Any) -> None:
        """Put the states into an Optimizer message."""
        services.state_files.to_protobuf(self, optimizer)

    def set_states_from_protobuf(self, optimizer_proto: Any) -> None:
        """Take the states from an Optimizer message."""
        services.state_files.from_protobuf(self, optimizer_proto)

    def set_states(self, states: Mapping[str, SolverState]) -> None:
        """Copy `states`, as `get_states` gives them. If any does not fit, nothing changes."""
        own = self.get_states()
        for key, state in states.items():
            if key not in own:
                raise ValueError(f"set_states: no parameter {key!r}: call set_parameters first")
            have, want = (
                {name: x.shape for name, x in each.pstate.items()} for each in (state, own[key])
            )
            if have != want:
                raise ValueError(f"set_states: {key!r} has states {have}, expected {want}")
        for key, state in states.items():
            own[key].t = state.t
            for name, target in own[key].pstate.items():
                target.d = state.pstate[name].data.get_data("r", self._context.dtype)

    @inlined
    def zero_grad(self) -> None:
        """Set every gradient to 0, lazily. The partial sums of compiled steps stay."""
        for parameter in self._parameters.values():
            parameter.grad._storage.fill(0)

    @inlined
    def update(self, update_pre_hook: Hook = None, update_post_hook: Hook = None) -> None:
        """Take one step, by `.g`. Each hook is called once for each parameter that moves."""
        self._warn_if_empty()
        if self._sums.calls and not self._active():
            raise RuntimeError(
                "update: no parameter has a gradient in .g, and only a compiled step applies the "
                "partial sums of accumulate=: call one with accumulate=1 to end a sum early"
            )
        decay, self._next_decay = self._next_decay, None
        if self.fuses_decay:
            self._decay.set(self._decay_rate(decay), "decay_rate")

        def build(keys: Sequence[str]) -> list[Variable]:
            return [self._update(k, self._gradient(k), self._decay.variable) for k in keys]

        self._run("update", build, update_pre_hook, update_post_hook)

    def _warn_if_empty(self) -> None:
        # No error, since nnabla's scripts update solvers whose group of parameters may be empty.
        if not self._parameters:
            warnings.warn(
                f"{self.name} has no parameters, so it updates nothing: call set_parameters after "
                "the network has been built, which for a Module is its first call",
                stacklevel=3,
            )

    def weight_decay_is_fused(self) -> bool:
        """Whether decay is part of the update, and leaves the gradients alone."""
        return self.fuses_decay

    @inlined
    def weight_decay(
        self, decay_rate: float, pre_hook: Hook = None, post_hook: Hook = None
    ) -> None:
        """Add `decay_rate` times each parameter to its gradient.

        Where decay is fused, this instead sets its rate for the next update alone.
        """
        if self.fuses_decay:
            self._next_decay = decay_rate
        elif decay_rate:
            rate = self._decay.set(decay_rate, "decay_rate")

            def decay(keys: Sequence[str], grads: Sequence[Variable]) -> list[Variable]:
                return [self._decayed(key, g, rate) for key, g in zip(keys, grads, strict=True)]

            self._rewrite("decay", decay, pre_hook, post_hook)

    @inlined
    def scale_grad(self, scale: float, pre_hook: Hook = None, post_hook: Hook = None) -> None:
        """Multiply every gradient by `scale`."""
        factor = self._factor.set(scale, "scale")
        self._rewrite("scale", lambda _, grads: [g * factor for g in grads], pre_hook, post_hook)

    def clip_grad_by_norm(
        self, clip_norm: float, pre_hook: Hook = None, post_hook: Hook = None
    ) -> None:
        """Scale each gradient whose norm is above `clip_norm` down to it. 0 clips nothing."""
        if self._set_limit(clip_norm):

            def clip(_: Sequence[str], grads: Sequence[Variable]) -> list[Variable]:
                return [gradients.clipped([g], self._limit.variable)[0] for g in grads]

            self._rewrite("clip", clip, pre_hook, post_hook)

    @inlined
    def clip_grad_by_global_norm(self, clip_norm: float) -> None:
        """As `clip_grad_by_norm`, but for the joint norm of all gradients, with one factor."""
        if self._set_limit(clip_norm):
            limit = self._limit.variable
            self._rewrite("clip all", lambda _, grads: gradients.clipped(grads, limit))

    def _set_limit(self, clip_norm: float) -> bool:
        if not clip_norm >= 0:
            raise ValueError(f"clip_norm must not be negative, got {clip_norm}")
        clips = 0 < clip_norm < math.inf
        if clips:
            self._limit.set(clip_norm, "clip_norm")
        return clips

    def check_inf_grad(self, pre_hook: Hook = None, post_hook: Hook = None) -> bool:
        """Whether any gradient holds an infinity. It waits for the device."""
        return self._finds(pre_hook, post_hook, inf=True, nan=False)

    def check_nan_grad(self, pre_hook: Hook = None, post_hook: Hook = None) -> bool:
        """Whether any gradient holds a NaN. It waits for the device."""
        return self._finds(pre_hook, post_hook, inf=False, nan=True)

    @inlined
    def check_inf_or_nan_grad(self, pre_hook: Hook = None, post_hook: Hook = None) -> bool:
        """Whether any gradient holds an infinity or a NaN. It waits for the device."""
        return self._finds(pre_hook, post_hook, inf=True, nan=True)

    def _finds(self, before: Hook, after: Hook, inf: bool, nan: bool) -> bool:
        def build(keys: Sequence[str]) -> list[Variable]:
            return [gradients.has_special(*map(self._gradient, keys), inf=inf, nan=nan)]

        found = self._run(("find", inf, nan), build, before, after, results=True)
        return any(flag.data.get_data("r") > 0 for flag in found)

    def _decay_rate(self, given: float | None) -> float:
        return float(self._settings.get("wd", 0)) if given is None else given

    def _arguments(self) -> dict[str, Any]:
        """What the rule takes by name."""
        arguments = dict(self._settings)
        if self.fuses_decay:
            arguments.pop("wd", None)
        return arguments | ({"per_rate": 1 / self._initial_rate} if self._follows_schedule else {})

    def _weight(self, key: str) -> Variable:
        return Variable._on(self._parameters[key].data)

    def _gradient(self, key: str) -> Variable:
        return Variable._on(self._parameters[key].grad)

    def _decayed(self, key: str, gradient: Variable, rate: Variable | float) -> Variable:
        return gradient + self._weight(key) * rate

    def _update(
        self, key: str, gradient: Variable, decay: Variable, switch: Variable | None = None
    ) -> Variable:
        state, settings = self._states[key], tuple(self._arguments().items())
        arrays = (self._weight(key), gradient, *(state.pstate[n] for n in self.state_names))
        rates = (self._rate.variable, decay) if self.fuses_decay else (self._rate.variable,)
        update = Update(self.name, rule_of(type(self)), settings, len(arrays), switch is not None)
        switches = () if switch is None else (switch,)
        count: Variable = update(*arrays, state._count, *rates, *switches)
        return count

    def _rewrite(
        self,
        name: str,
        change: Callable[[Sequence[str], Sequence[Variable]], Sequence[Variable]],
        before: Hook = None,
        after: Hook = None,
    ) -> None:
        def build(keys: Sequence[str]) -> list[Variable]:
            stored = [self._gradient(key) for key in keys]
            return list(map(F.assign, stored, change(keys, stored)))

        self._run(name, build, before, after)

    def _active(self) -> dict[str, tuple[Storage, ...]]:
        """The storage that an update reads, for each parameter that it does not skip."""
        return {
            key: (w._data._storage, w._grad._storage)
            for key, w in self._parameters.items()
            if w._grad is not None and not w._grad._storage.blank
        }

    def _run(
        self,
        name: Any,
        build: Callable[[Sequence[str]], Sequence[Variable]],
        before: Hook = None,
        after: Hook = None,
        results: bool = False,
    ) -> Sequence[Variable]:
        """Run the graph that `build` makes for the touched parameters. `name` identifies it."""
        arrays = self._active()

        def program() -> tuple[Job, Runner]:
            with CONTEXT.scope(self._context), AUTO_FORWARD.scope(False):
                roots = tuple(build(list(arrays)))
            if results:
                return Job(roots, _EFFECTS_ONLY), Runner()
            return Job((), _EFFECTS_ONLY, update=UpdateGraph(roots)), Runner()

        if not arrays:
            return ()
        job, runner = self._programs.get((name, *arrays.values()), program)
        before, after = SOLVER_PRE.before(before), SOLVER_POST.after(after)
        for _ in arrays if before else ():
            before and before()
        runner.run(job)
        for _ in arrays if after else ():
            after and after()
        return job.roots

    @staticmethod
    def _trainer(solvers: Sequence[Solver], settings: UpdateSettings) -> Trainer:
        return Trainer(solvers, settings)
