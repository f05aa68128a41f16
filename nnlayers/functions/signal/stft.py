"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnlayers.functions.arrays.shaping import split, stack
from nnlayers.functions.arrays.slicing import check_choice, extended_places, pad, padded, part
from nnlayers.functions.indexing.gathering import take_on_axis
from nnlayers.functions.indexing.rows import AddRows, take
from nnlayers.functions.linalg.products import swap_last
from nnlayers.functions.signal.fft import Fourier
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.elementwise import positions
from nnlayers.graph.formula import elementwise
from nnlayers.graph.operation import operation
from nnlayers.graph.tables import table
from nnlayers.graph.variable import Variable
from nnlayers.ir.expression import Int
from nnlayers.ir.symbols import of_numbers

__all__ = ["istft", "stft"]

# Each window is `1 - depth - depth * cos(2 * pi * n / size)`.
_DEPTHS = {"hanning": 0.5, "hamming": 0.46, "rectangular": 0.0, None: 0.0}


@elementwise
def _place(frame: Int, sample: Int, *, stride: int) -> Int:
    return frame * stride + sample


class _Framing:
    """Windowed frames of a signal that has a `margin` at each end."""

    def __init__(
        self, window_size: int, stride: int, fft_size: int, window_type: str | None, center: bool
    ) -> None:
        check_choice("window_type", window_type, *_DEPTHS)
        if not 0 < window_size <= fft_size or stride < 1:
            raise ValueError(
                f"window_size must be from 1 to fft_size={fft_size} and stride positive, got "
                f"{window_size} and {stride}"
            )
        self._settings = window_size, stride, fft_size, window_type, center
        self.size, self.stride = int(fft_size), int(stride)
        self.bins, self.margin = self.size // 2 + 1, self.size // 2 if center else 0
        depth, spare = _DEPTHS[window_type], self.size - int(window_size)
        window = 1 - depth - depth * np.cos(2 * np.pi / window_size * np.arange(window_size))
        self.window = np.pad(window, (spare // 2, spare - spare // 2))

    def frames(self, length: int) -> int:
        if length < self.size:
            raise ValueError(f"a signal of {length} samples is shorter than fft_size={self.size}")
        return (length - self.size) // self.stride + 1

    def places(self, length: int) -> Variable:
        """(frames, fft_size): what each frame reads of a signal with its margins."""
        shape = (self.frames(length), self.size)
        places: Variable = _place(positions(shape, 0), positions(shape, 1), stride=self.stride)
        return places

    def bin_weights(self) -> np.ndarray:
        """(bins, 1): most bins also stand for their mirror images."""
        return np.where(2 * np.arange(self.bins) % self.size, 2, 1)[:, None] / self.size

    def energy(self, length: int) -> np.ndarray:
        """The sums of the squared windows that overlap, between the margins of `length` samples."""
        frames, hops = self.frames(length), -(-self.size // self.stride)
        squares = np.pad(self.window**2, (0, hops * self.stride - self.size))
        sums = np.zeros((frames + hops - 1, self.stride))
        for hop, piece in enumerate(squares.reshape(hops, self.stride)):
            sums[hop : hop + frames] += piece
        covered = (frames - 1) * self.stride + self.size
        return sums.ravel()[:covered][self.margin : length - self.margin]

    def gains(self, length: int) -> Variable:
        """What undoes the overlapping windows, between the margins of `length` samples."""
        _check_coverage(length, *self._settings)
        shape = (length - 2 * self.margin,)
        return table(shape, CONTEXT.get().wide_dtype, _gains, length, *self._settings)

    def analyse(self, x: Variable) -> tuple[Variable, ...]:
        frames = take_on_axis(x, self.places(x.shape[-1]), x.ndim - 1)
        real = views.reshape(_scaled(frames, self.window), (*frames.shape, 1))
        spectra = part(Fourier(-1)(padded(real, [(0, 1)])), -2, 0, self.bins)
        return tuple(map(swap_last, split(spectra, -1)))

    def synthesise(
        self, real: Variable, imaginary: Variable, places: Variable, length: int
    ) -> Variable:
        """The transpose of `analyse`, which adds the frames at `places` among `length` samples."""
        spectra = stack(swap_last(real), swap_last(imaginary), axis=-1)
        waves = Fourier(1)(padded(spectra, [(0, self.size - self.bins), (0, 0)]))
        frames = _scaled(views.reshape(part(waves, -1, 0, 1), waves.shape[:-1]), self.window)
        batch, index = real.shape[:-2], views.reshape(places, (places.size,))
        rows = swap_last(views.reshape(frames, (math.prod(batch), places.size)))
        return views.reshape(swap_last(AddRows(length)(rows, index)), (*batch, length))


@of_numbers
def _check_coverage(length: int, *settings: Any) -> None:
    energy = _Framing(*settings).energy(length)
    if energy.min(initial=1) < 1e-11:
        raise ValueError(
            f"no window covers sample {energy.argmin()}, so it cannot be restored: use a "
            "smaller stride, center=True or another window"
        )


def _gains(length: int, *settings: Any) -> np.ndarray:
    framing = _Framing(*settings)
    energy = framing.energy(length)
    return np.pad(1 / energy, (0, length - 2 * framing.margin - len(energy)))


def _scaled(x: Variable, factors: np.ndarray) -> Variable:
    return x * factors.astype(CONTEXT.get().wide_dtype)


@operation("STFT")
def stft(
    x: Variable,
    window_size: int,
    stride: int,
    fft_size: int,
    window_type: str | None = "hanning",
    center: bool = True,
    pad_mode: str = "reflect",
    as_istft_backward: bool = False,
) -> tuple[Variable, ...]:
    """`y[k, t] = sum(window[n] * x[t * stride + n] * exp(-2j * pi * k * n / fft_size))`.

    (*B, L) gives real and imaginary parts, each (*B, fft_size // 2 + 1, frames). The periodic
    window, "hanning", "hamming" or "rectangular", lies in the middle of each frame. `center` first
    pads both ends by `fft_size // 2`, in `pad_mode` "reflect" or "constant". `as_istft_backward`
    gives the gradients of `istft`'s inputs instead, from `x` as that of its result.
    """
    check_choice("pad_mode", pad_mode, "reflect", "constant")
    if x.ndim == 0:
        raise ValueError("x needs an axis of samples, got shape ()")
    framing = _Framing(window_size, stride, fft_size, window_type, center)
    margins = (framing.margin, framing.margin)
    with widened():
        if not as_istft_backward:
            return framing.analyse(pad(x, margins, pad_mode))
        x = x * framing.gains(x.shape[-1] + sum(margins))
        return tuple(_scaled(y, framing.bin_weights()) for y in framing.analyse(pad(x, margins)))


@operation("ISTFT")
def istft(
    y_r: Variable,
    y_i: Variable,
    window_size: int,
    stride: int,
    fft_size: int,
    window_type: str | None = "hanning",
    center: bool = True,
    pad_mode: str = "reflect",
    as_stft_backward: bool = False,
) -> Variable:
    """The signal whose `stft` is `y_r + 1j * y_i`: windowed frames, added and then normalised.

    (*B, fft_size // 2 + 1, frames) gives (*B, (frames - 1) * stride + fft_size), less
    `fft_size // 2` at both ends with `center`. `as_stft_backward` gives the gradient of `stft`'s
    input instead, from those of its results; only then does `pad_mode` count.
    """
    check_choice("pad_mode", pad_mode, "reflect", "constant")
    framing = _Framing(window_size, stride, fft_size, window_type, center)
    if y_r.shape != y_i.shape or y_r.shape[-2:-1] != (framing.bins,):
        raise ValueError(
            f"y_r and y_i must be (..., {framing.bins}, frames), got {y_r.shape} and {y_i.shape}"
        )
    length, margin = (y_r.shape[-1] - 1) * framing.stride + framing.size, framing.margin
    places = framing.places(length)
    with widened():
        if as_stft_backward and pad_mode == "reflect":
            inner = length - 2 * margin
            mirrored = take(extended_places(inner, margin, margin, "reflect"), places)
            return framing.synthesise(y_r, y_i, mirrored, inner)
        if not as_stft_backward:
            y_r, y_i = (_scaled(y, framing.bin_weights()) for y in (y_r, y_i))
        x = part(framing.synthesise(y_r, y_i, places, length), -1, margin, length - margin)
        return x if as_stft_backward else x * framing.gains(length)
