"""Sliding windows as the macros that kernels/windows.h reads."""

from __future__ import annotations

from typing import Any

from nnlayers.functions.convolutions.windows import Windows

MAX_SPATIAL_AXES = 3


def window_constants(windows: Windows) -> dict[str, Any]:
    """INPUT_Z, INPUT_Y, INPUT_X, OUTPUT_Z and so on, for every field."""
    return {
        f"{field.upper()}_{axis}": size
        for field, sizes in windows.in_3d()._asdict().items()
        for axis, size in zip("ZYX", sizes, strict=True)
    }
