"""Long runs, each in a fresh process: `python -m tests.support.soak NAME EXTENSION COUNT`.

Each is a generator that yields after every round. What is printed is the memory in use after
each quarter of the rounds.
"""

import gc
import json
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context


def classifier(batch, width=16):
    x, t = nn.Variable((batch, 8)), nn.Variable((batch, 1))
    h = F.dropout(F.tanh(PF.affine(x, width, name="hidden")), 0.25)
    loss = F.mean(F.softmax_cross_entropy(PF.affine(h, 3, name="output"), t))
    return x, t, loss


def adam():
    solver = S.Adam()
    solver.set_parameters(nn.get_parameters())
    return solver


def feed(x, t, rng):
    x.d, t.d = rng.random(x.shape, np.float32), rng.integers(3, size=t.shape)


def steps(count):
    x, t, loss = classifier(4)
    solver, rng = adam(), np.random.default_rng(0)
    step = nn.compile(loss, solver=solver)
    for turn in range(count):
        feed(x, t, rng)
        solver.set_learning_rate(1e-3 / (1 + turn))
        step()
        assert turn % 10 or np.isfinite(loss.d)
        yield


def graphs(count):
    """Half are run by hand, and half compiled."""
    classifier(4)
    solver, rng = adam(), np.random.default_rng(0)
    for turn in range(count):
        x, t, loss = classifier(4)
        feed(x, t, rng)
        if turn % 2:
            nn.compile(loss, solver=solver)()
        else:
            solver.zero_grad()
            loss.forward()
            loss.backward()
            solver.update()
        assert np.isfinite(loss.d)
        yield


def constants(count):
    """No two graphs are equal, so each adds to every cache of traces and plans."""
    x = nn.Variable.from_numpy_array(np.ones(4, np.float32), need_grad=True)
    for turn in range(count):
        y = F.sum(F.leaky_relu(x, 1 / (2 + turn)) * turn)
        y.forward()
        y.backward()
        assert y.d == 4 * turn
        yield


def batch_sizes(count):
    """Each is larger than the last, so that no freed block can serve again."""
    rng = np.random.default_rng(0)
    for size in range(1, 500):  # Else the cache of traces would still fill in the last quarter.
        classifier(size, 256)
    solver = adam()
    for turn in range(count):
        x, t, loss = classifier(1000 + turn, 256)
        feed(x, t, rng)
        nn.compile(loss, solver=solver)()
        assert np.isfinite(loss.d)
        yield


def memory(extension):
    gc.collect()
    found = {
        "objects": sys.getallocatedblocks(),
        "host bytes": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE,
        "libraries": Path("/proc/self/maps").read_text().count(".so (deleted)"),
    }
    if extension == "cuda":
        import cupy

        cupy.cuda.Device().synchronize()
        pool = cupy.get_default_memory_pool()
        found["device arrays' bytes"] = pool.used_bytes()
        found["device pool's bytes"] = pool.total_bytes()
        found["other device bytes"] = own_device_bytes() - pool.total_bytes()
    return found


def own_device_bytes():
    """CUDA itself counts only all processes together."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(",") for line in subprocess.check_output(query, text=True).splitlines())
    return sum(int(mebibytes) << 20 for pid, mebibytes in rows if int(pid) == os.getpid())


if __name__ == "__main__":
    name, extension, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
    nn.set_default_context(get_extension_context(extension))
    rounds = enumerate(globals()[name](count), 1)
    print(json.dumps([memory(extension) for done, _ in rounds if done % (count // 4) == 0]))
