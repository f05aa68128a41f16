"""Time recurrences written as nests: `python -m benchmarks.recurrences scan gated memory`.

`scan` is Mamba's selective scan and its gradients, beside JAX's associative_scan under jit.
`gated` is a plain gated recurrence, beside copying as many bytes. `memory` is what the scan needs.
"""

import argparse
import os
import sys
import tempfile

import numpy as np

from benchmarks.custom_layers import copy_step, enter, medians, timer
from benchmarks.server import Server

WIDTH, STATE, LENGTH = 1024, 16, 2048
SELECTIVE_SCAN = """
    decay[b, t, d, n] = exp(dt[b, t, d] * A[d, n])
    h[b, t, d, n] = decay[b, t, d, n] * h[b, t - 1, d, n] + dt[b, t, d] * B[b, t, n] * x[b, t, d]
    y[b, t, d] += h[b, t, d, n] * C[b, t, n]
"""


def scan_arrays(batch, length):
    """dt, A, B, x and C, and the gradient of the result."""
    rng, wide, narrow = np.random.default_rng(0), (batch, length, WIDTH), (batch, length, STATE)
    dt, A = 0.1 * rng.random(wide, np.float32), -4 * rng.random((WIDTH, STATE), np.float32)
    return dt, A, *(rng.standard_normal(s, np.float32) for s in (narrow, wide, narrow, wide))


def serve(batch, path):
    """The peer's timer."""
    import jax

    def merge(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    def scan(dt, A, B, x, C):
        pairs = jax.numpy.exp(dt[..., None] * A), (dt * x)[..., None] * B[:, :, None]
        return (jax.lax.associative_scan(merge, pairs, axis=1)[1] * C[:, :, None]).sum(-1)

    @jax.jit
    def results(*arrays):
        y, pull_back = jax.vjp(scan, *arrays[:-1])
        return y, *pull_back(arrays[-1])

    arrays = list(map(jax.device_put, scan_arrays(batch, LENGTH)))
    last = [results(*arrays)]
    np.savez(path, *last[0])
    return timer(lambda: last.__setitem__(0, results(*arrays)), lambda: jax.block_until_ready(last))


def our_scan(nn, batch, length):
    *arrays, dy = scan_arrays(batch, length)
    inputs = [nn.Variable.from_numpy_array(x, need_grad=True) for x in arrays]
    y = nn.loop_nest(SELECTIVE_SCAN, padding={"h": 0})(*inputs)
    return [y, *nn.grad(y, inputs, grad_outputs=nn.Variable.from_numpy_array(dy))]


def scan(nn, context, options):
    batch = options.batch_size or (2 if options.context == "cpu" else 8)
    outputs = our_scan(nn, batch, LENGTH)
    step = nn.compile(outputs)
    ours = timer(step, context.memory.synchronize)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "results.npz")
        with Server(
            "benchmarks.recurrences", batch, path, peer_python=options.peer_python
        ) as theirs:
            theirs()  # Its compiler must be done before either side is timed.
            our_seconds, their_seconds = medians([ours, theirs], options.rounds)
        pairs = zip(outputs, np.load(path).values(), strict=True)
        error = max(np.linalg.norm(a.d - b) / np.linalg.norm(b) for a, b in pairs)
    print(f"selective scan and its gradients, {batch} x {LENGTH} x {WIDTH} x {STATE}, float32")
    print(f"  JAX      {their_seconds * 1e3:9.3f} ms  results differ by {error:.1e}")
    if not error < 1e-4:
        sys.exit("the two sides do not compute the same layer")
    print(f"  nnlayers {our_seconds * 1e3:9.3f} ms  {their_seconds / our_seconds:.2f}x")
    if options.profile:
        print(step.profile())


def gated(nn, context, options):
    layer = nn.loop_nest("h[b, t, d] = a[b, t, d] * h[b, t - 1, d] + x[b, t, d]", padding={"h": 0})
    for shape in ((16, LENGTH, WIDTH), (1, 16 * LENGTH, WIDTH)):
        a, x = np.random.default_rng(0).random((2, *shape), np.float32)
        step = nn.compile(layer(*map(nn.Variable.from_numpy_array, (a, x))))
        # A copy reads and writes each of its bytes.
        steps = step, copy_step(context, 3 * a.nbytes // 2)
        timers = [timer(each, context.memory.synchronize) for each in steps]
        ours, copy = medians(timers, options.rounds)
        rate = 3 * a.nbytes / ours / 1e9
        print(f"gated recurrence {shape}: {rate:.0f} GB/s, {copy / ours:.0%} of the copy rate")


def memory(nn, context, options):
    for length in (LENGTH, 10 * LENGTH):
        arena = sum(nn.compile(our_scan(nn, 1, length))._plan().allocation.sizes.values())
        state = 4 * length * WIDTH * STATE
        print(f"scan of {length} steps: {arena >> 20} MiB of workspace; its state is {state >> 20}")


def main():
    measures = {"scan": scan, "gated": gated, "memory": memory}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recurrences", description=__doc__)
    parser.add_argument("names", nargs="+", choices=measures)
    parser.add_argument("--context", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch-size", type=int, help="of scan: 8 on a GPU, and 2 on the CPU")
    parser.add_argument("--peer-python", default=sys.executable, help="one with JAX")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="print our stages")
    options = parser.parse_args()
    for name in options.names:
        measures[name](*enter(options.context, "float"), options)


if __name__ == "__main__":
    main()
