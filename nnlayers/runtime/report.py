"""A plan as text, as Graphviz, and as a table of times."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from nnlayers.graph.function import Function, Specs
from nnlayers.graph.spec import Array, order_of
from nnlayers.plan.stage import Buffer, Ref, Stage, hazards
from nnlayers.runtime.plans import Plan

_MOST_OPERANDS = 8


def _title(stage: Stage) -> str:
    counts = Counter(origin.name for origin in stage.origins)
    nodes = ", ".join(name if n == 1 else f"{n} {name}" for name, n in counts.items())
    return f"{stage.function.name}({nodes})" if nodes else stage.function.name


def listing(stages: Sequence[Stage]) -> str:
    names: dict[Buffer, str] = {}

    def operand(ref: Ref) -> str:
        buffer = ref.buffer
        name = f"t{len(names)}" if buffer.slot is None else f"slot{buffer.slot}"
        text = f"{names.setdefault(buffer, name)}:{buffer.dtype}{list(ref.shape)}".replace(" ", "")
        order = [axis for axis in order_of(ref.strides) if ref.shape[axis] > 1]
        return text if order == sorted(order) else f"{text}@{''.join(map(str, order))}"

    def operands(refs: Sequence[Ref]) -> str:
        more = len(refs) - _MOST_OPERANDS
        shown = " ".join(map(operand, refs[:_MOST_OPERANDS]))
        return shown if more <= 0 else f"{shown} and {more} more"

    return "\n".join(
        f"{position:4} {stage.phase.name.lower():8} {stage.extension:6} {_title(stage)}\n"
        f"{'':21}{operands(stage.inputs)} -> "
        f"{operands(stage.outputs[: len(stage.outputs) - stage.scratch])}"
        for position, stage in enumerate(stages)
    )


def describe(plan: Plan) -> str:
    sizes = plan.allocation.sizes.items()
    arenas = ", ".join(f"{size:,} bytes on {memory.name}" for memory, size in sizes) or "empty"
    legend = "slot: the user's storage; t: in the arena; @: axes from outermost, if not in order"
    return f"{listing(plan.stages)}\n{len(plan.stages)} stages; arena: {arenas}\n({legend})"


def graphviz(plan: Plan) -> str:
    lines = ["digraph step {", "  node [shape=box];"]
    for position, (stage, after) in enumerate(zip(plan.stages, hazards(plan.stages), strict=True)):
        label = json.dumps(f"{_title(stage)}\n{stage.extension}", ensure_ascii=False)
        lines.append(f"  s{position} [label={label}];")
        lines += [f"  s{other} -> s{position};" for other in sorted(after)]
    return "\n".join([*lines, "}"])


@runtime_checkable
class CountsFlops(Protocol):
    def flops(self, inputs: Specs, outputs: Specs) -> int:
        """Floating-point operations in one `forward`."""


def flops_of(function: Function, inputs: Specs, outputs: Specs) -> int:
    """A Function that does not count them takes one for each element of its outputs."""
    if isinstance(function, CountsFlops):
        return function.flops(inputs, outputs)
    return sum(output.size for output in outputs)


class StageProfile(NamedTuple):
    name: str
    extension: str
    seconds: float
    bytes: int
    flops: int


class Profile(list[StageProfile]):
    """One row for each stage. It prints as a table."""

    def _measure(self, stage: Stage, run: Callable[[], None], outputs: Sequence[Array]) -> None:
        seconds = stage.memory.timed(run)
        stored = stage.outputs[: len(stage.outputs) - stage.scratch]
        moved = sum(ref.size * ref.buffer.dtype.itemsize for ref in stage.inputs + stored)
        own = stage.inputs[: len(stage.inputs) - stage.absorbed]
        flops = flops_of(stage.function, tuple(r.spec for r in own), tuple(r.spec for r in stored))
        self.append(StageProfile(_title(stage), stage.extension, seconds, moved, flops))

    def __str__(self) -> str:
        lines = [f"{'µs':>10} {'MB':>9} {'GB/s':>7} {'MFLOP':>10} {'GFLOP/s':>8}  stage"]
        for name, extension, seconds, moved, flops in self:
            lines.append(
                f"{seconds * 1e6:10.1f} {moved / 1e6:9.2f} {moved / seconds / 1e9:7.0f} "
                f"{flops / 1e6:10.1f} {flops / seconds / 1e9:8.0f}  {extension} {name}"
            )
        return "\n".join([*lines, f"{sum(row.seconds for row in self) * 1e6:10.1f} in all"])
