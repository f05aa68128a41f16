"""A formula that a kernel applies to each piece of its output while that is in the cache."""

from __future__ import annotations

from collections.abc import Iterator

from nnlayers.cpu.kernel import Native
from nnlayers.cpu.launches import Launch, Words
from nnlayers.cpu.schedules.base import C
from nnlayers.graph.function import Arrays
from nnlayers.graph.spec import Order, Shape
from nnlayers.ir.emit import Assignment, Emitter, number_words
from nnlayers.ir.kernel import KernelIR
from nnlayers.plan.epilogue import TakesEpilogue
from nnlayers.plan.family import generalised

_SIGNATURE = "INLINE void finish(void *const *arrays, real *y, long row, long column, long count)"


class AppliesEpilogue(Native, TakesEpilogue):
    """A Native whose kernel calls `finish`, and finds its output at `arrays[OUTPUT]`.

    `finish` sees the output as a matrix whose columns are its innermost axis, and is given
    `count` elements of one row.
    """

    def can_apply(self, epilogue: KernelIR) -> bool:
        return epilogue.stores[0].dtype == epilogue.real == epilogue.loads[0].dtype

    def launches(self, inputs: Arrays, outputs: Arrays) -> Iterator[Launch]:
        yield self.kernel.launch((*inputs, self._numbers.array, *outputs))

    def _finish(self, inputs: int, shape: Shape, order: Order) -> str:
        """The kernel's preamble, for this many `inputs` and an output that lies in `order`."""
        if (epilogue := self.epilogue) is None:
            self._numbers = Words([])
            return f'#include "task.h"\n#define OUTPUT {inputs + 1}\n{_SIGNATURE} {{}}\n'
        epilogue = generalised(epilogue)
        self._numbers = Words(number_words(epilogue.numbers, epilogue.real))
        out, (*outer, inner), operands = Emitter(epilogue, C), order, len(epilogue.loads) - 1
        out.line('#include "scalar.h"', f"#define OUTPUT {inputs + operands + 1}")
        with out.block(_SIGNATURE):
            out.line("typedef long Index;", f"const long *numbers = arrays[{inputs + operands}];")
            out.line(f"arrays += {inputs - 1};")  # The first load is the kernel's own result.
            out.declare_numbers()
            out.declare_arrays()
            out.unravel("row", outer)
            result = {e: "y[lane]" for e in epilogue.arguments if e.payload == 0}
            leaves, moving = out.operands() | result, [*result, *out.moving(inner)]
            store = Assignment("y[lane] = {};", epilogue.results[0])
            out.across("count", [store], leaves, moving, [f"const long i{inner} = column + lane;"])
        return "\n".join([*out.lines, ""])
