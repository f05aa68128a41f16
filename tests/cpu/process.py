"""Runs a script in a new process, for what is settled once in each: compiler, cache and threads."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PRELUDE = """
import os, sys, time
import numpy as np
import nnlayers as nn
import nnlayers.functions as F

def is_native(step):
    return any(stage.extension == "cpu" for stage in step._plan().stages)

def sum_of_squares(size):
    '''A compiled step, and a function that runs and checks it.'''
    x = nn.Variable.from_numpy_array(np.full(size, 3, np.float32), need_grad=True)
    step = nn.compile(F.sum(x * x), backward=True)
    def run():
        x.grad.zero()
        step()
        assert (x.g == 6).all()
    return step, run
"""


def command(script):
    return [sys.executable, "-c", _PRELUDE + textwrap.dedent(script)]


def environment(**changes):
    changed = os.environ | changes
    return {name: str(value) for name, value in changed.items() if value is not None}


def run(script, **changes):
    """The lines that it printed, and those on its standard error. None unsets a variable."""
    done = subprocess.run(
        command(script), env=environment(**changes), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), done.stderr.splitlines()
