"""Planning time by the size of the graph: `python -m benchmarks.planning`.

It times every pass of a training step, in process CPU time, and leaves out the compiler.
Linear growth gives the same time per node at each size, and so a ratio of 1.
"""

import argparse
import gc
import time
from unittest import mock

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.ext_utils import get_extension_context
from nnlayers.graph.extension import load_extension

SHAPE = (8, 16)


def chain(nodes, weight):
    """Formulas in a row."""
    h = w = weight(SHAPE)
    for _ in range(nodes // 2):
        h = F.tanh(h * w)
    return h


def residual(nodes, weight):
    """Layers with parameters of their own, and so an update that grows too."""
    h = nn.Variable(SHAPE)
    for _ in range(nodes // 4):
        h = h + F.relu(F.affine(h, weight((16, 16)), weight((16,)))) * 0.5
    return h


def recurrent(nodes, weight):
    """One weight for all steps, which read slices of one input and fill one output."""
    w, h = weight((16, 16)), nn.Variable(SHAPE)
    states = []
    for x in F.split(weight((nodes // 3, *SHAPE))):
        h = F.tanh(F.affine(h, w) + x)
        states.append(h)
    return F.stack(*states)


def branches(nodes, weight):
    """Independent reductions of one value, all alive at once."""
    x = F.tanh(weight(SHAPE))
    return F.concatenate(*(F.sum(F.sin(x * (i + 2)), 1) for i in range(nodes // 3)))


def stateful(nodes, weight):
    """Dropout and running statistics, with every other block recomputed."""
    h = weight(SHAPE)
    for i in range(nodes // 3):
        running = nn.Variable((1, 16)), nn.Variable((1, 16))
        with nn.recompute(i % 2 == 0):
            h = F.dropout(F.relu(F.batch_normalization(h, None, None, *running)), 0.1)
    return h


GRAPHS = {graph.__name__: graph for graph in (chain, residual, recurrent, branches, stateful)}


def seconds_per_node(graph, nodes):
    parameters = {}

    def weight(shape):
        return parameters.setdefault(str(len(parameters)), nn.Variable(shape, need_grad=True))

    loss = F.mean(graph(nodes, weight))
    solver = S.Momentum()
    solver.set_parameters(parameters)
    gc.collect()
    start = time.process_time()
    nn.compile(loss, solver=solver).dump()
    return (time.process_time() - start) / nodes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", help=f"any of {', '.join(GRAPHS)}; by default all")
    parser.add_argument("--nodes", type=int, nargs=2, default=(1000, 10000))
    options = parser.parse_args()
    if unknown := set(options.graphs).difference(GRAPHS):
        parser.error(f"unknown graphs: {', '.join(sorted(unknown))}")
    nn.set_default_context(get_extension_context("cpu"))
    print(f"{'ms per node':12}", *(f"{n:8,}" for n in options.nodes), "   ratio")
    with mock.patch.object(load_extension("cpu"), "build"):
        for name in options.graphs or GRAPHS:
            seconds_per_node(GRAPHS[name], 24)  # Imports, and what is worked out once a formula.
            small, large = (seconds_per_node(GRAPHS[name], n) for n in options.nodes)
            print(
                f"{name:12} {small * 1e3:8.2f} {large * 1e3:8.2f} {large / small:8.2f}", flush=True
            )


if __name__ == "__main__":
    main()
