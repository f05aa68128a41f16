"""What NumPy has removed since nnabla's scripts were written."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


def _asfarray(a: ArrayLike, dtype: DTypeLike = np.float64) -> np.ndarray:
    return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else np.float64)


def _in1d(ar1: ArrayLike, ar2: ArrayLike, *args: Any, **kwargs: Any) -> np.ndarray:
    return np.isin(np.ravel(ar1), ar2, *args, **kwargs)


_REMOVED = {
    "Inf": np.inf,
    "Infinity": np.inf,
    "NAN": np.nan,
    "NINF": -np.inf,
    "NZERO": -0.0,
    "NaN": np.nan,
    "PINF": np.inf,
    "PZERO": 0.0,
    "alltrue": np.all,
    "asfarray": _asfarray,
    "asscalar": lambda a: a.item(),
    "cfloat": np.complex128,
    "complex": complex,
    "complex_": np.complex128,
    "cumproduct": np.cumprod,
    "float": float,
    "float_": np.float64,
    "in1d": _in1d,
    "infty": np.inf,
    "int": int,
    "longfloat": np.longdouble,
    "mat": np.asmatrix,
    "math": math,
    "msort": lambda a: np.sort(a, axis=0),
    "object": object,
    "product": np.prod,
    "round_": np.round,
    "row_stack": np.vstack,
    "singlecomplex": np.complex64,
    "sometrue": np.any,
    "str": str,
    "string_": np.bytes_,
    "trapz": np.trapezoid,
    "unicode": str,
    "unicode_": np.str_,
}

# How NumPy refuses the calls that 2.4 dropped, which no added name can bring back.
_REFUSALS = re.compile(
    r"only 0-dimensional arrays can be converted to Python scalars"
    r"|unexpected keyword argument '(newshape|fix_imports)'"
    r"|(percentile|quantile)\(\) got an unexpected keyword argument 'interpolation'"
    r"|^reshape\(\) missing 1 required positional argument: 'shape'"
)


def restore_numpy_names() -> None:
    vars(np).update(_REMOVED | vars(np))


def advice_on(error: BaseException) -> str | None:
    """What to do about `error`, if an older NumPy may have accepted the call that raised it."""
    if np.lib.NumpyVersion(np.__version__) < "2.4.0.dev0":
        return None
    # NumPy wraps one of them in a ValueError when an array is assigned to an element.
    if not any(
        isinstance(e, TypeError) and _REFUSALS.search(str(e)) for e in (error, error.__cause__)
    ):
        return None
    return (
        "NumPy 2.4 dropped calls that nnabla's scripts use, such as reshape(newshape=) and float() "
        f"of a one-element array, and this is NumPy {np.__version__}. The nnabla extra brings one "
        "that has them: pip install 'nnlayers[nnabla]'"
    )
