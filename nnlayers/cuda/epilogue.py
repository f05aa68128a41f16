"""An epilogue as a device function, which a handwritten kernel applies before it stores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.kernel import C_NAMES, by_value
from nnlayers.cuda.schedules.base import CUDA
from nnlayers.graph.context import Context
from nnlayers.graph.function import Arrays
from nnlayers.ir.emit import Assignment, Emitter, number_words
from nnlayers.ir.kernel import KernelIR


def epilogue_source(epilogue: KernelIR, coordinates: Sequence[str], parameters: str) -> str:
    """Defines `Out`, `Operands` and `Out finish(real value, const Operands&, parameters)`.

    `coordinates` gives the position on each axis of the output, in terms of `parameters`.
    """
    out, arrays = Emitter(epilogue, CUDA), len(epilogue.loads)
    out.indices = [f"(long long){coordinate}" for coordinate in coordinates]
    out.line(f"using Out = {C_NAMES[epilogue.stores[0].dtype]};")
    out.line(f"using Operands = Words<{arrays + len(epilogue.numbers)}>;")
    with out.block(f"__device__ inline Out finish(real value, const Operands& all, {parameters})"):
        out.line(f"const unsigned long long *arrays = all.at, *numbers = all.at + {arrays};")
        out.declare_numbers()
        out.declare_arrays()
        leaves = out.operands() | {e: "value" for e in epilogue.arguments if e.payload == 0}
        out.assign([Assignment("return Out({});", epilogue.results[0])], leaves, out.known)
    return "\n".join([*out.lines, ""])


def epilogue_operands(epilogue: KernelIR, arrays: Arrays, context: Context) -> np.ndarray:
    """The argument for a kernel's `Operands` parameter. Its first load, the value, has no array."""
    numbers = number_words(epilogue.numbers, epilogue.real)
    return by_value([0, *map(device.gpu_of(context).address, arrays), *numbers])
