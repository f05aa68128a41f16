"""Time layers written as nests beside the same from `F`: `python -m benchmarks.nests`."""

import argparse

import numpy as np

import nnlayers as nn
import nnlayers.functions as F
from benchmarks.custom_layers import enter, medians, timer

SOFTMAX = """
    top[n] max= x[n, j]
    e[n, j] = exp(x[n, j] - top[n])
    total[n] += e[n, j]
    y[n, j] = e[n, j] / total[n]
"""
LAYER_NORM = """
    mean[n] += x[n, j] / x.shape[1]
    variance[n] += (x[n, j] - mean[n]) ** 2 / x.shape[1]
    y[n, j] = (x[n, j] - mean[n]) / sqrt(variance[n] + 1e-5) * gamma[j] + beta[j]
"""
ROW_SUM = """
    total[n] += sin(x[n, j])
    y[n] = relu(total[n])
"""


def layer_norm(x, gamma, beta):
    return F.layer_normalization(x, F.reshape(beta, (1, -1)), F.reshape(gamma, (1, -1)))


#: By name: the nest, the built-in, and how many vectors they take after the matrix.
LAYERS = {
    "softmax": (nn.loop_nest(SOFTMAX), F.softmax, 0),
    "layer_norm": (nn.loop_nest(LAYER_NORM), layer_norm, 2),
    "row_sum": (nn.loop_nest(ROW_SUM), lambda x: F.relu(F.sum(F.sin(x), axis=1)), 0),
}


def results(layer, vectors, shape, backward):
    """The layer's output on fixed random inputs, and with `backward` all of its gradients."""
    rng = np.random.default_rng(0)

    def draw(shape):
        return nn.Variable.from_numpy_array(rng.standard_normal(shape, np.float32), need_grad=True)

    inputs = [draw(shape), *(draw(shape[1:]) for _ in range(vectors))]
    y = layer(*inputs)
    return [y, *nn.grad(y, inputs, grad_outputs=draw(y.shape))] if backward else [y]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nests", description=__doc__)
    parser.add_argument("--context", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--shape", type=int, nargs=2, default=(8192, 1024))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", action="store_true", help="print the stages of both")
    options = parser.parse_args()
    _, context = enter(options.context, "float")
    print(f"{'ms':28} {'nest':>8} {'built-in':>8}  nest / built-in")
    for name, (*layers, vectors) in LAYERS.items():
        for backward in (False, True):
            outputs = [results(layer, vectors, options.shape, backward) for layer in layers]
            steps = list(map(nn.compile, outputs))
            timers = [timer(step, context.memory.synchronize) for step in steps]
            nest, built_in = medians(timers, options.rounds)
            for a, b in zip(*outputs, strict=True):
                if not np.linalg.norm(a.d - b.d) <= 1e-3 * np.linalg.norm(b.d):
                    raise SystemExit("the two sides do not compute the same layer")
            title = f"{name} and gradients" if backward else name
            print(f"{title:28} {nest * 1e3:8.4f} {built_in * 1e3:8.4f}  {nest / built_in:.2f}")
            if options.profile:
                print(*(step.profile() for step in steps), sep="\n")


if __name__ == "__main__":
    main()
