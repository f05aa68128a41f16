"""`nnabla.lms`, whose swapping of arrays to the host nnlayers does not do."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

__all__ = ["SwapInOutScheduler"]


class SwapInOutScheduler(contextlib.nullcontext[None]):
    """Warns, and lets the step run as it is: the results are the same, if it fits."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        warnings.warn(
            "nnlayers does not swap arrays to the host: to save memory, use nn.recompute() or "
            "nn.compile(..., accumulate=N)",
            stacklevel=2,
        )
