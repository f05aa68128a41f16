"""Scalar expression trees as ONNX operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnlayers.graph.spec import DType
from nnlayers.io.onnx.sketch import Sketch, Tensor
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Kind, argument, convert, walk

DTYPES: dict[Kind, DType] = {
    Kind.BOOL: np.dtype(bool),
    Kind.INT: np.dtype(np.int64),
    Kind.FLOAT: np.dtype(np.float32),
}
_SAME_NAME = (
    "exp log sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf floor ceil "
    "add sub mul div pow neg abs less equal and or not where"
)
_OPERATORS = {name: name.capitalize() for name in _SAME_NAME.split(" ")} | {
    "rint": "Round",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
}


def _log1p(x: Expr) -> Expr:
    rounded = 1 + x  # Dividing by what is left of x cancels this rounding.
    small = s.where(rounded == 1, x, s.log(rounded) * (x / (rounded - 1)))
    return s.where(x > 1, s.log(rounded), small)


def _atan2(y: Expr, x: Expr) -> Expr:
    angle = s.where((y == 0) & (x == 0), 0, s.atan(y / x))
    return s.where(x < 0, angle + s.where(y < 0, -math.pi, math.pi), angle)


#: The operators that ONNX lacks, in terms of those that it has.
_REWRITES: dict[str, Callable[..., Expr]] = {
    "expm1": lambda x: s.where(abs(x) < 1, s.tanh(x / 2) * (s.exp(x) + 1), s.exp(x) - 1),
    "log1p": _log1p,
    "atan2": _atan2,
    "trunc": lambda x: s.where(x < 0, s.ceil(x), s.floor(x)),
    "not_equal": lambda a, b: ~(a == b),
    "shift_right": lambda a, bits: a // s.shift_left(1, bits),
    "checked": lambda index, low, high: index,
}


def translate(
    sketch: Sketch, roots: Sequence[Expr], inputs: Sequence[tuple[Tensor, DType]]
) -> list[Tensor]:
    """The value of each root, in the type of its kind. `inputs` stand for the arguments."""
    tensors: dict[Expr, Tensor] = {}
    for e in walk(roots):
        if e.op == "argument":
            tensor, dtype = inputs[e.payload]
            tensors[e] = sketch.cast(tensor, dtype, DTYPES[e.kind])
        elif not e.args:
            with np.errstate(over="ignore"):
                tensors[e] = sketch.constant(e.payload, DTYPES[e.kind])
        else:
            tensors[e] = _operator(sketch, e, [tensors[arg] for arg in e.args])
    return [tensors[root] for root in roots]


def _operator(sketch: Sketch, e: Expr, operands: list[Tensor]) -> Tensor:
    rewrite = _REWRITES.get(e.op)
    if e.op == "where" and e.kind is Kind.BOOL:  # ONNX Runtime selects only numbers.
        rewrite = _select_truth
    if rewrite is not None:
        tree = convert(rewrite(*(argument(i, arg.kind) for i, arg in enumerate(e.args))), e.kind)
        inputs = [(tensor, DTYPES[arg.kind]) for tensor, arg in zip(operands, e.args, strict=True)]
        return translate(sketch, [tree], inputs)[0]
    if e.op in _OPERATORS:
        return sketch(_OPERATORS[e.op], *operands)
    if e.op == "convert":
        return sketch.cast(operands[0], DTYPES[e.args[0].kind], DTYPES[e.kind])
    if e.op == "fmod":
        return sketch("Mod", *operands, fmod=1)
    if e.op == "narrow":
        wide = DTYPES[e.kind]
        return sketch.cast(sketch.cast(operands[0], wide, e.payload), e.payload, wide)
    if e.op == "floordiv":
        return _floor_divide(sketch, *operands)
    if e.op == "shift_left":
        unsigned = (sketch.cast(operand, np.int64, np.uint64) for operand in operands)
        return sketch.cast(sketch("BitShift", *unsigned, direction="LEFT"), np.uint64, np.int64)
    if e.op == "philox":
        return sketch(None, reason="it draws random numbers; build the network without it")
    return sketch(None, reason=f"ONNX has no operator for {e.op}")


def _floor_divide(sketch: Sketch, a: Tensor, b: Tensor) -> Tensor:
    zero = sketch.constant(0)
    by_zero = sketch("Equal", b, zero)
    b = sketch("Where", by_zero, sketch.constant(1), b)
    # Div rounds towards 0, but Mod takes the divisor's sign.
    return sketch("Where", by_zero, zero, sketch("Div", sketch("Sub", a, sketch("Mod", a, b)), b))


def nan_flags(sketch: Sketch, x: Tensor) -> Tensor:
    """1.0 where `x` is NaN, and else 0.0."""
    return sketch.cast(sketch("IsNaN", x), bool, np.float32)


def keeping_nan(sketch: Sketch, extremes: Tensor, flags: Tensor) -> Tensor:
    """`extremes`, with NaN where `flags` is positive. ONNX's own may pass over a NaN."""
    found = sketch("Greater", flags, sketch.constant(0, np.float32))
    return sketch("Where", found, sketch.constant(math.nan, np.float32), extremes)


def reduced(sketch: Sketch, op: str, x: Tensor, dtype: DType, axes: Sequence[int]) -> Tensor:
    """The "sum", "prod", "max" or "min" over `axes`, which stay with size 1."""
    over = sketch.constant(axes)
    y = sketch(f"Reduce{op.capitalize()}", x, over)
    if op in ("sum", "prod") or dtype.kind != "f":
        return y
    return keeping_nan(sketch, y, sketch("ReduceMax", nan_flags(sketch, x), over))


def _select_truth(condition: Expr, a: Expr, b: Expr) -> Expr:
    return (condition & a) | (~condition & b)
