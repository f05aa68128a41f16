"""An absorbed formula as a device function, which a handwritten kernel applies before storing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnlayers.cuda import device
from nnlayers.cuda.fused_loop import number_words
from nnlayers.cuda.kernel import C_NAMES, by_value
from nnlayers.graph.context import Context
from nnlayers.graph.function import Arrays
from nnlayers.graph.spec import DType
from nnlayers.kernels import render
from nnlayers.kernels.expression import argument, arguments_of, walk
from nnlayers.kernels.loop import Epilogue


def plain_store(dtype: DType) -> Epilogue:
    return Epilogue(argument(0), dtype, ())


def can_render(epilogue: Epilogue) -> bool:
    return not any(e.op == "checked" for e in walk([epilogue.result]))


def epilogue_source(epilogue: Epilogue, coordinates: Sequence[str], parameters: str) -> str:
    """Defines `Out`, `Operands` and `Out finish(real value, const Operands&, parameters)`.

    `coordinates` gives the position on each axis of the output, in terms of `parameters`.
    """
    numbers = render.numbers_of([epilogue.result])
    first = len(epilogue.operands)
    names = {
        e: f"word_as<{render.C_TYPES[e.kind]}>(operands.at[{first + j}])"
        for j, e in enumerate(numbers)
    }
    for e in arguments_of([epilogue.result]):
        text = "value"
        if e.payload:
            dtype, strides, _ = epilogue.operands[e.payload - 1]
            terms = (
                f"{at} * {step}LL" for at, step in zip(coordinates, strides, strict=True) if step
            )
            pointer = f"((const {C_NAMES[dtype]}*)operands.at[{e.payload - 1}])"
            text = f"{pointer}[{' + '.join(terms) or 0}]"
        names[e] = f"(({render.C_TYPES[e.kind]}){text})"
    body = render.statements([epilogue.result], names)
    return "\n".join(
        [
            f"using Out = {C_NAMES[epilogue.dtype]};",
            f"using Operands = Words<{first + len(numbers)}>;",
            f"__device__ inline Out finish(real value, const Operands& operands, {parameters}) {{",
            *(f"  {line}" for line in body),
            f"  return Out({names[epilogue.result]});",
            "}\n",
        ]
    )


def epilogue_operands(epilogue: Epilogue, arrays: Arrays, context: Context) -> np.ndarray:
    """The argument for a kernel's `Operands` parameter."""
    numbers = number_words(render.numbers_of([epilogue.result]), context.wide_dtype)
    return by_value([*map(device.gpu_of(context).address, arrays), *numbers])
