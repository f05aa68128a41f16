"""Time layers from nn.to_torch: `python -m benchmarks.in_pytorch --device cuda`.

`calls` takes a call's host time on tiny tensors, beside that of one of PyTorch's own operations.
The others time a layer's forward and backward in a model of several, in turns with the same layer
under nn.compile: `window` and `scan` are those of the attention and recurrences benchmarks. A
formula, `snake`, and an unfused nest, `band`, are also compared with torch.compile. On a GPU the
model also runs with autograd on one thread, and as one CUDA graph.
"""

import argparse
import sys

import numpy as np
import torch

import nnlayers as nn
import nnlayers.functions as F
from benchmarks import attention as window
from benchmarks.custom_layers import enter, medians, timer
from benchmarks.recurrences import LENGTH, SELECTIVE_SCAN, scan_arrays

WINDOW = 32
WARM_UP_STEPS = 6


@nn.elementwise
def snake(x, a):
    return x + F.sin(a * x) ** 2


def torch_snake(x, a):
    return x + torch.sin(a * x) ** 2


attention = nn.loop_nest(
    """
    s[b, t, w] += q[b, t, d] * k[b, t - w, d]
    masked[b, t, w] = where(w <= t, s[b, t, w], -1e30)
    top[b, t] max= masked[b, t, w]
    e[b, t, w] = exp(masked[b, t, w] - top[b, t])
    total[b, t] += e[b, t, w]
    p[b, t, w] = e[b, t, w] / total[b, t]
    y[b, t, d] += p[b, t, w] * v[b, t - w, d]
    """,
    bounds={"w": WINDOW},
    padding={"k": 0, "v": 0},
)


def torch_attention(q, k, v):
    positions = torch.arange(q.shape[1], device=q.device)
    lag = positions[:, None] - positions
    heads = (x[None] for x in (q, k, v))
    mask = (lag >= 0) & (lag < WINDOW)
    return torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=1.0)[0]


class PythonMul(torch.autograd.Function):
    """The least that any operation written in Python costs."""

    @staticmethod
    def forward(ctx, x, a):
        ctx.save_for_backward(x, a)
        return x * a

    @staticmethod
    def backward(ctx, dy):
        x, a = ctx.saved_tensors
        return dy * a, dy * x


def time_calls(options):
    device, wait, rounds = options.device, options.wait, options.rounds
    functions = nn.to_torch(snake), torch.mul, PythonMul.apply
    x, a = (torch.ones(8, device=device, requires_grad=True) for _ in range(2))

    def forward(function):
        return lambda: function(x, a)

    def both_ways(function):
        return lambda: torch.autograd.grad(function(x, a), (x, a), x)

    def report(name, step_of):
        seconds = medians([timer(step_of(function), wait) for function in functions], rounds)
        ours, native, python = (1e6 * each for each in seconds)
        print(
            f"  {name:14} {ours:7.1f} µs, {ours - native:.1f} µs more than torch.mul, and "
            f"{ours - python:.1f} µs more than that in an autograd.Function"
        )

    print("host time of a call")
    report("forward", forward)
    report("with backward", both_ways)
    # Autograd hands a GPU's backward to another thread, and waits for it.
    with torch.autograd.set_multithreading_enabled(False):
        report("on one thread", both_ways)


def time_layer(name, layer, reference, arrays, dtype, options):
    """`arrays` are the inputs and the result's gradient. Each layer of the model has its own."""
    model = [
        [torch.tensor(x, dtype=dtype, device=options.device, requires_grad=True) for x in arrays]
        for _ in range(options.layers)
    ]
    inputs, seeds = [x for own in model for x in own[:-1]], [own[-1].detach() for own in model]

    def step_of(function):
        def step():
            ys = [function(*own[:-1]) for own in model]
            return ys[0].detach(), *torch.autograd.grad(ys, inputs, seeds)[: len(arrays) - 1]

        return step

    enter(options.context, "bfloat16" if dtype is torch.bfloat16 else "float")
    *xs, dy = (nn.Variable.from_dlpack(x.detach(), need_grad=True) for x in model[0])
    y = layer(*xs)
    results = [y, *nn.grad(y, xs, grad_outputs=dy)]
    inside, compiled = step_of(nn.to_torch(layer)), nn.compile(results)
    others = {"nn.compile": lambda: [compiled() for _ in model]}
    compiled()
    expected = [torch.from_dlpack(y) for y in results]
    if reference:
        others["torch.compile"] = step_of(torch.compile(reference))
        expected = others["torch.compile"]()
    error = max((a - b).norm() / b.norm() for a, b in zip(inside(), expected, strict=True))
    if not error < max(1e-3, 2 * torch.finfo(dtype).eps):
        sys.exit(f"{name}: the two sides differ by {error:.1e}")

    sides = others | {"nn.to_torch": inside}
    if options.device == "cuda":
        sides["on one thread"] = lambda: on_one_thread(inside)
        sides["in a CUDA graph"] = captured(inside)
    for step in [*sides.values()] * WARM_UP_STEPS:
        step()
    timers = [timer(step, options.wait) for step in sides.values()]
    seconds = dict(zip(sides, medians(timers, options.rounds), strict=True))
    print(f"{name} of {arrays[0].shape}, forward and backward, {dtype}")
    for side, own in seconds.items():
        ratios = (f"{seconds[other] / own:.2f}x {other}" for other in others if side not in others)
        print(f"  {side:16} {own / options.layers * 1e3:7.3f} ms  {', '.join(ratios)}")


def on_one_thread(step):
    with torch.autograd.set_multithreading_enabled(False):
        step()


def captured(step):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def normal(*shapes):
    return [
        np.random.default_rng(i).standard_normal(s, np.float32) / 4 for i, s in enumerate(shapes)
    ]


def time_snake(options):
    shape = (64, LENGTH, 256)
    time_layer("snake", snake, torch_snake, normal(shape, (256,), shape), torch.float32, options)


def time_band(options):
    arrays = normal(*[(64, LENGTH, 64)] * 4)
    time_layer("attention over a band", attention, torch_attention, arrays, torch.float32, options)


def time_window(options):
    on_gpu = options.device == "cuda"
    values, slopes = window.arrays((2, 8, 4096, 64) if on_gpu else (1, 8, 2048, 64))
    dtype = torch.bfloat16 if on_gpu else torch.float32
    time_layer("windowed attention", window.windowed(nn, slopes), None, values, dtype, options)


def time_scan(options):
    layer = nn.loop_nest(SELECTIVE_SCAN, padding={"h": 0})
    arrays = scan_arrays(8 if options.device == "cuda" else 2, LENGTH)
    time_layer("selective scan", layer, None, arrays, torch.float32, options)


def main():
    measures = {
        "calls": time_calls,
        "snake": time_snake,
        "band": time_band,
        "window": time_window,
        "scan": time_scan,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.in_pytorch", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(measures)}")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--layers", type=int, default=12, help="how many share one backward")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - set(measures):
        parser.error(f"there is no measure {unknown.pop()}")
    on_gpu = options.device == "cuda"
    options.context = "cudnn" if on_gpu else "cpu"
    options.wait = torch.cuda.synchronize if on_gpu else lambda: None
    for name in options.names or measures:
        measures[name](options)


if __name__ == "__main__":
    main()
