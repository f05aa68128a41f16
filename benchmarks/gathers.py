"""Time nests with loaded subscripts: `python -m benchmarks.gathers messages spline`.

Each runs forward and backward in float32, in turns with the same layer under torch.compile.
"""

import argparse
import sys

import numpy as np
import torch

from benchmarks.custom_layers import enter, medians, timer


def messages(nn, rng, scale):
    """Weighted message passing on a random graph with 20 edges a node."""
    nodes, edges = 5000 * scale, 100_000 * scale
    layer = nn.loop_nest(
        "y[to[e], f] += x[source[e], f] * w[e]", shapes={"y": ("x.shape[0]", "x.shape[1]")}
    )

    def reference(to, x, source, w):
        return torch.zeros_like(x).index_add(0, to, x[source] * w[:, None])

    to, source = rng.integers(nodes, size=(2, edges))
    x, w = rng.random((nodes, 128), np.float32), rng.random(edges, np.float32)
    return layer, reference, [to, x, source, w]


def spline(nn, rng, scale):
    """A Kolmogorov-Arnold layer of width 128, in which each input weights 3 of 16 knots."""
    layer = nn.loop_nest("y[n, o] += share[n, i, k] * knots[i, first[n, i] + k, o]")

    def reference(share, knots, first):
        i, k = (torch.arange(n, device=knots.device) for n in share.shape[1:])
        return (share[..., None] * knots[i[:, None], first[..., None] + k]).sum((1, 2))

    rows = 200 * scale
    share, knots = (rng.random(s, np.float32) for s in ((rows, 128, 3), (128, 16, 128)))
    return layer, reference, [share, knots, rng.integers(14, size=(rows, 128))]


def compare(measure, options):
    (nn, context), rng = enter(options.context, "float"), np.random.default_rng(0)
    on_gpu = options.context == "cuda"
    layer, reference, arrays = measure(nn, rng, 20 if on_gpu else 1)
    inputs = [nn.Variable.from_numpy_array(x, need_grad=x.dtype.kind == "f") for x in arrays]
    y = layer(*inputs)
    dy = nn.Variable.from_numpy_array(rng.random(y.shape, np.float32))
    results = [y, *nn.grad(y, [x for x in inputs if x.need_grad], grad_outputs=dy)]
    step, compiled = nn.compile(results), torch.compile(reference)
    *tensors, seed = (
        torch.tensor(x.d, device=options.context, requires_grad=x.need_grad) for x in (*inputs, dy)
    )

    def peer():
        y = compiled(*tensors)
        return y.detach(), *torch.autograd.grad(y, [x for x in tensors if x.requires_grad], seed)

    wait = torch.cuda.synchronize if on_gpu else context.memory.synchronize
    ours, theirs = medians([timer(step, wait), timer(peer, wait)], options.rounds)
    for a, b in zip(results, peer(), strict=True):
        if not np.linalg.norm(a.d - b.cpu().numpy()) < 1e-4 * np.linalg.norm(a.d):
            sys.exit("the two sides do not compute the same layer")
    print(f"{measure.__name__}: forward and backward of {[x.shape for x in arrays]}")
    print(f"  torch.compile {theirs * 1e3:9.3f} ms")
    print(f"  nnlayers      {ours * 1e3:9.3f} ms  {theirs / ours:.2f}x", flush=True)


def main():
    measures = {"messages": messages, "spline": spline}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gathers", description=__doc__)
    parser.add_argument("names", nargs="+", choices=measures)
    parser.add_argument("--context", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.names:
        compare(measures[name], options)


if __name__ == "__main__":
    main()
