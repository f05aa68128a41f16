"""Seeds for initial weights and for random functions. A seed acts on the thread that sets it."""

from __future__ import annotations

import threading

import numpy as np

from nnlayers.graph.random import THREAD_STATE

__all__ = ["prng", "pseed", "seed", "set_function_seed", "set_parameter_seed"]

pseed = 313
#: What initializers draw from, unless they are given an `rng`.
prng = np.random.RandomState(pseed)
_threads = threading.local()


def _generator() -> np.random.RandomState:
    """`prng`, unless this is another thread that has set a seed for itself."""
    return getattr(_threads, "prng", prng)


def set_parameter_seed(seed_value: int) -> None:
    """Restart the generator of initial weights."""
    global pseed
    if threading.current_thread() is threading.main_thread():
        prng.seed(seed_value)
        pseed = seed_value
    else:
        _threads.prng = np.random.RandomState(seed_value)


def set_function_seed(seed_value: int) -> None:
    """Restart the generator of every random function that has no `seed` of its own."""
    THREAD_STATE.seed(seed_value)


def seed(seed_value: int, set_function_seed: bool = True, set_parameter_seed: bool = True) -> None:
    """Restart both generators, or only the chosen one."""
    for chosen, restart in zip((set_function_seed, set_parameter_seed), _RESTARTS, strict=True):
        if chosen:
            restart(seed_value)


_RESTARTS = (set_function_seed, set_parameter_seed)
