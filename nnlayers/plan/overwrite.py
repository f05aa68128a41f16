"""Copies a storage's old value aside where it is still needed after the plan overwrites it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnlayers.graph.elementwise import Elementwise
from nnlayers.ir.expression import arguments_of
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.kernels import as_groups
from nnlayers.plan.layout import copy_stage
from nnlayers.plan.stage import Buffer, Ref, Stage, flat


def can_overwrite(stage: Stage, position: int, output: Ref) -> bool:
    """Whether `output` may lie on top of the stage's input at `position`."""
    source, function = stage.inputs[position], stage.function
    if source.window != output.window or source.buffer.dtype != output.buffer.dtype:
        return False
    if not isinstance(function, KernelCall):
        return isinstance(function, Elementwise)
    kernel = function.kernels[0]
    if len(function.kernels) > 1 or kernel.is_scan or kernel.is_contraction:
        return False
    if not kernel.swept or kernel.is_swept(source.strides):
        return True
    # Other threads may still be sweeping when one stores a reduction's result.
    terms = [term for e in kernel.reductions for term in e.args]
    stored = [kernel.results[k] for sweep in kernel.sweeps for k in sweep.stores]
    return all(e.payload != position for e in arguments_of(terms + stored))


def protect_old_values(stages: Sequence[Stage]) -> list[Stage]:
    first_write: dict[int | None, tuple[int, Ref]] = {}
    for position, stage in enumerate(stages):
        for ref in stage.outputs:
            first_write.setdefault(ref.buffer.slot, (position, ref))

    copies: dict[Buffer, Buffer] = {}
    before: dict[int, list[Stage]] = {}
    safe = []
    for position, stage in enumerate(stages):
        inputs = list(stage.inputs)
        for i, ref in enumerate(inputs):
            old = ref.buffer
            if not old.loaded or old.slot not in first_write or not old.size:
                continue
            written_at, output = first_write[old.slot]
            if written_at > position:
                continue
            whole = output.size == old.size
            if written_at == position and whole and can_overwrite(stage, i, output):
                continue
            if old not in copies:
                copies[old] = replace(old, slot=None, loaded=False)
                copy = replace(_copying(stage, old, copies[old]), phase=stages[written_at].phase)
                before.setdefault(written_at, []).append(copy)
            inputs[i] = ref._replace(buffer=copies[old])
        safe.append(stage.reading(tuple(inputs)))
    return [s for position, stage in enumerate(safe) for s in (*before.get(position, ()), stage)]


def _copying(reader: Stage, source: Buffer, target: Buffer) -> Stage:
    """The fuser has run already, so the copy becomes a kernel here."""
    copy = copy_stage(reader, flat(source), flat(target), ())
    (group,) = as_groups([copy])
    return copy if group is None else group.as_stage({target}, {target}, {})
