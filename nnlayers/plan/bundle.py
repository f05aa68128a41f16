"""Launches independent generated kernels together, such as the updates of all parameters."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

from nnlayers.graph.extension import load_extension
from nnlayers.ir.kernel import KernelIR
from nnlayers.ir.symbols import estimate
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.ops import Phase
from nnlayers.plan.stage import Stage, hazards, share_only_pieces

# CUDA passes a kernel 4 KB of parameters. An address or a number takes 8 bytes, as does the
# address at which a kernel records faults.
_MAX_PARAMETERS = 4096 // 8 - 1
_SMALL_KERNEL = 1 << 16
_MOST_PIECES = 8
_LARGE_BUNDLE = 1 << 20
_URGENT_SHARE = 0.1


def bundle(stages: Sequence[Stage]) -> list[Stage]:
    """Moves the generated kernels that wait for no other kind of stage to their phase's start."""
    waits = hazards(stages)
    bundled: list[Stage] = []
    for _, numbered in itertools.groupby(enumerate(stages), key=lambda pair: pair[1].phase):
        phase = dict(numbered)
        # For each stage that moves, the last one of an earlier phase that it waits for.
        ready: dict[int, int] = {}
        for i, stage in phase.items():
            if _can_move_up(stage) and all(j in ready for j in waits[i] if j in phase):
                ready[i] = max(waits[i].difference(phase), default=-1)
        bundled += launch_together(stages, waits, sorted(ready, key=ready.__getitem__))
        bundled += _with_neighbours([stage for i, stage in phase.items() if i not in ready])
    return bundled


def _with_neighbours(stages: Sequence[Stage]) -> list[Stage]:
    """Launches together the neighbouring maps that write pieces of buffers."""
    runs: list[list[Stage]] = []
    for stage in stages:
        if runs and len(runs[-1]) < _MOST_PIECES and all(_go_together(s, stage) for s in runs[-1]):
            runs[-1].append(stage)
        else:
            runs.append([stage])
    return [merged for run in runs for merged in (_merged(run) if len(run) > 1 else run)]


def _go_together(first: Stage, second: Stage) -> bool:
    alike = _writes_piece(first) and _writes_piece(second) and _place(first) == _place(second)
    return alike and share_only_pieces(first, second)


def _writes_piece(stage: Stage) -> bool:
    if not _is_one_kernel(stage) or not load_extension(stage.extension).overlaps:
        return False
    return not _kernel(stage).swept and all(y.size < y.buffer.size for y in stage.outputs)


def _place(stage: Stage) -> Hashable:
    return stage.extension, stage.memory, _kernel(stage).real


def launch_together(
    stages: Sequence[Stage], waits: Sequence[set[int]], positions: Sequence[int]
) -> list[Stage]:
    """The generated kernels at `positions` in few launches, each after those that it waits for."""
    levels: dict[int, int] = {}
    for i in sorted(positions):
        earlier = [j for j in waits[i] if j in levels]
        steps = (levels[j] + (not share_only_pieces(stages[j], stages[i])) for j in earlier)
        levels[i] = max(steps, default=0)
    alike: dict[Hashable, list[Stage]] = {}
    for i in sorted(positions, key=levels.__getitem__):
        key = (levels[i], _place(stages[i]))
        alike.setdefault(key, []).append(stages[i])
    parts = (part for similar in alike.values() for part in _off_critical_path(similar))
    return [merged for part in parts for merged in _merged(part)]


def _off_critical_path(stages: list[Stage]) -> list[list[Stage]]:
    """Splits a large bundle, so that most of it runs beside the layers.

    Only the first layers' copies hold up the step's start, and only their updates its end.
    """
    sizes = list(itertools.accumulate(estimate(_kernel(stage).size) for stage in stages))
    if sizes[-1] < _LARGE_BUNDLE or not load_extension(stages[0].extension).overlaps:
        return [stages]
    share = 1 - _URGENT_SHARE if stages[0].phase is Phase.UPDATE else _URGENT_SHARE
    cut = bisect.bisect(sizes, share * sizes[-1])
    return [part for part in (stages[:cut], stages[cut:]) if part]


def _can_move_up(stage: Stage) -> bool:
    """Moving a large temporary up would hold its memory for longer."""
    if not _is_one_kernel(stage):
        return False
    size = _kernel(stage).size
    from_storage = any(ref.buffer.loaded and ref.size == size for ref in stage.inputs)
    early = stage.phase is Phase.FORWARD and from_storage
    return early or stage.phase is Phase.UPDATE or estimate(size) <= _SMALL_KERNEL


def _merged(stages: list[Stage]) -> list[Stage]:
    batches: list[list[Stage]] = [[]]
    parameters = 0
    passed: set[tuple[int, ...]] = set()  # Kernels with the same numbers share them.
    for stage in stages:
        # A reduction's scratch takes up to two more.
        kernel = _kernel(stage)
        arrays = len(stage.inputs + stage.outputs + kernel.launch_axes) + 2 * bool(kernel.swept)
        numbers = tuple(map(id, kernel.numbers))
        parameters += arrays + (0 if numbers in passed else len(numbers))
        if parameters > _MAX_PARAMETERS and batches[-1]:
            batches.append([])
            parameters, passed = arrays + len(numbers), set()
        batches[-1].append(stage)
        passed.add(numbers)
    return [batch[0] if len(batch) == 1 else _one_stage(batch) for batch in batches]


def _is_one_kernel(stage: Stage) -> bool:
    """The `overlap` pass has bundled some stages already."""
    return isinstance(stage.function, KernelCall) and len(stage.function.kernels) == 1


def _kernel(stage: Stage) -> KernelIR:
    assert isinstance(stage.function, KernelCall)
    (kernel,) = stage.function.kernels
    return kernel


def _one_stage(batch: list[Stage]) -> Stage:
    return replace(
        batch[0],
        function=KernelCall(map(_kernel, batch), batch[0].function.context),
        inputs=tuple(ref for stage in batch for ref in stage.inputs),
        outputs=tuple(ref for stage in batch for ref in stage.outputs),
        origins=tuple(origin for stage in batch for origin in stage.origins),
    )
