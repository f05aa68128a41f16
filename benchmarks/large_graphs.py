"""Time the first training step of large graphs: `python -m benchmarks.large_graphs`.

The time covers building the graph, planning, compiling with an empty cache, and running once.
"""

import argparse
import os
import tempfile
import time

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from benchmarks.custom_layers import enter


def lstm(steps=1000, batch=8, width=32):
    x = nn.Variable.from_numpy_array(np.random.default_rng(0).normal(size=(steps, batch, width)))
    h, c = (F.constant(0, (1, 1, batch, width)) for _ in range(2))
    return F.mean(PF.lstm(x, h, c)[0] ** 2), {}


def many_parameters(count=5000, batch=8, width=16):
    h = nn.Variable.from_numpy_array(np.random.default_rng(0).normal(size=(batch, width)))
    for i in range(count // 2):
        h = F.tanh(PF.affine(h, width, name=f"layer{i}"))
    return F.mean(h**2), {"clip_norm": 1.0}


GRAPHS = {graph.__name__: graph for graph in (lstm, many_parameters)}


def first_step(graph):
    start = time.perf_counter()
    loss, options = graph()
    solver = S.Adam()
    solver.set_parameters(nn.get_parameters())
    nn.compile(loss, solver=solver, **options)()
    if not np.isfinite(loss.d):
        raise SystemExit("the loss is not finite")
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_graphs", description=__doc__)
    parser.add_argument("graphs", nargs="+", choices=GRAPHS)
    parser.add_argument("--context", default="cpu")
    options = parser.parse_args()
    for name in options.graphs:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["NNLAYERS_CACHE"] = folder
            enter(options.context, "float")
            nn.clear_parameters()
            print(f"{name:16} {first_step(GRAPHS[name]):6.2f} s", flush=True)


if __name__ == "__main__":
    main()
