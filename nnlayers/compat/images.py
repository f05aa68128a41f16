"""`nnabla.utils.image_utils`, on Pillow. A size is (width, height)."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image, ImageFile

from nnlayers.io.files import File, FileFormatError, atomic_write, name_of, reading

__all__ = [
    "backend_manager",
    "get_available_backends",
    "get_backend",
    "imload",
    "imread",
    "imresize",
    "imsave",
    "imwrite",
    "minmax_auto_scale",
    "rescale_pixel_intensity",
    "set_backend",
]

_BACKEND = "PilBackend"
_FILTERS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
_COLOUR_MODES = {3: "RGB", 4: "RGBA"}
_OWN_MODES = {"P": "RGB", "PA": "RGBA", "1": "L"}


def _channels_last(image: np.ndarray, channel_first: bool) -> np.ndarray:
    image = np.asarray(image)
    if image.ndim not in (2, 3):
        raise ValueError(f"an image needs 2 or 3 axes, got shape {image.shape}")
    return image.transpose(1, 2, 0) if channel_first and image.ndim == 3 else image


def _as_asked(image: np.ndarray, channel_first: bool) -> np.ndarray:
    return image.transpose(2, 0, 1) if channel_first and image.ndim == 3 else image


def _has_deep_colour(picture: ImageFile.ImageFile) -> bool:
    """Only the decoder's arguments, such as "RGB;16B", show it: the mode is plain RGB."""
    stored = " ".join(str(tile[3]) for tile in picture.tile)
    return not picture.mode.startswith("I") and re.search(r";16[BLN]", stored) is not None


def _deep_grey(pixels: np.ndarray, num_channels: int, name: str) -> np.ndarray:
    """Integer grey levels as uint16. Pillow's own conversion to colour would clip them at 255."""
    grey = pixels.astype(np.uint16)
    if not np.array_equal(grey, pixels):
        raise FileFormatError(f"{name} has grey levels outside 0 to 65535")
    if num_channels not in _COLOUR_MODES:
        return grey
    return np.dstack([grey, grey, grey, np.full_like(grey, 65535)][:num_channels])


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
    errors = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
    with reading(path, "picture", *errors) as stream, Image.open(stream) as picture:
        if as_uint16 and _has_deep_colour(picture):
            raise FileFormatError(f"{name_of(path)}: Pillow reads only 8 bits of 16-bit colour")
        if picture.mode.startswith("I"):
            image = _deep_grey(np.array(picture), num_channels, name_of(path))
        elif picture.mode == "P" and return_palette_indices:
            image = np.array(picture)
        else:
            own = _OWN_MODES.get(picture.mode, picture.mode)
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
    image = _channels_last(img, channel_first)
    width, height = map(int, size)

    def resized(part: np.ndarray) -> np.ndarray:
        method = Image.Resampling[interpolate.upper()]
        return np.array(Image.fromarray(part).resize((width, height), method))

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
    image = _channels_last(img, channel_first)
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
    if suffix not in Image.registered_extensions():
        raise ValueError(f"imsave: {name_of(path)} does not end in a picture's extension")
    with atomic_write(path) as scratch:
        Image.fromarray(image).save(scratch, Image.registered_extensions()[suffix])


def rescale_pixel_intensity(
    img: np.ndarray,
    input_low: float = 0,
    input_high: float = 255,
    output_low: float = 0,
    output_high: float = 255,
    output_type: DTypeLike | None = None,
) -> np.ndarray:
    """Map the input range to the output range, in `img`'s type unless `output_type` is given.

    An input range of one value counts from 0. An integer type saturates, and never wraps.
    """
    img = np.asarray(img)
    dtype: np.dtype[Any] = np.dtype(img.dtype if output_type is None else output_type)
    low, high = float(input_low if input_low != input_high else 0), float(input_high)
    fraction = (img.astype(np.float64) - low) / ((high - low) or 1)
    scaled = output_low + fraction * (float(output_high) - float(output_low))
    if dtype.kind in "iu":
        scaled = scaled.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return scaled.astype(dtype)


def minmax_auto_scale(img: np.ndarray, as_uint16: bool = False) -> np.ndarray:
    """`img` stretched to fill the range of uint8, or of uint16."""
    top, dtype = (65535, np.uint16) if as_uint16 else (255, np.uint8)
    return rescale_pixel_intensity(img, np.min(img), np.max(img), 0, top, dtype)


def get_available_backends() -> list[str]:
    return [_BACKEND]


def get_backend() -> str:
    return _BACKEND


def set_backend(backend: str) -> None:
    """Changes nothing: as in nnabla, a backend that is not available is passed over."""


imload, imwrite = imread, imsave
#: nnabla's object that picks a backend for each call. Here it is the only backend too.
backend_manager: Any = SimpleNamespace(
    get_available_backends=get_available_backends,
    get_backend=get_backend,
    get_backend_from_name=lambda name: backend_manager if name == _BACKEND else None,
    get_best_backend=lambda path, operator: backend_manager,
    imread=imread,
    imresize=imresize,
    imsave=imsave,
    set_backend=set_backend,
)
