"""`nnabla.testing`."""

from __future__ import annotations

from typing import Any

import numpy as np

__all__ = ["assert_allclose"]


def assert_allclose(
    actual: Any,
    desired: Any,
    rtol: float = 1e-5,
    atol: float = 1e-6,
    equal_nan: bool = True,
    err_msg: str = "",
    verbose: bool = True,
) -> None:
    """NumPy's, with tolerances that suit float32."""
    np.testing.assert_allclose(actual, desired, rtol, atol, equal_nan, err_msg, verbose)
