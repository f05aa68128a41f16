"""Finds the functions of a module or a YAML file, and judges their gradients."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import inspect
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnlayers.functions import plugins
from nnlayers.graph.context import CONTEXT, Context
from nnlayers.graph.formula import Formula
from nnlayers.graph.function import Function
from nnlayers.graph.registry import OPERATIONS
from nnlayers.graph.variable import Variable, forward_all
from nnlayers.notation.loop_nest import LoopNest
from nnlayers.notation.yaml_functions import Loaded, load_functions
from nnlayers.transforms.gradient_check import GradientError, GradientReport, check_gradients
from nnlayers.transforms.samples import SHAPE, Sample, draw, guess_sample

_DOMAINS = ((-2.0, 2.0), (0.2, 0.8), (1.2, 2.8), (-0.8, -0.2))
_REFERENCE = Context(["numpy:double"])
_ELEMENTS = 12
_MOST_INPUTS = 4
_NEEDS_SAMPLE = "give it an nn.Sample in the module's list SAMPLES"


class Status(enum.Enum):
    OK = "ok"
    SKIPPED = "skipped"
    FAILED = "FAILED"


class Verdict(NamedTuple):
    status: Status
    note: str = ""
    order: int = 0
    report: GradientReport | None = None


def samples_in(target: str) -> list[tuple[str, Sample]]:
    """Each layer of a YAML file, a Python file or a module, by name, with its sample."""
    path = Path(target)
    members: Mapping[str, Any]
    if path.suffix.lower() in (".yaml", ".yml"):
        members = vars(load_functions(path))
    elif path.suffix == ".py":
        sys.path.insert(0, str(path.parent))  # As when Python runs it.
        members = runpy.run_path(target, run_name=path.stem)
    else:
        sys.path.insert(0, "")
        members = vars(importlib.import_module(target))
    return samples_among(members)


def plugin_samples() -> list[tuple[str, Sample]]:
    """The layers in the modules that add functions to F."""
    found = []
    for module in dict.fromkeys(entry.module for entry in plugins.installed().values()):
        entries = [entry for entry in plugins.installed().values() if entry.module == module]
        layers = samples_among(vars(importlib.import_module(module)))
        found += layers or [(entry.name, guess_sample(entry.load())) for entry in entries]
    return found


def samples_among(members: Mapping[str, Any]) -> list[tuple[str, Sample]]:
    names = {id(member): name for name, member in members.items()}
    stated = list(members.get("SAMPLES", ()))
    if not all(isinstance(sample, Sample) for sample in stated):
        raise TypeError("SAMPLES must be a list of nn.Sample")
    found = [(names.get(id(s.function)) or _name_of(s.function), s) for s in stated]
    covered = {id(f) for s in stated for f in (s.function, type(s.function))}
    covered.update(map(id, OPERATIONS.values()))
    for name, layer in _layers(members):
        if id(layer) not in covered:
            covered.add(id(layer))
            found.append(
                (name, _of_class(layer) if isinstance(layer, type) else guess_sample(layer))
            )
    return found


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _layers(members: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, member in members.items():
        if name.startswith("_"):
            continue
        if isinstance(member, Loaded):
            yield from vars(member).items()
        elif inspect.isclass(member):
            own = not member.__module__.startswith("nnlayers.")
            if own and issubclass(member, Function) and member.extension == "numpy":
                yield name, member
        elif callable(member) and any(
            isinstance(f, (Formula, LoopNest)) for f in (member, getattr(member, "__wrapped__", 0))
        ):
            yield name, member


def _of_class(definition: type[Function]) -> Sample:
    """With default arguments, and the fewest inputs that it takes."""

    def call(*inputs: Variable) -> Any:
        return definition()(*inputs)

    for count in range(1, _MOST_INPUTS + 1):
        with contextlib.suppress(Exception):
            call(*(Variable(SHAPE) for _ in range(count)))
            return Sample(call, [SHAPE] * count)
    return Sample(call, [SHAPE])


def judge(sample: Sample, context: Context, order: int) -> Verdict:
    order = order if sample.order is None else min(order, sample.order)
    if order == 0:
        return Verdict(Status.SKIPPED, "no gradient, or a stated one")
    call = functools.partial(sample.function, **sample.arguments)
    try:
        arrays = draw(sample, finite_domain(sample))
    except Exception as error:
        return Verdict(Status.FAILED, f"{_summary(error)}; {_NEEDS_SAMPLE}")
    check = functools.partial(
        check_gradients, call, arrays, order, wrt=sample.wrt, max_elements=_ELEMENTS
    )
    note = ""
    try:
        try:
            report = check(context=context.replace(fallback=False))
        except NotImplementedError:
            report = check(context=context)
            note = f"on NumPy: it has no {context.extension} kernel for float64"
    except GradientError as error:
        if _is_flat(sample, arrays):
            return Verdict(Status.SKIPPED, "piecewise constant, with a stated gradient")
        return Verdict(Status.FAILED, str(error).partition(": ")[2], order)
    except Exception as error:
        return Verdict(Status.FAILED, _summary(error), order)
    if not report.checked:
        return Verdict(Status.FAILED, f"no derivative at any point tried; {_NEEDS_SAMPLE}", order)
    return Verdict(Status.OK, note, order, report)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _evaluate(sample: Sample, arrays: list[Any]) -> list[np.ndarray]:
    inputs = [None if a is None else Variable.from_numpy_array(a) for a in arrays]
    with CONTEXT.scope(_REFERENCE):
        returned = sample.function(*inputs, **sample.arguments)
    outputs = returned if isinstance(returned, (tuple, list)) else [returned]
    forward_all(outputs)
    return [y.d for y in outputs]


def finite_domain(sample: Sample) -> tuple[float, float]:
    """A range of inputs in which the outputs are finite. Failing that, the first one tried."""
    domains = [sample.domain] if sample.domain else _DOMAINS
    for domain in domains:
        if all(np.isfinite(y).all() for y in _evaluate(sample, draw(sample, domain))):
            return domain
    return domains[0]


def _is_flat(sample: Sample, arrays: list[Any]) -> bool:
    """Whether small moves of the inputs leave every output as it is, and finite."""
    rng = np.random.default_rng(0)
    moved = [
        a + rng.uniform(-1e-6, 1e-6, a.shape) if a is not None and a.dtype.kind == "f" else a
        for a in arrays
    ]
    pairs = zip(_evaluate(sample, arrays), _evaluate(sample, moved), strict=True)
    return all(np.array_equal(a, b) and np.isfinite(a).all() for a, b in pairs)
