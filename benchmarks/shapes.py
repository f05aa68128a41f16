"""Time training on lengths that change: `python -m benchmarks.shapes --context cpu`.

A transformer of 4 blocks and width 256 is trained with Adam, and each step's loss is read. `new`
times 12 lengths from 37 to 114 that were never seen, after 5 others. `mixed` times 1,000 steps over
50 lengths, without the first 200. The peer is eager PyTorch. Each side has a process of its own and
an empty kernel cache, and they take turns. `memory` is our process's memory after 500 lengths up to
512, beside that after the longest alone.
"""

import argparse
import contextlib
import sys
import tempfile
import time

import numpy as np

from benchmarks.server import Server
from benchmarks.worker import process_bytes

WIDTH, HEADS, BLOCKS, VOCABULARY = 256, 4, 4, 256
#: The rows of the table of positions, when timing and when measuring memory.
POSITIONS, LONGEST = 128, 512
LEARNING_RATE = 1e-3
_MIXED = np.random.default_rng(0).choice(range(30, 130, 2), 1000).tolist()
#: For each workload: the lengths that are not counted, the rounds that are, and our sides.
WORKLOADS = {
    "new": (
        [64, 50, 121, 32, 99],
        [[length] for length in range(37, 115, 7)],
        ["nn.compile(function)", "auto_forward"],
    ),
    "mixed": (
        _MIXED[:200],
        [_MIXED[start : start + 50] for start in range(200, 1000, 50)],
        ["nn.compile(function)"],
    ),
}


def initial_weights(positions=POSITIONS):
    """The two tables, then each layer's weight and bias in the order of their use."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return 0.02 * rng.standard_normal(shape, np.float32)

    norm = [np.ones(WIDTH, np.float32), np.zeros(WIDTH, np.float32)]
    weights = [normal(VOCABULARY, WIDTH), normal(positions, WIDTH)]
    for _ in range(BLOCKS):
        for inner, mixed in (3 * WIDTH, WIDTH), (4 * WIDTH, 4 * WIDTH):
            weights += [*norm, normal(WIDTH, inner), normal(inner)]
            weights += [normal(mixed, WIDTH), normal(WIDTH)]
    return [*weights, *norm, normal(WIDTH, VOCABULARY), normal(VOCABULARY)]


def our_step(context, compiled, positions):
    import nnlayers as nn

    type_config = "float" if context == "cpu" else "tf32"
    nn.set_default_context(nn.ext_utils.get_extension_context(context, type_config=type_config))
    F, leaf = nn.functions, nn.Variable.from_numpy_array
    weights = [leaf(w, need_grad=True) for w in initial_weights(positions)]
    solver = nn.solvers.Adam(LEARNING_RATE)
    solver.set_parameters({str(i): w for i, w in enumerate(weights)})

    def loss_of(tokens, labels):
        (batch, length), w = tokens.shape, iter(weights)

        def linear(x):
            return F.affine(x, next(w), next(w), base_axis=2)

        def norm(x):
            gain, bias = next(w), next(w)
            return F.layer_normalization(x, bias, gain, batch_axis=(0, 1))

        x = F.embed(tokens, next(w)) + next(w)[:length]
        for _ in range(BLOCKS):
            packed = F.reshape(linear(norm(x)), (batch, length, 3, HEADS, -1))
            q, k, v = (F.transpose(part, (0, 2, 1, 3)) for part in F.split(packed, axis=2))
            y = F.scaled_dot_product_attention(q, k, v, causal=True)
            x = x + linear(F.reshape(F.transpose(y, (0, 2, 1, 3)), x.shape))
            x = x + linear(F.gelu(linear(norm(x))))
        return F.mean(F.softmax_cross_entropy(linear(norm(x)), labels))

    def eager(tokens, labels):
        with nn.auto_forward():
            loss = loss_of(leaf(tokens), leaf(labels))
        solver.zero_grad()
        loss.backward(clear_buffer=True)
        solver.update()
        return loss

    step = nn.compile(loss_of, solver=solver) if compiled else eager
    return lambda tokens, labels: float(step(tokens, labels)), nn.get_current_context().memory


def torch_step(gpu):
    import torch

    F, device = torch.nn.functional, "cuda" if gpu else "cpu"
    torch.backends.cuda.matmul.allow_tf32 = True
    weights = [torch.tensor(w, device=device, requires_grad=True) for w in initial_weights()]
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, fused=True)

    def step(tokens, labels):
        tokens, labels = (torch.from_numpy(x).to(device) for x in (tokens, labels))
        (batch, length), w = tokens.shape, iter(weights)

        def linear(x):
            return F.linear(x, next(w).T, next(w))

        def norm(x):
            return F.layer_norm(x, (WIDTH,), next(w), next(w))

        x = F.embedding(tokens, next(w)) + next(w)[:length]
        for _ in range(BLOCKS):
            q, k, v = linear(norm(x)).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(y.transpose(1, 2).reshape(x.shape))
            x = x + linear(F.gelu(linear(norm(x)), approximate="tanh"))
        loss = F.cross_entropy(linear(norm(x)).flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, torch.cuda if gpu else torch.cpu


def serve(side, context, batch, positions):
    if side == "torch":
        step, device = torch_step(context != "cpu")
    else:
        step, device = our_step(context, side != "auto_forward", positions)
    rng = np.random.default_rng(1)

    def train(lengths):
        batches = [rng.integers(0, VOCABULARY, (2, batch, n)) for n in lengths]
        start = time.perf_counter()
        losses = [step(*pair) for pair in batches]
        device.synchronize()
        return time.perf_counter() - start, losses

    return lambda lengths: train(lengths) if lengths else process_bytes(context != "cpu")


class Side(Server):
    def __init__(self, name, options, cache, positions=POSITIONS):
        arguments = name, options.context, options.batch_size, positions
        python = options.peer_python if name == "torch" else None
        super().__init__("benchmarks.shapes", *arguments, peer_python=python, NNLAYERS_CACHE=cache)
        self.name, self.seconds, self.losses = name, 0.0, []

    def run(self, lengths):
        seconds, losses = self(lengths)
        self.losses += losses
        return seconds


def compare(workload, options, folder):
    uncounted, rounds, ours = WORKLOADS[workload]
    with contextlib.ExitStack() as stack:
        names = enumerate(["torch", *ours])
        sides = [stack.enter_context(Side(name, options, f"{folder}/{i}")) for i, name in names]
        for side in sides:
            side.run(uncounted)
        for lengths in rounds:
            for side in sides:
                side.seconds += side.run(lengths)

    steps, peer = sum(map(len, rounds)), sides[0]
    print(f"{workload}: the mean of {steps} steps, batch {options.batch_size}, {options.context}")
    print(f"  {'eager PyTorch':22}{peer.seconds / steps * 1e3:9.2f} ms")
    for side in sides[1:]:
        # Later, rounding lets the two runs drift apart.
        error = np.abs(np.divide(side.losses, peer.losses) - 1)[:17].max()
        if not error < 1e-2:
            sys.exit(f"{side.name} and PyTorch do not compute the same losses")
        ratio = f"{peer.seconds / side.seconds:.2f}x, losses differ by {error:.1e}"
        print(f"  {side.name:22}{side.seconds / steps * 1e3:9.2f} ms  {ratio}")


def compare_memory(_, options, folder):
    lengths = np.random.default_rng(0).permutation(range(LONGEST - 499, LONGEST + 1)).tolist()
    print(f"memory: batch {options.batch_size}, {options.context}")
    for name in WORKLOADS["new"][2]:
        peaks = []
        for own in [LONGEST] * 20, lengths:
            with Side(name, options, folder, LONGEST) as side:
                side.run(own)
                peaks.append(side([]) / 2**20)
        alone, mixed = peaks
        print(f"  {name:22}{mixed:6.0f} MiB, and {alone:.0f} for the longest: {mixed / alone:.2f}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("workloads", nargs="*", help="new and mixed, the default, or memory")
    parser.add_argument("--context", default="cudnn", choices=["cpu", "cuda", "cudnn"])
    parser.add_argument("--batch-size", type=int, help="default: 32, or 4 on the CPU")
    parser.add_argument("--peer-python", default=sys.executable, help="one with PyTorch and NumPy")
    options = parser.parse_args()
    measures = dict.fromkeys(WORKLOADS, compare) | {"memory": compare_memory}
    if unknown := set(options.workloads).difference(measures):
        parser.error(f"there is no workload {min(unknown)}: choose from {', '.join(measures)}")
    options.batch_size = options.batch_size or (4 if options.context == "cpu" else 32)
    for workload in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            measures[workload](workload, options, folder)


if __name__ == "__main__":
    main()
