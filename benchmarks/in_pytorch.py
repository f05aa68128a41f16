"""Time layers from nn.to_torch: `python -m benchmarks.in_pytorch --device cuda`.

A call's host time is taken on tiny tensors, beside that of one of PyTorch's own operations. A
layer's forward and backward are compared with nn.compile and with torch.compile, in turns.
"""

import argparse
import sys

import torch

import nnlayers as nn
import nnlayers.functions as F
from benchmarks.custom_layers import medians, timer

WINDOW = 32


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


def time_calls(device, wait, rounds):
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


def time_layer(name, layer, reference, shapes, device, wait, rounds):
    inputs = [(torch.randn(shape, device=device) / 4).requires_grad_() for shape in shapes]
    seed = torch.randn(shapes[0], device=device)

    def step_of(function):
        def step():
            y = function(*inputs)
            return y, *torch.autograd.grad(y, inputs, seed)

        return step

    *xs, dy = (nn.Variable.from_dlpack(x.detach(), need_grad=True) for x in (*inputs, seed))
    y = layer(*xs)
    inside, peer = step_of(nn.to_torch(layer)), step_of(torch.compile(reference))
    alone = nn.compile([y, *nn.grad(y, xs, grad_outputs=dy)])
    error = max((a - b).norm() / b.norm() for a, b in zip(inside(), peer(), strict=True))
    if not error < 1e-3:
        sys.exit(f"{name}: the two sides differ by {error:.1e}")

    ours, *others = medians([timer(step, wait) for step in (inside, alone, peer)], rounds)
    print(f"{name} of {shapes[0]}, forward and backward, float32: {ours * 1e3:.3f} ms")
    for side, seconds in zip(("nn.compile", "torch.compile"), others, strict=True):
        print(f"  {side:14} {seconds * 1e3:7.3f} ms: nn.to_torch is {seconds / ours:.2f}x as fast")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.in_pytorch", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    nn.set_default_context(nn.ext_utils.get_extension_context(options.device))
    wait = torch.cuda.synchronize if options.device == "cuda" else lambda: None
    setting = (options.device, wait, options.rounds)

    time_calls(*setting)
    rows = (options.batch_size, options.length)
    time_layer("snake", snake, torch_snake, [(*rows, 256), (256,)], *setting)
    time_layer("windowed attention", attention, torch_attention, [(*rows, 64)] * 3, *setting)


if __name__ == "__main__":
    main()
