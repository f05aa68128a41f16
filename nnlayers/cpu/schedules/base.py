"""What the CPU's schedules share: the table for C, and a kernel as one function of tasks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnlayers.cpu.kernel import c_type, ceil_div
from nnlayers.ir.emit import C_TYPES, Emitter, Language
from nnlayers.ir.expression import Expr
from nnlayers.ir.kernel import KernelIR
from nnlayers.ir.reducers import parts_of
from nnlayers.ir.sizes import lifted

C = Language(
    element_type=c_type,
    reads={"float16": "from_float16({})", "bfloat16": "from_bfloat16({})"},
    writes={"float16": "to_float16({})", "bfloat16": "to_bfloat16({})", "bool": "(bool){}"},
    number="*(const {} *)(numbers + {})",
    lanes="INDEPENDENT for (long lane = 0; lane < {}; lane++)",
    part="{}_{}",
)
#: A reduction is split if it has fewer independent items than this.
ENOUGH_ITEMS = 32


class Schedule:
    """Cuts the map axes into items, each with the extents `sides`, which tasks share out.

    The source alone fixes the order of additions, so the number of threads changes no result.
    """

    out: Emitter
    #: The map axes from the slowest to the fastest.
    kept: Sequence[int]
    sides: dict[int, int]
    #: The compiler's options, besides the usual ones.
    flags: tuple[str, ...] = ()
    #: The qualifier of the operands' pointers.
    qualifier = ""

    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel

    def passes(self, axes: Sequence[int]) -> int:
        """How many tiles with the extents `sides` cover `axes`."""
        return math.prod(ceil_div(self.kernel.shape[a], self.sides.get(a, 1)) for a in axes)

    def wanted_parts(self) -> int:
        """Into how many parts the reduction should be split."""
        raise NotImplementedError

    def write_item(self) -> None:
        raise NotImplementedError

    def source(self) -> tuple[str, list[int]]:
        """The task `run`, and its Sizes as 64-bit words.

        Its first array has the numbers, the extents and those words, and the operands follow.
        """
        out, kernel = self.out, self.kernel
        items = out.count(self.kept, self.sides)
        with out.block("TASK(run)"):
            out.line(
                "typedef long Index; typedef unsigned long Count;",
                f"const long *numbers = *arrays++, *extents = numbers + {len(kernel.numbers)};",
            )
            head = len(out.lines)
            out.declare_numbers()
            with out.block(f"FOR_SHARE(job, (long){items} * {kernel.parts})"):
                part = f"job / {items}" if kernel.parts > 1 else "0"
                out.line(f"const long part = {part}, item = job - part * {items};")
                out.declare_arrays(self.qualifier)
                out.unravel("item", self.kept, self.sides)
                self.write_item()
        body, sizes = lifted("\n".join(out.lines[head:]), lambda i, _: f"n{i}")
        first = len(kernel.launch_axes)
        declared = (f"  const long n{i} = extents[{first + i}];" for i in range(len(sizes)))
        return "\n".join([*out.lines[:head], *declared, body, ""]), [n % 2**64 for n in sizes]

    def declare_state(self, reduction: Expr, lanes: int, name: str, room: int = 0) -> None:
        """`room` is a constant that is at least `lanes`, where that is a Size."""
        out = self.out
        for i, part in enumerate(parts_of(reduction)):
            size = 1 if out.is_shared(part) else room or lanes
            out.line(f"{C_TYPES[part.kind]} {C.part.format(name, i)}[{size}];")
        out.reset(reduction, lanes, name)

    @contextmanager
    def own_steps(self, axes: Sequence[int]) -> Iterator[None]:
        """A loop over this part's share of the passes along `axes`."""
        steps, parts = self.passes(axes), self.kernel.parts
        first, end = (f"{k} * {steps} / {parts}" for k in ("part", "(part + 1)"))
        bounds = f"{first}; step < {end}" if parts > 1 else f"0; step < {steps}"
        with self.out.block(f"for (long step = {bounds}; step++)"):
            self.out.unravel("step", axes, self.sides)
            yield
