"""Offers each loop that alone reads a kernel's output to that kernel, to do as it stores."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nnlayers.kernels.expression import argument, arguments_of, substitute
from nnlayers.kernels.loop import Access, Epilogue
from nnlayers.plan.domain import align
from nnlayers.plan.fused_loop import FusedLoop
from nnlayers.plan.stage import Buffer, Ref, Stage


def absorb_epilogues(stages: Sequence[Stage]) -> list[Stage]:
    reads = Counter(ref.buffer for stage in stages for ref in stage.inputs)
    kernels = {
        ref.buffer: stage
        for stage in stages
        if len(stage.outputs) == 1 and stage.function._overrides("absorb")
        for ref in stage.outputs
        if reads[ref.buffer] == 1 and ref.buffer.slot is None
    }
    replaced: dict[Stage, Stage | None] = {}
    for stage in stages:
        for position, ref in enumerate(stage.inputs):
            if ref.buffer in kernels and stage not in replaced:
                merged = _absorbed(kernels[ref.buffer], stage, position)
                if merged is not None:
                    # It takes the loop's place, by which the loop's other operands are ready.
                    replaced[kernels[ref.buffer]], replaced[stage] = None, merged
    return [new for stage in stages if (new := replaced.get(stage, stage)) is not None]


def _absorbed(kernel: Stage, stage: Stage, position: int) -> Stage | None:
    if not isinstance(stage.function, FusedLoop) or kernel.phase is not stage.phase:
        return None
    (loop,), (output,), load = stage.function.loops, kernel.outputs, stage.inputs[position]
    if any(loop.reduced) or loop.positions or len(stage.outputs) > 1:
        return None
    (store,) = stage.outputs
    if store[1:] != load[1:] or not loop.size == store.buffer.size == output.buffer.size > 1:
        return None
    others = [i for i in range(len(stage.inputs)) if i != position]
    operands = _on_axes_of(output, loop.shape, load, [stage.inputs[i] for i in others])
    if operands is None or loop.real != kernel.function.context.wide_dtype:
        return None
    order = [position, *others]
    leaves = arguments_of(loop.results)
    (result,) = substitute(
        loop.results, {e: argument(order.index(e.payload), e.kind) for e in leaves}
    )
    accesses = tuple(Access(ref.buffer.dtype, ref.strides, ref.alignment) for ref in operands)
    if not kernel.function.absorb(Epilogue(result, store.buffer.dtype, accesses)):
        return None
    return replace(
        kernel,
        inputs=(*kernel.inputs, *operands),
        outputs=(output._replace(buffer=store.buffer),),
        origins=tuple(dict.fromkeys(kernel.origins + stage.origins)),
        absorbed=len(operands),
    )


def redirect_outputs(stages: Sequence[Stage]) -> list[Stage]:
    """Lets a kernel write straight to where its output would be copied, as in a concatenation."""
    reads = Counter(ref.buffer for stage in stages for ref in stage.inputs)
    producers: dict[Buffer, tuple[int, int]] = {}
    kept: dict[int, Stage] = {}
    for number, stage in enumerate(stages):
        source = _copied_buffer(stage)
        if (
            source is not None
            and source in producers
            and reads[source] == 1
            and source.slot is None
        ):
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
    if not isinstance(stage.function, FusedLoop) or (len(stage.inputs), len(stage.outputs)) != (
        1,
        1,
    ):
        return None
    (loop,), (source,), (target,) = stage.function.loops, stage.inputs, stage.outputs
    plain = loop.results[0] is argument(0) and source.buffer.dtype == target.buffer.dtype
    whole = loop.size == source.size == source.buffer.size and target.buffer.slot is None
    return source.buffer if plain and whole and not loop.positions else None


def _redirected(kernel: Stage, position: int, copy: Stage) -> Stage | None:
    if not kernel.function._overrides("redirect") or kernel.phase is not copy.phase:
        return None
    (source,), output = copy.inputs, kernel.outputs[position]
    targets = _on_axes_of(output, source.shape, source, list(copy.outputs))
    if targets is None or not kernel.function.redirect(position, targets[0].spec):
        return None
    outputs = (*kernel.outputs[:position], targets[0], *kernel.outputs[position + 1 :])
    return replace(kernel, outputs=outputs)


def _on_axes_of(
    output: Ref, domain: tuple[int, ...], load: Ref, operands: list[Ref]
) -> list[Ref] | None:
    """The loop's `operands` with one stride for each axis of `output`, if they have one."""
    axes = [axis for axis, n in enumerate(output.shape) if n > 1]
    shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in output[1:3])
    mappings = align(shape, strides, domain, load.strides)
    if mappings is None:
        return None
    refs = []
    for operand in operands:
        steps: dict[int, int] = {}
        parts = zip(mappings[0].sources, mappings[1].strides(operand.strides), strict=True)
        for source, step in reversed(list(parts)):
            assert source is not None
            if steps.setdefault(axes[source[0]], step) * source[1] != step:
                return None
        own = tuple(steps.get(axis, 0) for axis in range(len(output.shape)))
        sizes = tuple(n if step else 1 for n, step in zip(output.shape, own, strict=True))
        refs.append(Ref(operand.buffer, sizes, own, operand.offset))
    return refs
