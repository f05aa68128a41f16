"""The discrete Fourier transform. A complex array has a last axis of real and imaginary parts."""

from __future__ import annotations

import math

import numpy as np

from nnlayers.functions.arrays.slicing import padded, part
from nnlayers.functions.linalg.products import matmul
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.function import Arrays, Function, Gradients, Specs, Variables, as_variable
from nnlayers.graph.operation import operation
from nnlayers.graph.spec import Spec
from nnlayers.graph.variable import Variable
from nnlayers.ir.symbols import as_float, steady
from nnlayers.plan.choose import ZeroOnEmpty
from nnlayers.plan.fallback import FastReference

__all__ = ["fft", "ifft"]

# Up to this length, one matrix product is cheaper than splitting.
_LONGEST_DIRECT = 64


class Fourier(FastReference, ZeroOnEmpty, Function):
    """`y[k] = sum(x[n] * exp(sign * 2j * pi * k * n / N))` for (..., N, 2)."""

    def __init__(self, sign: int) -> None:
        self.sign = sign

    def setup(self, inputs: Specs) -> Specs:
        return (Spec(inputs[0].shape, inputs[0].dtype),)

    def forward(self, inputs: Arrays, outputs: Arrays) -> None:
        x, y = (a.view(np.result_type(a, np.complex64))[..., 0] for a in (*inputs, *outputs))
        if self.sign < 0:
            np.fft.fft(x, out=y)
        else:
            np.fft.ifft(x, norm="forward", out=y)

    def expand(self, inputs: Variables) -> Variables:
        context = CONTEXT.get()
        with CONTEXT.scope(
            context if context.dtype == float else context.replace(type_config="float")
        ):
            return (_transform(inputs[0], self.sign),)

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        return (Fourier(-self.sign)(grads[0]),)


def _constant(values: np.ndarray) -> Variable:
    return as_variable(values.astype(CONTEXT.get().dtype))


def _roots(powers: np.ndarray, n: int) -> np.ndarray:
    roots: np.ndarray = np.exp(2j * np.pi / n * (powers % n))
    return roots


def _times(x: Variable, factors: np.ndarray) -> Variable:
    crossed = _constant(np.stack([-factors.imag, factors.imag], -1))
    return x * _constant(factors.real[..., None]) + part(x, -1, None, None, -1) * crossed


def _swapped(x: Variable) -> Variable:
    return views.transpose(x, [*range(x.ndim - 3), x.ndim - 2, x.ndim - 3, x.ndim - 1])


def _transform(x: Variable, sign: int) -> Variable:
    """`Fourier` as products with small matrices, in O(N log N)."""
    *batch, n, _ = x.shape
    steps = np.arange(n)
    if n <= _LONGEST_DIRECT:
        roots = _roots(sign * np.outer(steps, steps), n)
        matrix = np.kron(roots.real, np.eye(2)) + np.kron(roots.imag, [[0, 1], [-1, 0]])
        y = matmul(views.reshape(x, (math.prod(batch), 2 * n)), _constant(matrix))
        return views.reshape(y, x.shape)

    rows = next(d for d in range(math.isqrt(n), 0, -1) if n % d == 0)
    if rows > 1:  # Cooley and Tukey: transform the columns, turn each element, transform the rows.
        columns = _transform(_swapped(views.reshape(x, (*batch, rows, n // rows, 2))), sign)
        turned = _times(columns, _roots(sign * np.outer(steps[: n // rows], steps[:rows]), n))
        return views.reshape(_swapped(_transform(_swapped(turned), sign)), x.shape)

    # Bluestein: for a prime length, a convolution with a chirp, at a length that splits.
    length = 1 << (2 * n - 2).bit_length()
    chirp = _roots(sign * steps * steps, 2 * n)
    kernel = np.zeros(length, complex)
    kernel[steps] = kernel[-steps] = chirp.conj()
    spectrum = _transform(padded(_times(x, chirp), [(0, length - n), (0, 0)]), -1)
    convolved = _transform(_times(spectrum, np.fft.fft(kernel) / length), 1)
    return _times(part(convolved, -2, 0, n), chirp)


def _over_axes(x: Variable, signal_ndim: int, sign: int, power: float) -> Variable:
    """The transform over the signal's axes, divided by its size to `power`."""
    if not 0 < signal_ndim < x.ndim or x.shape[-1] != 2:
        raise ValueError(
            f"x must have signal_ndim={signal_ndim} axes and then one of size 2, got {x.shape}"
        )
    first, last = x.ndim - 1 - signal_ndim, x.ndim - 1
    size = math.prod(x.shape[first:last]) or 1
    with widened():
        for _ in range(signal_ndim):
            x = Fourier(sign)(
                views.transpose(x, [*range(first), *range(first + 1, last), first, last])
            )
    factor: float = as_float(size) ** -power
    return x * steady(factor)


@operation("FFT")
def fft(x: Variable, signal_ndim: int, normalized: bool = False) -> Variable:
    """`y[k] = sum(x[n] * exp(-2j * pi * k * n / N))` over each of `signal_ndim` axes.

    `x` and the result are (*B, *signal, 2), with real and imaginary parts last. `normalized`
    divides by the square root of the signal's size.
    """
    return _over_axes(x, signal_ndim, -1, 0.5 if normalized else 0)


@operation("IFFT")
def ifft(x: Variable, signal_ndim: int, normalized: bool = False) -> Variable:
    """The inverse of `fft`: `y[n] = mean(x[k] * exp(2j * pi * k * n / N))`, for (*B, *signal, 2).

    `normalized` divides the sum by only the square root of the signal's size.
    """
    return _over_axes(x, signal_ndim, 1, 0.5 if normalized else 1)
