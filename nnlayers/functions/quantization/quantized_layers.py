"""Affine and convolution layers that quantise their weights, and pass the gradient straight on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnlayers.functions.arrays.control import incremented, standing_in
from nnlayers.functions.arrays.slicing import check_choice
from nnlayers.functions.convolutions.convolution import convolution
from nnlayers.functions.convolutions.windows import Sizes
from nnlayers.functions.elementwise.rounding import sign
from nnlayers.functions.indexing.sorting import ArgSort
from nnlayers.functions.linalg.products import affine
from nnlayers.functions.quantization.quantizers import nearest_power_of_two
from nnlayers.graph import views
from nnlayers.graph.composite import overwrite
from nnlayers.graph.context import widened
from nnlayers.graph.elementwise import cast, full
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.random import uniform
from nnlayers.graph.reduce import reduce
from nnlayers.graph.registry import registered
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr, Int

__all__ = [
    "binary_connect_affine",
    "binary_connect_convolution",
    "binary_weight_affine",
    "binary_weight_convolution",
    "inq_affine",
    "inq_convolution",
]


def _check_like(weight: Variable, name: str, other: Variable) -> None:
    if other.shape != weight.shape:
        raise ValueError(f"{name} has shape {other.shape}, expected that of weight, {weight.shape}")


def _signs(weight: Variable, binary_weight: Variable, zero_to: float) -> Variable:
    _check_like(weight, "binary_weight", binary_weight)
    signs: Variable = sign(weight, zero_to)
    overwrite(binary_weight, signs)
    return signs


def _scaled_signs(
    weight: Variable, binary_weight: Variable, alpha: Variable, zero_to: float, axes: Sequence[int]
) -> Variable:
    with widened():
        total = reduce("sum", abs(weight), tuple(axes))
        scale = total * (total.size / max(weight.size, 1))
    if alpha.size != scale.size:
        raise ValueError(f"alpha has shape {alpha.shape}, expected ({scale.size},)")
    overwrite(alpha, views.reshape(scale, alpha.shape))
    scaled: Variable = standing_in(_signs(weight, binary_weight, zero_to) * scale, weight)
    return scaled


@operation("BinaryConnectAffine")
def binary_connect_affine(
    x: Variable,
    weight: Variable,
    binary_weight: Variable,
    bias: Variable | None = None,
    base_axis: int = 1,
    quantize_zero_to: float = 1.0,
) -> Variable:
    """`affine(x, sign(weight), bias)`, with its shapes.

    Every forward stores the signs in `binary_weight`. That of 0 is `quantize_zero_to`.
    """
    return affine(x, _signs(weight, binary_weight, quantize_zero_to), bias, base_axis)


@operation("BinaryConnectConvolution")
def binary_connect_convolution(
    x: Variable,
    weight: Variable,
    binary_weight: Variable,
    bias: Variable | None = None,
    base_axis: int = 1,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    quantize_zero_to: float = 1.0,
) -> Variable:
    """`convolution(x, sign(weight), bias)`, with its shapes.

    Every forward stores the signs in `binary_weight`. That of 0 is `quantize_zero_to`.
    """
    signs = _signs(weight, binary_weight, quantize_zero_to)
    return convolution(x, signs, bias, base_axis, pad, stride, dilation, group)


@operation("BinaryWeightAffine")
def binary_weight_affine(
    x: Variable,
    weight: Variable,
    binary_weight: Variable,
    alpha: Variable,
    bias: Variable | None = None,
    base_axis: int = 1,
    quantize_zero_to: float = 1.0,
) -> Variable:
    """`affine(x, alpha * sign(weight), bias)`, where `alpha` is each output's mean `|weight|`.

    Every forward stores the signs in `binary_weight`, of the same shape, and the means in `alpha`.
    """
    scaled = _scaled_signs(weight, binary_weight, alpha, quantize_zero_to, [0])
    return affine(x, scaled, bias, base_axis)


@operation("BinaryWeightConvolution")
def binary_weight_convolution(
    x: Variable,
    weight: Variable,
    binary_weight: Variable,
    alpha: Variable,
    bias: Variable | None = None,
    base_axis: int = 1,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    quantize_zero_to: float = 1.0,
) -> Variable:
    """`convolution(x, alpha * sign(weight), bias)`, where `alpha` is each filter's mean `|weight|`.

    Every forward stores the signs in `binary_weight`, of the same shape, and the means in `alpha`.
    """
    scaled = _scaled_signs(weight, binary_weight, alpha, quantize_zero_to, range(1, weight.ndim))
    return convolution(x, scaled, bias, base_axis, pad, stride, dilation, group)


class _Schedule(tuple[int, ...]):
    """The `inq_iterations` of one node, with the state that belongs to that node."""

    forwards: Variable
    #: What the last forward left.
    weight: Variable
    fixed: Variable

    @staticmethod
    def start(iterations: Sequence[int], weight: Variable) -> _Schedule:
        schedule = _Schedule(map(int, iterations))
        schedule.forwards = Variable.from_numpy_array(np.zeros((), np.int64))
        schedule.weight, schedule.fixed = Variable(weight.shape), Variable(weight.shape)
        return schedule

    def _identity(self) -> tuple[Any, ...]:
        return (*self, self.forwards, self.weight, self.fixed)


@elementwise
def _restored(weight: Expr, kept: Expr, was_fixed: Expr) -> Expr:
    return s.where(was_fixed, kept, weight)


@elementwise
def _priority(weight: Expr, fixed: Expr) -> Expr:
    return s.where(fixed, -1, abs(weight))


@elementwise
def _in_first_half(rank: Int, count: Int) -> Expr:
    return rank < count // 2


@elementwise
def _now_fixed(fixed: Expr, chosen: Expr, forwards: Int, *, iterations: tuple[int, ...]) -> Expr:
    for iteration in iterations[:-1]:
        fixed |= (forwards == iteration) & chosen
    return fixed | (forwards == iterations[-1] if iterations else False)


def _closest_power(magnitude: Expr) -> Expr:
    power = nearest_power_of_two(magnitude)
    return s.where(magnitude < 0.75 * power, 0.5 * power, power)


@elementwise
def _powers_where_fixed(weight: Expr, fixed: Expr, peak: Expr, *, span: float) -> Expr:
    least = _closest_power(peak) * span
    magnitude = s.where(abs(weight) < 0.5 * least, 0, s.maximum(_closest_power(abs(weight)), least))
    return s.where(fixed, s.where(weight < 0, -magnitude, magnitude), weight)


def _larger_half(weight: Variable, fixed: Variable) -> Variable:
    """1 at the larger half of the weights that are not fixed."""
    order = ArgSort(descending=True)(views.reshape(_priority(weight, fixed), (weight.size,)))
    free = reduce("sum", fixed <= 0, tuple(range(weight.ndim)))
    chosen: Variable = _in_first_half(views.reshape(ArgSort()(order), weight.shape), free)
    return chosen


def _incrementally_quantized(
    weight: Variable, indicator: Variable, bits: int, schedule: Any, algorithm: str, seed: int
) -> Variable:
    _check_like(weight, "indicator_fixedweights", indicator)
    check_choice("selection_algorithm", algorithm, "largest_abs", "random")
    if not 2 <= bits <= 32:
        raise ValueError(f"num_bits must be from 2 to 32, got {bits}")
    with widened():
        current = _restored(weight, schedule.weight, schedule.fixed)
        if len(schedule) < 2:
            chosen = full((), 0)
        elif algorithm == "random":
            chosen = uniform(weight.shape, seed) < 0.5
        else:
            chosen = _larger_half(current, indicator)
        fixed = _now_fixed(indicator, chosen, schedule.forwards, iterations=tuple(schedule))
        peak = reduce("max", abs(current), tuple(range(weight.ndim)))
        current = _powers_where_fixed(current, fixed, peak, span=2.0 ** (1 - 2 ** (bits - 2)))
    quantized: Variable = standing_in(current, weight)
    overwrite(schedule.forwards, incremented(schedule.forwards))
    overwrite(schedule.weight, current)
    overwrite(schedule.fixed, fixed)
    overwrite(weight, current)
    overwrite(indicator, cast(fixed, indicator.dtype))
    return quantized


@operation("INQAffine")
def _inq_affine(
    x: Variable,
    weight: Variable,
    indicator_fixedweights: Variable,
    bias: Variable | None,
    base_axis: int,
    num_bits: int,
    inq_iterations: _Schedule,
    selection_algorithm: str,
    seed: int,
) -> Variable:
    quantized = _incrementally_quantized(
        weight, indicator_fixedweights, num_bits, inq_iterations, selection_algorithm, seed
    )
    return affine(x, quantized, bias, base_axis)


@registered("INQAffine")
def inq_affine(
    x: Variable,
    weight: Variable,
    indicator_fixedweights: Variable,
    bias: Variable | None = None,
    base_axis: int = 1,
    num_bits: int = 4,
    inq_iterations: Sequence[int] = (),
    selection_algorithm: str = "largest_abs",
    seed: int = -1,
) -> Variable:
    """`affine` with incremental network quantisation, which fixes ever more of `weight`.

    Where `indicator_fixedweights`, of its shape, is 1, every forward undoes the solver's change
    and rounds the weight in place: to 0, or to one of the `2 ** (num_bits - 2)` powers of two from
    that of the largest weight down. The forwards are counted from 0. Each one in `inq_iterations`
    fixes half of the other weights, the "largest_abs" or "random" ones, and the last fixes all.
    """
    schedule = _Schedule.start(inq_iterations, weight)
    settings = (num_bits, schedule, selection_algorithm, seed)
    return _inq_affine(x, weight, indicator_fixedweights, bias, base_axis, *settings)


@operation("INQConvolution")
def _inq_convolution(
    x: Variable,
    weight: Variable,
    indicator_fixedweights: Variable,
    bias: Variable | None,
    base_axis: int,
    pad: Sizes,
    stride: Sizes,
    dilation: Sizes,
    group: int,
    num_bits: int,
    inq_iterations: _Schedule,
    selection_algorithm: str,
    seed: int,
) -> Variable:
    quantized = _incrementally_quantized(
        weight, indicator_fixedweights, num_bits, inq_iterations, selection_algorithm, seed
    )
    return convolution(x, quantized, bias, base_axis, pad, stride, dilation, group)


@registered("INQConvolution")
def inq_convolution(
    x: Variable,
    weight: Variable,
    indicator_fixedweights: Variable,
    bias: Variable | None = None,
    base_axis: int = 1,
    pad: Sizes = None,
    stride: Sizes = None,
    dilation: Sizes = None,
    group: int = 1,
    num_bits: int = 4,
    inq_iterations: Sequence[int] = (),
    selection_algorithm: str = "largest_abs",
    seed: int = -1,
) -> Variable:
    """`convolution`, with `weight` quantised step by step as in `inq_affine`."""
    geometry = (base_axis, pad, stride, dilation, group)
    settings = (num_bits, _Schedule.start(inq_iterations, weight), selection_algorithm, seed)
    return _inq_convolution(x, weight, indicator_fixedweights, bias, *geometry, *settings)
