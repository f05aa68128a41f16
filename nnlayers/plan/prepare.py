"""Runs each stage's own `setup`, now that layouts are known, and gives it its scratch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnlayers.graph.extension import load_extension
from nnlayers.plan.fused_loop import FusedLoop
from nnlayers.plan.stage import Buffer, Ref, Stage
from nnlayers.plan.transfer import report_fallback


def set_up_kernels(stages: Sequence[Stage]) -> list[Stage]:
    # Loops first: they compile in the background while other kernels are tuned.
    loops = {s: set_up(s) for s in stages if isinstance(s.function, FusedLoop)}
    stages = [loops.get(stage) or set_up(stage) for stage in stages]
    for name in dict.fromkeys(stage.extension for stage in stages):
        load_extension(name).build([stage.function for stage in stages if stage.extension == name])
    return stages


def set_up(stage: Stage) -> Stage:
    function = stage.function
    specs = tuple(ref.spec for ref in stage.inputs[: len(stage.inputs) - stage.absorbed])
    is_loop = isinstance(function, FusedLoop)
    if is_loop:
        candidates = function._candidates([stage.extension])
        function = next((f for f in candidates if f.accepts(specs)), function)
        stage = replace(stage, function=function, extension=function.extension)
        report_fallback(stage)
    if function.extension == "numpy":
        return stage
    scratch = function.setup(specs)[0 if is_loop else len(stage.outputs) :]
    refs = (Ref(Buffer(s.size, s.dtype, stage.memory), s.shape, s.strides) for s in scratch)
    return replace(stage, outputs=(*stage.outputs, *refs), scratch=len(scratch))
