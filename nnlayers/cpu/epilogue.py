"""A formula that a kernel applies to each piece of its output while that is in the cache."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nnlayers.cpu.formulas import Numbers, indented, loaded, offset
from nnlayers.cpu.kernel import Native, c_type
from nnlayers.cpu.program import Launch
from nnlayers.graph.context import Context
from nnlayers.graph.function import Arrays
from nnlayers.graph.spec import Order, Shape
from nnlayers.kernels.expression import arguments_of, walk
from nnlayers.kernels.loop import Epilogue
from nnlayers.kernels.render import statements
from nnlayers.plan.domain import collapse

_SIGNATURE = "INLINE void finish(void *const *arrays, real *y, long row, long column, long count) {"


class Absorbing(Native):
    """A Native whose kernel calls `finish`, and finds its output at `arrays[OUTPUT]`.

    `finish` sees the output as a matrix whose columns are its innermost axis, and is given
    `count` elements of one row.
    """

    context: Context
    _epilogue: Epilogue | None = None

    def absorb(self, epilogue: Epilogue) -> bool:
        checks = any(e.op == "checked" for e in walk([epilogue.result]))
        if checks or epilogue.dtype != self.context.dtype:
            return False
        self._epilogue = epilogue
        return True

    def launches(self, inputs: Arrays, outputs: Arrays) -> Iterator[Launch]:
        yield self.kernel.launch((*inputs, self._numbers.array, *outputs))

    def _finish(self, inputs: int, shape: Shape, order: Order) -> str:
        """The kernel's preamble, for this many `inputs` and an output that lies in `order`."""
        epilogue = self._epilogue
        self._numbers = Numbers([epilogue.result] if epilogue else [])
        output = inputs + (len(epilogue.operands) if epilogue else 0) + 1
        body = self._statements(epilogue, inputs, shape, order) if epilogue else []
        header = f'#include "{"scalar.h" if epilogue else "task.h"}"'
        return indented([header, f"#define OUTPUT {output}", _SIGNATURE, *body, "}"])

    def _statements(self, epilogue: Epilogue, inputs: int, shape: Shape, order: Order) -> list[str]:
        lines = self._numbers.declarations(f"arrays[{inputs + len(epilogue.operands)}]")
        elements = [("y[lane]", epilogue.dtype)]
        for i, operand in enumerate(epilogue.operands):
            rows = collapse(shape, order[:-1], [operand.strides], [False] * len(shape))
            indices = [
                f"row / {math.prod(rows.shape[axis + 1 :])}" + (f" % {n}" if axis else "")
                for axis, n in enumerate(rows.shape)
            ]
            step, element = operand.strides[order[-1]], f"const {c_type(operand.dtype)}"
            start = offset([*indices, "column"], [*rows.strides(operand.strides), step])
            lines.append(f"{element} *x{i} = ({element} *)arrays[{inputs + i}] + {start};")
            elements.append((f"x{i}[{offset(['lane'], [step])}]", operand.dtype))
        names = dict(self._numbers.names)
        for e in arguments_of([epilogue.result]):
            text, dtype = elements[e.payload]
            names[e] = f"({loaded(text, dtype, e.kind)})"
        lines.append("INDEPENDENT for (long lane = 0; lane < count; lane++) {")
        lines += statements([epilogue.result], names)
        return [*lines, f"y[lane] = {names[epilogue.result]};", "}"]
