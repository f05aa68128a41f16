"""Runs each stage's own `setup`, now that layouts are known, and gives it its scratch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nnlayers.graph.extension import load_extension
from nnlayers.graph.function import Function, Specs
from nnlayers.graph.memory import Memory
from nnlayers.plan.decline import Call, Declined, call_of
from nnlayers.plan.fallback import report_fallback
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.stage import Buffer, Ref, Stage


class Prepared(NamedTuple):
    function: Function
    extension: str
    memory: Memory
    scratch: Specs


def set_up_kernels(stages: Sequence[Stage]) -> list[Stage]:
    """Collects every stage that declines, so that planning has to be repeated only once."""
    ready: dict[Stage, Stage] = {}
    declined: list[Call] = []
    # Generated kernels go first, so that they compile in the background while others are tuned.
    for stage in sorted(stages, key=lambda stage: not isinstance(stage.function, KernelCall)):
        try:
            ready[stage] = set_up(stage)
        except Declined as error:
            declined += error.calls or [call_of(type(stage.function), input_specs(stage))]
            reason = str(error)
    if declined:
        raise Declined(reason, declined)
    return [ready[stage] for stage in stages]


def build(stages: Sequence[Stage | Prepared]) -> None:
    for name in dict.fromkeys(stage.extension for stage in stages):
        load_extension(name).build([stage.function for stage in stages if stage.extension == name])


def input_specs(stage: Stage) -> Specs:
    return tuple([ref.spec for ref in stage.inputs[: len(stage.inputs) - stage.absorbed]])


def set_up(stage: Stage) -> Stage:
    function, extension, memory, scratch = prepared(stage, stage.function)
    stage = replace(stage, function=function, extension=extension)
    outputs = stage.outputs + scratch_refs(scratch, memory)
    return replace(stage, outputs=outputs, scratch=len(scratch)) if scratch else stage


def prepared(stage: Stage, function: Function) -> Prepared:
    """Sets up `function`, which is that of `stage` or a copy."""
    specs = input_specs(stage)
    is_generated = isinstance(function, KernelCall)
    if is_generated:
        candidates = function._candidates([stage.extension])
        function = next((f for f in candidates if f.accepts(specs)), function)
        stage = replace(stage, function=function, extension=function.extension)
        report_fallback(stage)
    if function.extension == "numpy":
        return Prepared(function, stage.extension, stage.memory, ())
    scratch = function.setup(specs)[0 if is_generated else len(stage.outputs) :]
    return Prepared(function, stage.extension, stage.memory, scratch)


def scratch_refs(scratch: Specs, memory: Memory) -> tuple[Ref, ...]:
    return tuple([Ref(Buffer(s.size, s.dtype, memory), s.shape, s.strides) for s in scratch])
