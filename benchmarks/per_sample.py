"""Time per-sample gradients of LeNet: `python -m benchmarks.per_sample --context cpu`.

The peer is torch.compile of torch.vmap(grad), on a GPU replayed as a CUDA graph. It runs in a
process of its own, and the two take turns.
"""

import argparse
import math
import os
import sys
import tempfile

import numpy as np

from benchmarks.custom_layers import enter, medians, timer
from benchmarks.server import Server

#: As PyTorch stores them, each followed by its bias.
WEIGHTS = ((16, 1, 5, 5), (16, 16, 5, 5), (50, 256), (10, 50))


def arrays(batch):
    """The images, the labels and the parameters."""
    rng, parameters = np.random.default_rng(0), []
    for shape in WEIGHTS:
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        parameters += [rng.uniform(-bound, bound, s).astype(np.float32) for s in (shape, shape[:1])]
    images = rng.standard_normal((batch, 1, 28, 28), np.float32)
    return images, rng.integers(0, 10, batch), parameters


def our_step(options):
    """The step, its context, and a function that reads the gradients in PyTorch's layout."""
    nn, context = enter(options.context, "float")
    F, leaf = nn.functions, nn.Variable.from_numpy_array
    images, labels, parameters = arrays(options.batch_size)
    p = [leaf(w.T if w.ndim == 2 else w, need_grad=True) for w in parameters]

    def gradients(image, label):
        h = image[None]
        for w, b in (p[:2], p[2:4]):
            h = F.relu(F.max_pooling(F.convolution(h, w, b), (2, 2)))
        logits = F.affine(F.relu(F.affine(h, *p[4:6])), *p[6:])
        return nn.grad(F.softmax_cross_entropy(logits, label[None]), p)

    results = nn.vmap(gradients)(leaf(images), leaf(labels))
    return nn.compile(results), context, lambda: [g.d.mT if g.ndim == 3 else g.d for g in results]


def serve(gpu, batch, path):
    """The peer's timer."""
    import torch

    F, device = torch.nn.functional, "cuda" if gpu else "cpu"
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    images, labels, parameters = arrays(batch)
    images, labels, *p = (torch.tensor(a, device=device) for a in (images, labels, *parameters))

    def loss(p, image, label):
        h = image[None]
        for w, b in (p[:2], p[2:4]):
            h = F.relu(F.max_pool2d(F.conv2d(h, w, b), 2))
        logits = F.linear(F.relu(F.linear(h.flatten(1), *p[4:6])), *p[6:])
        return F.cross_entropy(logits, label[None])

    compiled = torch.compile(torch.vmap(torch.func.grad(loss), (None, 0, 0)), fullgraph=True)

    def step():
        return compiled(p, images, labels)

    np.savez(path, *(g.cpu().numpy() for g in step()))
    if not gpu:
        return timer(step, lambda: None)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    # The graph uses these tensors, so they must live as long as it does.
    return timer(lambda alive=(step, results): graph.replay(), torch.cuda.synchronize)


def compare(options, path):
    step, context, gradients = our_step(options)
    ours = timer(step, context.memory.synchronize)
    arguments = options.context != "cpu", options.batch_size, path
    with Server("benchmarks.per_sample", *arguments, peer_python=options.peer_python) as theirs:
        theirs()  # Its compiler must be done before either side is timed.
        our_seconds, their_seconds = medians([ours, theirs], options.rounds)

    pairs = zip(gradients(), np.load(path).values(), strict=True)
    error = max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)
    print(f"per-sample gradients of LeNet, batch {options.batch_size}, float32")
    print(f"  torch.compile {their_seconds * 1e3:8.4f} ms  results differ by {error:.1e}")
    if not error < 1e-2:  # Rounding may move a maximum to its neighbour.
        sys.exit("the two sides do not compute the same gradients")
    print(f"  nnlayers      {our_seconds * 1e3:8.4f} ms  {their_seconds / our_seconds:.2f}x")
    if options.profile:
        print(step.profile())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.per_sample", description=__doc__)
    parser.add_argument("--context", default="cudnn", choices=["cpu", "cuda", "cudnn"])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--peer-python", default=sys.executable, help="one with PyTorch and NumPy")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", action="store_true", help="print our stages")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(options, os.path.join(folder, "gradients.npz"))


if __name__ == "__main__":
    main()
