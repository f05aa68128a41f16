"""Seeds for initial weights and for random functions."""

from __future__ import annotations

import numpy as np

from nnlayers.graph.random import GLOBAL_STATE, fresh_state

__all__ = ["prng", "pseed", "seed", "set_function_seed", "set_parameter_seed"]

pseed = 313
#: What initializers draw from, unless they are given an `rng`.
prng = np.random.RandomState(pseed)


def set_parameter_seed(seed_value: int) -> None:
    """Restart the generator of initial weights."""
    global pseed
    prng.seed(seed_value)
    pseed = seed_value


def set_function_seed(seed_value: int) -> None:
    """Restart the generator of every random function that has no `seed` of its own."""
    GLOBAL_STATE.d = fresh_state(seed_value)


def seed(seed_value: int, set_function_seed: bool = True, set_parameter_seed: bool = True) -> None:
    """Restart both generators, or only the chosen one."""
    for chosen, restart in zip((set_function_seed, set_parameter_seed), _RESTARTS, strict=True):
        if chosen:
            restart(seed_value)


_RESTARTS = (set_function_seed, set_parameter_seed)
