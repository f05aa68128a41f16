"""Parameters and solver states as plain arrays: what the formats read and write."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np


class StoredParameter(NamedTuple):
    values: np.ndarray
    #: None where the file does not say.
    need_grad: bool | None


class StoredState(NamedTuple):
    t: int
    arrays: dict[str, np.ndarray]


#: By parameter name, in order.
StoredParameters: TypeAlias = dict[str, StoredParameter]
StoredStates: TypeAlias = dict[str, StoredState]
