"""`nn.kernel_source`: the code that a function compiles to. It needs no GPU and no compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from nnlayers.graph.context import AUTO_FORWARD, CONTEXT, Context
from nnlayers.graph.extension import load_extension
from nnlayers.graph.function import Function
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.variable import Variable
from nnlayers.plan.job import Job, Keep, Leaves, Options
from nnlayers.plan.pipeline import run_passes
from nnlayers.plan.trace import Trace
from nnlayers.runtime.prepare import set_up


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
    if language == "cuda":
        from nnlayers.cuda.no_gpu import NO_DEVICE

        context, texts = Context([f"cuda:{type_config}"], device_id=NO_DEVICE), _cuda_texts
    elif language == "c":
        context, texts = Context([f"cpu:{type_config}"]), _c_texts
    else:
        raise ValueError(f"kernel_source: language must be 'c' or 'cuda', got {language!r}")

    load_extension(context.extension)  # Its subclasses must be known before the graph is built.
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
        for text in texts(stage.function):
            parts.append(
                f"// {stage.phase.name.lower()}: {' '.join(names.split())}\n{text.strip()}\n"
            )
    return "\n".join(parts)


def _c_texts(function: Function) -> Iterator[str]:
    from nnlayers.cpu.kernel import Native

    if isinstance(function, Native):
        yield from (unit.body for unit in function.units())


def _cuda_texts(function: Function) -> Iterator[str]:
    from nnlayers.cuda.kernel import Kernel, read_source

    for value in vars(function).values():
        for kernel in value if isinstance(value, list) else [value]:
            if isinstance(kernel, Kernel):
                yield kernel.source.partition(read_source("prelude.cuh"))[2]
