"""`nn.kernel_source`: the code that a function compiles to. It needs no GPU and no compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, NO_DEVICE, Context
from nnlayers.graph.extension import load_extension
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Keep, Leaves, Options
from nnlayers.plan.pipeline import run_passes
from nnlayers.plan.trace import Trace
from nnlayers.runtime.prepare import set_up

_EXTENSIONS = {"c": ("cpu", "0"), "cuda": ("cuda", NO_DEVICE)}


def kernel_source(
    function: Callable[..., Any],
    *shapes: Sequence[int],
    language: Literal["c", "cuda"] = "c",
    backward: bool = False,
    type_config: str = "float",
) -> str:
    """The kernels of `function` for inputs of `shapes`, without the headers that they all share.

    With `backward`, those of the first output's gradient follow. Where a GPU would use cuBLAS or
    cuDNN, this shows nnlayers' own kernel.
    """
    if language not in _EXTENSIONS:
        raise ValueError(f"kernel_source: language must be 'c' or 'cuda', got {language!r}")
    name, device_id = _EXTENSIONS[language]
    extension = load_extension(name)  # Its subclasses must be known before the graph is built.
    context = Context([f"{name}:{type_config}"], device_id=device_id)
    inputs = [Variable._blank(Variable(shape).shape, context.dtype) for shape in shapes]
    with CONTEXT.scope(context), AUTO_FORWARD.scope(False):
        returned = function(*(x.apply(need_grad=backward) for x in inputs))
    roots = tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)
    options = Options(Keep.NONE, Keep.NONE if backward else None, Leaves.OVERWRITE, hot=True)
    job = Job(roots, options, NdArray(roots[0].shape) if backward else None)
    parts = []
    stages, _, _ = run_passes(Trace(job), native=True)
    for stage in map(set_up, stages):
        names = ", ".join(dict.fromkeys(origin.name for origin in stage.origins))
        for text in extension.sources(stage.function):
            parts.append(
                f"// {stage.phase.name.lower()}: {' '.join(names.split())}\n{text.strip()}\n"
            )
    return "\n".join(parts)
