"""Gives a handwritten kernel the map that alone reads its output, to do as it stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnlayers.graph.extension import load_extension
from nnlayers.ir.expression import argument, substitute
from nnlayers.ir.kernel import Access, KernelIR, plain_store
from nnlayers.plan.kernel_call import KernelCall
from nnlayers.plan.layout import WritesAnywhere, on_axes_of
from nnlayers.plan.ops import Product
from nnlayers.plan.stage import Buffer, Ref, Stage, read_counts


class TakesEpilogue:
    """A base for a Function whose kernel can apply a map to its one output."""

    #: It has the output's axes. Its first load is the output, and the rest follow the inputs.
    epilogue: KernelIR | None = None

    def can_apply(self, epilogue: KernelIR) -> bool:
        return True


def rewrite_stages(stages: Sequence[Stage], may_fuse: bool) -> list[Stage]:
    """Lets each extension that generates kernels join some of them to kernels of its own."""
    chains = (load_extension(name).chain for name in {stage.extension for stage in stages})
    for extension in map(load_extension, sorted(set().union(*chains))):
        if extension.generates_kernels:
            stages = extension.rewrite_stages(stages, may_fuse)
    return list(stages)


def absorb_epilogues(stages: Sequence[Stage]) -> list[Stage]:
    reads = read_counts(stages)
    producers = {
        ref.buffer: stage
        for stage in stages
        if len(stage.outputs) == 1 and isinstance(stage.function, TakesEpilogue)
        for ref in stage.outputs
        if reads[ref.buffer] == 1 and ref.buffer.slot is None
    }
    replaced: dict[Stage, Stage | None] = {}
    for stage in stages:
        for position, ref in enumerate(stage.inputs):
            if ref.buffer in producers and stage not in replaced:
                merged = _absorbed(producers[ref.buffer], stage, position)
                if merged is not None:
                    # It takes the map's place, by which the map's other operands are ready.
                    replaced[producers[ref.buffer]], replaced[stage] = None, merged
    return [new for stage in stages if (new := replaced.get(stage, stage)) is not None]


def _plain_map(stage: Stage) -> KernelIR | None:
    """The stage's kernel, if it is a map of loads alone, with one store."""
    if not isinstance(stage.function, KernelCall) or len(stage.outputs) > 1:
        return None
    (kernel,) = stage.function.kernels
    checks = any(e.op == "checked" for e in kernel.nodes)
    return None if kernel.swept or kernel.positions or kernel.guards or checks else kernel


def _absorbed(producer: Stage, stage: Stage, position: int) -> Stage | None:
    kernel, function = _plain_map(stage), producer.function._copy()
    assert isinstance(function, TakesEpilogue)
    if kernel is None or producer.phase is not stage.phase:
        return None
    (output,), load, (store,) = producer.outputs, stage.inputs[position], stage.outputs
    whole = kernel.size == store.buffer.size == output.buffer.size
    if store.window != load.window or not whole or kernel.size < 2:
        return None
    others = [i for i in range(len(stage.inputs)) if i != position]
    operands = on_axes_of(output, kernel.shape, load, [stage.inputs[i] for i in others])
    if operands is None or kernel.real != function.context.wide_dtype:
        return None
    order = [position, *others]
    leaves = {e: argument(order.index(e.payload), e.kind) for e in kernel.arguments}
    loads = (
        Access(i, ref.buffer.dtype, ref.strides, alignment=ref.alignment)
        for i, ref in enumerate([output, *operands])
    )
    plain = plain_store(output.shape, store.buffer.dtype, kernel.real)
    function.epilogue = replace(
        plain, loads=tuple(loads), results=substitute(kernel.results, leaves)
    )
    if not function.can_apply(function.epilogue):
        return None
    return replace(
        producer,
        function=function,
        inputs=(*producer.inputs, *operands),
        outputs=(output._replace(buffer=store.buffer),),
        origins=tuple(dict.fromkeys(producer.origins + stage.origins)),
        absorbed=len(operands),
    )


def redirect_outputs(stages: Sequence[Stage]) -> list[Stage]:
    """Lets a kernel write straight to where its output would be copied, as in a concatenation."""
    reads = read_counts(stages)
    producers: dict[Buffer, tuple[int, int]] = {}
    kept: dict[int, Stage] = {}
    for number, stage in enumerate(stages):
        source = _copied_buffer(stage)
        if source is not None and source in producers and reads[source] == 1:
            at, position = producers[source]
            # A writer of the target that follows the kernel may be the fill that this piece covers.
            first_writer = producers.get(stage.outputs[0].buffer, (at,))[0]
            moved = _redirected(kept[at], position, stage) if first_writer <= at else None
            if moved is not None:
                kept[at] = moved
                continue
        kept[number] = stage
        for position, ref in enumerate(stage.outputs):
            producers.setdefault(ref.buffer, (number, position))
    return list(kept.values())


def _copied_buffer(stage: Stage) -> Buffer | None:
    """The temporary that `stage` copies whole into another one, if that is all it does."""
    if (kernel := _plain_map(stage)) is None or kernel.results[0] is not argument(0):
        return None
    (source,), (target,) = stage.inputs, stage.outputs
    if source.buffer.slot is not None or target.buffer.slot is not None:
        return None
    whole = kernel.size == source.size == source.buffer.size
    return source.buffer if whole and source.buffer.dtype == target.buffer.dtype else None


def _redirected(producer: Stage, position: int, copy: Stage) -> Stage | None:
    function = producer.function._copy()
    if not isinstance(function, (WritesAnywhere, Product)) or producer.phase is not copy.phase:
        return None
    (source,), outputs = copy.inputs, list(producer.outputs)
    targets = on_axes_of(outputs[position], source.shape, source, list(copy.outputs))
    if targets is None:
        return None
    (target,) = targets
    if isinstance(function, WritesAnywhere) and function.can_write(target.spec):
        function.redirected = {**function.redirected, position: target.spec}
    elif not (isinstance(function, Product) and _lies_alike(target, outputs[position])):
        return None
    outputs[position] = target
    return replace(producer, function=function, outputs=tuple(outputs))


def _lies_alike(window: Ref, whole: Ref) -> bool:
    """Whether a kernel cannot tell `window` from the buffer `whole`, as with a block of rows."""
    return window.strides == whole.strides and window.alignment == whole.alignment
