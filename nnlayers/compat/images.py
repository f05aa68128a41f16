"""`nnabla.utils.image_utils`, on Pillow. A size is (width, height)."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnlayers.io.files import File, atomic_write, name_of, reading

__all__ = ["imload", "imread", "imresize", "imsave", "imwrite", "set_backend"]

_FILTERS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
_COLOUR_MODES = {3: "RGB", 4: "RGBA"}


def _pillow() -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError("images need Pillow: pip install 'nnlayers[image]'") from error
    return Image


def _channels_last(image: np.ndarray, channel_first: bool) -> np.ndarray:
    image = np.asarray(image)
    if image.ndim not in (2, 3):
        raise ValueError(f"an image needs 2 or 3 axes, got shape {image.shape}")
    return image.transpose(1, 2, 0) if channel_first and image.ndim == 3 else image


def _as_asked(image: np.ndarray, channel_first: bool) -> np.ndarray:
    return image.transpose(2, 0, 1) if channel_first and image.ndim == 3 else image


def imread(
    path: File,
    grayscale: bool = False,
    size: Sequence[int] | None = None,
    interpolate: str = "bilinear",
    channel_first: bool = False,
    as_uint16: bool = False,
    num_channels: int = -1,
    return_palette_indices: bool = False,
    **kwargs: Any,
) -> np.ndarray:
    """(height, width, channels), or (height, width) if grey. `num_channels` -1 keeps the file's."""
    allowed = (-1, 0, 1) if grayscale else (-1, 3, 4)
    if num_channels not in allowed:
        raise ValueError(f"imread: with {grayscale=}, num_channels must be one of {allowed}")
    pillow = _pillow()
    errors = (OSError, SyntaxError, ValueError, pillow.DecompressionBombError)
    with reading(path, "picture", *errors) as stream, pillow.open(stream) as picture:
        if picture.mode.startswith("I") and num_channels not in _COLOUR_MODES:  # 16-bit grey
            image = np.array(picture).astype(np.uint16)
        elif picture.mode == "P" and return_palette_indices:
            image = np.array(picture)
        else:
            own = {"P": "RGB", "PA": "RGBA", "1": "L"}.get(picture.mode, picture.mode)
            mode = "L" if grayscale else _COLOUR_MODES.get(num_channels, own)
            image = np.array(picture.convert(mode))
    if as_uint16 and image.dtype == np.uint8:
        image = image.astype(np.uint16) * 257
    if size is not None:
        image = imresize(image, size, interpolate)
    return _as_asked(image[..., None] if num_channels == 1 else image, channel_first)


def imresize(
    img: np.ndarray,
    size: Sequence[int],
    interpolate: str = "bilinear",
    channel_first: bool = False,
    **kwargs: Any,
) -> np.ndarray:
    """`img` at `size`. uint8 and uint16 keep their type, and any other becomes float32."""
    if interpolate not in _FILTERS:
        raise ValueError(f"imresize: interpolate must be one of {_FILTERS}, got {interpolate!r}")
    pillow, image = _pillow(), _channels_last(img, channel_first)
    width, height = map(int, size)

    def resized(part: np.ndarray) -> np.ndarray:
        method = pillow.Resampling[interpolate.upper()]
        return np.array(pillow.fromarray(part).resize((width, height), method))

    if image.dtype == np.uint8 and image.shape[2:] in ((3,), (4,)):
        return _as_asked(resized(image), channel_first)
    planes = np.atleast_3d(image if image.dtype == np.uint8 else image.astype(np.float32))
    result = np.dstack([resized(planes[..., i]) for i in range(planes.shape[2])])
    if image.dtype == np.uint16:
        result = result.round().clip(0, 65535).astype(np.uint16)
    return _as_asked(result.reshape(height, width, *image.shape[2:]), channel_first)


def imsave(
    path: File,
    img: np.ndarray,
    channel_first: bool = False,
    as_uint16: bool = False,
    auto_scale: bool = True,
    **kwargs: Any,
) -> None:
    """Write uint8 or uint16 pixels or, with `auto_scale`, others between 0 and 1."""
    pillow, image = _pillow(), _channels_last(img, channel_first)
    dtype = np.dtype(np.uint16 if as_uint16 else np.uint8)
    if image.dtype != dtype:
        if not auto_scale:
            raise ValueError(f"imsave: without auto_scale img must be {dtype}, got {image.dtype}")
        if image.dtype in (np.uint8, np.uint16):
            # The nudge keeps truncation from losing a level.
            image = (image + 1e-6) / (255 if as_uint16 else 65535)
        elif not 0 <= image.min() <= image.max() <= 1:
            raise ValueError(
                f"imsave: {image.dtype} pixels must lie between 0 and 1, got {image.min()} to "
                f"{image.max()}"
            )
        image = (image * (65535.0 if as_uint16 else 255.0)).astype(dtype)
    image = image[..., 0] if image.shape[2:] == (1,) else image
    if image.ndim == 3 and (as_uint16 or image.shape[2] > 4):
        raise ValueError(f"imsave: cannot write {dtype} pixels with {image.shape[2]} channels")
    suffix = Path(name_of(path)).suffix.lower() or ".png"
    if suffix not in pillow.registered_extensions():
        raise ValueError(f"imsave: {name_of(path)} does not end in a picture's extension")
    with atomic_write(path) as scratch:
        pillow.fromarray(image).save(scratch, pillow.registered_extensions()[suffix])


def set_backend(backend: str) -> None:
    """Changes nothing: Pillow does all the work."""


imload, imwrite = imread, imsave
