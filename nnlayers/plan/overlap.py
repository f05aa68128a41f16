"""Moves each exchange of gradients out of the update, to where its gradients are ready."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnlayers.graph.elementwise import Elementwise
from nnlayers.plan.bundle import launch_together
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.ops import Phase
from nnlayers.plan.stage import Collective, Stage, hazards


def overlap_collectives(stages: Sequence[Stage]) -> list[Stage]:
    """The exchanges keep their order, and take along the kernels that prepare their inputs."""
    update = next((i for i, s in enumerate(stages) if s.phase is Phase.UPDATE), len(stages))
    exchanges = [i for i in range(update, len(stages)) if stages[i].is_collective]
    if not exchanges:
        return list(stages)
    after = hazards(stages, in_turn=False)
    place = sum(stage.phase is Phase.FORWARD for stage in stages)
    moved: set[int] = set()
    before: dict[int, list[Stage]] = {}
    endings: list[Stage] = []
    for exchange in exchanges:
        feeders, fixed = _feeders(stages, after, exchange, moved)
        place = max(place, max(fixed, default=-1) + 1)
        feeders = [i for i in feeders if i >= place]
        moved.update(feeders, [exchange])
        moving = before.setdefault(place, [])
        moving += [stages[i] for i in feeders if i < update]
        packing = [i for i in feeders if i >= update]
        if all(isinstance(stages[i].function, KernelCall) for i in packing):
            moving += launch_together(stages, after, packing)
        else:
            moving += [stages[i] for i in packing]
        stage = stages[exchange]
        assert isinstance(stage.function, Collective)
        start, *ending = stage.function.halves() or (stage.function,)
        moving.append(replace(stage, function=start))
        endings += [replace(stage, function=function) for function in ending]
    before.setdefault(update, []).extend(endings)

    ordered: list[Stage] = []
    for position, stage in enumerate(stages):
        ordered += (replace(s, phase=Phase.BACKWARD) for s in before.get(position, ()))
        if position not in moved:
            ordered.append(stage)
    return ordered


def _feeders(
    stages: Sequence[Stage], after: list[set[int]], exchange: int, moved: set[int]
) -> tuple[list[int], set[int]]:
    """The stages behind `exchange` that can move up with it, and the others that they need."""
    feeders: set[int] = set()
    fixed: set[int] = set()
    stack = list(after[exchange])
    while stack:
        position = stack.pop()
        if position in feeders or position in moved:
            continue
        stage = stages[position]
        is_generated = isinstance(stage.function, (KernelCall, Elementwise))
        if stage.phase is Phase.UPDATE or (stage.phase is Phase.BACKWARD and is_generated):
            feeders.add(position)
            stack += after[position]
        else:
            fixed.add(position)
    return sorted(feeders), fixed
