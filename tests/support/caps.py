"""A cap on the time and memory that one fuzzed input may take."""

import contextlib
import faulthandler
import sys
import tracemalloc


@contextlib.contextmanager
def capped(mebibytes, seconds=60):
    """Fails past `mebibytes` of Python's and NumPy's memory; ends the process past `seconds`."""
    # A signal or an exception could not stop a hang inside C, such as 9 ** 9 ** 9.
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()
        faulthandler.cancel_dump_traceback_later()
    assert peak < mebibytes, f"took {peak:.0f} MiB"
