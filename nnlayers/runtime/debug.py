"""Finding the first function that makes a NaN."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from nnlayers.graph.context import DEBUG_NANS as DEBUG_NANS
from nnlayers.graph.spec import Array, is_float
from nnlayers.plan.ops import Phase
from nnlayers.plan.stage import Stage

UNFUSED = frozenset({"fuse", "epilogue", "overlap", "bundle"})


def debug_nans(enabled: bool = True) -> AbstractContextManager[None]:
    """Inside the `with` block, the first function that gives a NaN raises FloatingPointError.

    The error names the function and the line that built it. Steps run unfused, and slowly.
    """
    return DEBUG_NANS.scope(enabled)


def raise_on_nan(stage: Stage, run: Callable[[], None], outputs: Sequence[Array]) -> None:
    run()
    if not stage.origins:
        return
    for output in outputs[: len(outputs) - stage.scratch]:
        if is_float(output.dtype) and np.isnan(stage.memory.to_host(output)).any():
            _, name, (file, line) = stage.origins[0]
            part = {Phase.BACKWARD: f"the gradient of {name}"}.get(stage.phase, name)
            raise FloatingPointError(f"{part}, built at {file}:{line}, gave NaN")
