"""Time layers that users define: `python -m benchmarks.custom_layers formula nest nestconv`.

`formula` is compared with copying memory. `nest` is an L1-distance convolution, compared with the
same layer under torch.compile, which runs in a process of its own; the two take turns. `nestconv`
is an ordinary convolution written as a nest, compared with `F.convolution`.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time

import numpy as np

from benchmarks.server import Server

ROUND_SECONDS = 0.1
CHANNELS, SIDE, KERNEL = 16, 28, 5
#: Ways to write the layer in PyTorch. The fastest is the peer.
FORMS = ("windows", "unfold", "shifts")


def timer(step, wait):
    """A function that times one round of `step`, and returns the seconds of one."""

    def seconds(steps):
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        return (time.perf_counter() - start) / steps

    seconds(3)
    steps = math.ceil(ROUND_SECONDS / seconds(3))
    return lambda: seconds(steps)


def medians(timers, rounds):
    times = [[time_round() for time_round in timers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def enter(extension, type_config):
    import nnlayers as nn

    context = nn.ext_utils.get_extension_context(extension, type_config=type_config)
    nn.set_default_context(context)
    return nn, context


def copy_step(context, nbytes):
    if context.extension == "cpu":
        library = np
    else:
        import cupy as library
    source, target = library.ones(nbytes, np.uint8), library.ones(nbytes, np.uint8)
    return lambda: library.copyto(target, source)


def time_formula(options, type_config):
    nn, context = enter(options.context, type_config)
    F, wait = nn.functions, context.memory.synchronize

    @nn.elementwise
    def layer(x, *, slope=0.1):
        return F.where(x > 0, x * F.tanh(x), slope * (F.exp(x) - 1))

    values = np.random.default_rng(0).standard_normal((2, options.elements), np.float32)
    x, dy = (nn.Variable.from_numpy_array(row.astype(context.dtype)) for row in values)
    nn.compile(F.sum(x * dy))()  # Starts the device and its compiler, and moves the inputs there.
    wait()
    start = time.perf_counter()
    y = layer(x.apply(need_grad=True))
    forward = nn.compile(y)
    forward()
    wait()
    first = time.perf_counter() - start
    gradient = nn.compile(nn.grad(layer(x), x, grad_outputs=dy))

    nbytes = options.elements * context.dtype.itemsize
    steps = (copy_step(context, nbytes), forward, gradient)
    seconds = medians([timer(step, wait) for step in steps], options.rounds)
    # A copy and the formula each move two arrays, and the gradient moves three.
    copy, *rates = (n * nbytes / s / 1e9 for n, s in zip((2, 2, 3), seconds, strict=True))
    print(f"formula: {options.elements:,} elements, {context.dtype}; a copy moves {copy:.0f} GB/s")
    for name, rate, taken in zip(("forward", "gradient"), rates, seconds[1:], strict=True):
        print(f"  {name:8} {taken * 1e3:8.4f} ms {rate:6.0f} GB/s  {rate / copy:.0%} of a copy")
    print(f"  first call, with an empty cache: {first:.2f} s", flush=True)


def nest_arrays(batch):
    """The input, the weights and the output's gradient."""
    rng, out = np.random.default_rng(0), SIDE - KERNEL + 1
    shapes = [(batch, CHANNELS, SIDE, SIDE), (CHANNELS, CHANNELS, KERNEL, KERNEL)]
    return [rng.standard_normal(s, np.float32) for s in (*shapes, (batch, CHANNELS, out, out))]


def time_nest(options, folder):
    nn, context = enter(options.context, "float")
    layer = nn.loop_nest("y[n, o, r, c] += -abs(x[n, i, r + p, c + q] - w[o, i, p, q])")
    x, w, dy = map(nn.Variable.from_numpy_array, nest_arrays(options.batch_size))
    y = layer(x.apply(need_grad=True), w.apply(need_grad=True))
    results = [y, *nn.grad(y, [x, w], grad_outputs=dy)]
    step = nn.compile(results)
    ours = timer(step, context.memory.synchronize)

    arguments = options.context != "cpu", options.batch_size, options.forms, folder
    with Server("benchmarks.custom_layers", *arguments, peer_python=options.peer_python) as peer:
        peer(options.forms[0])  # Its compiler must be done before either side is timed.
        timers = [ours, *(lambda form=form: peer(form) for form in options.forms)]
        our_seconds, *theirs = medians(timers, options.rounds)

    print(f"nest: L1 convolution and both gradients, batch {options.batch_size}, float32")
    for form, seconds in zip(options.forms, theirs, strict=True):
        pairs = zip(results, np.load(f"{folder}/{form}.npz").values(), strict=True)
        error = max(np.linalg.norm(a.d - b) / np.linalg.norm(b) for a, b in pairs)
        print(f"  torch.compile, {form:8} {seconds * 1e3:8.4f} ms  results differ by {error:.1e}")
        if not error < 1e-3:
            sys.exit("the two sides do not compute the same layer")
    ratio = min(theirs) / our_seconds
    print(f"  nnlayers {our_seconds * 1e3:23.4f} ms  {ratio:.2f}x the fastest", flush=True)
    if options.profile:
        print(step.profile())


def time_nestconv(options):
    on_cpu = options.context == "cpu"
    nn, context = enter(options.context, "float" if on_cpu else "bfloat16")
    nest = nn.loop_nest("y[n, o, r, c] += x[n, i, r + p, c + q] * w[o, i, p, q]")
    rng, batch = np.random.default_rng(0), options.batch_size
    x, w, dy = (
        nn.Variable.from_numpy_array(rng.standard_normal(shape, np.float32), need_grad=True)
        for shape in ((batch, 128, 30, 30), (128, 128, 3, 3), (batch, 128, 28, 28))
    )
    outputs = [layer(x, w) for layer in (nest, nn.functions.convolution)]
    results = [[y, *nn.grad(y, [x, w], grad_outputs=dy)] for y in outputs]
    timers = [timer(nn.compile(side), context.memory.synchronize) for side in results]
    as_nest, built_in = medians(timers, options.rounds)
    pairs = ((np.float32(a.d), np.float32(b.d)) for a, b in zip(*results, strict=True))
    if not all(np.linalg.norm(a - b) < 0.01 * np.linalg.norm(b) for a, b in pairs):
        sys.exit("the two sides do not compute the same layer")
    print(f"nestconv: 3x3 convolution and both gradients, batch {batch}, {context.dtype}")
    print(f"  F.convolution {built_in * 1e3:8.4f} ms")
    print(f"  as a nest     {as_nest * 1e3:8.4f} ms  {built_in / as_nest:.2f}x", flush=True)


def torch_layer(form):
    import torch

    out = SIDE - KERNEL + 1

    def windows(x, w):
        patches = x.unfold(2, KERNEL, 1).unfold(3, KERNEL, 1)
        return -(patches[:, None] - w[None, :, :, None, None]).abs().sum((2, 5, 6))

    def unfold(x, w):
        columns = torch.nn.functional.unfold(x, KERNEL)
        y = -(columns[:, None] - w.flatten(1)[None, :, :, None]).abs().sum(2)
        return y.unflatten(2, (out, out))

    def shifts(x, w):
        return -sum(
            (x[:, None, :, p : p + out, q : q + out] - w[:, :, p, q, None, None]).abs()
            for p, q in np.ndindex(KERNEL, KERNEL)
        ).sum(2)

    return torch.compile({"windows": windows, "unfold": unfold, "shifts": shifts}[form])


def torch_timer(form, gpu, batch, folder):
    import torch

    x, w, dy = (torch.tensor(a, device="cuda" if gpu else "cpu") for a in nest_arrays(batch))
    inputs, layer = (x.requires_grad_(), w.requires_grad_()), torch_layer(form)

    def step():
        y = layer(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    if not gpu:
        np.savez(f"{folder}/{form}.npz", *(result.numpy() for result in step()))
        return timer(step, lambda: None)
    torch.cuda.synchronize()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    graph.replay()
    np.savez(f"{folder}/{form}.npz", *(result.cpu().numpy() for result in results))
    # The graph reads these tensors, so they must live as long as it does.
    return timer(lambda alive=(inputs, dy, results): graph.replay(), torch.cuda.synchronize)


def serve(gpu, batch, forms, folder):
    timers = {form: torch_timer(form, gpu, batch, folder) for form in forms}
    return lambda form: timers[form]()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.custom_layers", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=["formula", "nest", "nestconv"])
    parser.add_argument("--context", default="cuda", choices=["cpu", "cuda", "cudnn"])
    parser.add_argument("--elements", type=int, default=1 << 26)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--peer-python", default=sys.executable, help="one with PyTorch")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", action="store_true", help="print the nest's stages")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NNLAYERS_CACHE"] = folder
        if "formula" in options.workloads:
            for type_config in ("float", "bfloat16"):
                time_formula(options, type_config)
        if "nest" in options.workloads:
            time_nest(options, folder)
        if "nestconv" in options.workloads:
            time_nestconv(options)


if __name__ == "__main__":
    main()
