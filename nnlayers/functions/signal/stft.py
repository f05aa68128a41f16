"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

import math

import numpy as np

from nnlayers.functions.arrays.shaping import split, stack
from nnlayers.functions.arrays.slicing import check_choice, pad, padded, part
from nnlayers.functions.indexing.gathering import take_on_axis
from nnlayers.functions.indexing.rows import AddRows
from nnlayers.functions.linalg.products import swap_last
from nnlayers.functions.signal.fft import Fourier
from nnlayers.graph import views
from nnlayers.graph.context import CONTEXT, widened
from nnlayers.graph.function import as_variable
from nnlayers.graph.operation import operation
from nnlayers.graph.variable import Variable

__all__ = ["istft", "stft"]

# Each window is `1 - depth - depth * cos(2 * pi * n / size)`.
_DEPTHS = {"hanning": 0.5, "hamming": 0.46, "rectangular": 0.0, None: 0.0}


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
        self.size, self.stride = int(fft_size), int(stride)
        self.bins, self.margin = self.size // 2 + 1, self.size // 2 if center else 0
        depth, spare = _DEPTHS[window_type], self.size - int(window_size)
        window = 1 - depth - depth * np.cos(2 * np.pi / window_size * np.arange(window_size))
        self.window = np.pad(window, (spare // 2, spare - spare // 2))

    def places(self, length: int) -> np.ndarray:
        """(frames, fft_size): what each frame reads of a signal with its margins."""
        if length < self.size:
            raise ValueError(f"a signal of {length} samples is shorter than fft_size={self.size}")
        return np.add.outer(np.arange(0, length - self.size + 1, self.stride), np.arange(self.size))

    def bin_weights(self) -> np.ndarray:
        """(bins, 1): most bins also stand for their mirror images."""
        return np.where(2 * np.arange(self.bins) % self.size, 2, 1)[:, None] / self.size

    def gains(self, length: int) -> np.ndarray:
        """What undoes the overlapping windows, between the margins of `length` samples."""
        places = self.places(length)
        squares = np.broadcast_to(self.window**2, places.shape)
        energy = np.bincount(places.ravel(), squares.ravel())[self.margin : length - self.margin]
        if energy.min(initial=1) < 1e-11:
            raise ValueError(
                f"no window covers sample {energy.argmin()}, so it cannot be restored: use a "
                "smaller stride, center=True or another window"
            )
        return np.pad(1 / energy, (0, length - 2 * self.margin - len(energy)))

    def analyse(self, x: Variable) -> tuple[Variable, ...]:
        frames = take_on_axis(x, as_variable(self.places(x.shape[-1])), x.ndim - 1)
        real = views.reshape(_scaled(frames, self.window), (*frames.shape, 1))
        spectra = part(Fourier(-1)(padded(real, [(0, 1)])), -2, 0, self.bins)
        return tuple(map(swap_last, split(spectra, -1)))

    def synthesise(self, real: Variable, imaginary: Variable, places: np.ndarray) -> Variable:
        """The transpose of `analyse`, which adds the frames at `places`."""
        spectra = stack(swap_last(real), swap_last(imaginary), axis=-1)
        waves = Fourier(1)(padded(spectra, [(0, self.size - self.bins), (0, 0)]))
        frames = _scaled(views.reshape(part(waves, -1, 0, 1), waves.shape[:-1]), self.window)
        batch, length = real.shape[:-2], int(places.max()) + 1
        rows = swap_last(views.reshape(frames, (math.prod(batch), places.size)))
        return views.reshape(swap_last(AddRows(length)(rows, places.ravel())), (*batch, length))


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
        x = _scaled(x, framing.gains(x.shape[-1] + sum(margins)))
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
            mirrored = np.pad(np.arange(length - 2 * margin), margin, "reflect")
            return framing.synthesise(y_r, y_i, mirrored[places])
        if not as_stft_backward:
            y_r, y_i = (_scaled(y, framing.bin_weights()) for y in (y_r, y_i))
        x = part(framing.synthesise(y_r, y_i, places), -1, margin, length - margin)
        return x if as_stft_backward else _scaled(x, framing.gains(length))
