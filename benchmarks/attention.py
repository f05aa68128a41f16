"""Time attention written as a nest: `python -m benchmarks.attention window causal memory`.

`window` is causal attention with a window and ALiBi, forward and backward. Its peer runs in a
process of its own, and the two take turns: FlexAttention in a CUDA graph on a GPU, and on the CPU,
where that has no backward, the fastest of several ways to call PyTorch's fused attention. `causal`
is a plain causal nest beside `F.scaled_dot_product_attention`, which under `cudnn` is held to
cuDNN's kernels. `memory` is the arena of `window`.
"""

import argparse
import re
import sys
import tempfile
from unittest import mock

import numpy as np

from benchmarks.custom_layers import enter, medians, timer
from benchmarks.server import Server

WINDOW = 512
NEST = """
    product[b, h, t, s] += q[b, h, t, d] * k[b, h, s, d]
    score[b, h, t, s] = {score}
    top[b, h, t] max= score[b, h, t, s]
    e[b, h, t, s] = exp(score[b, h, t, s] - top[b, h, t])
    total[b, h, t] += e[b, h, t, s]
    p[b, h, t, s] = e[b, h, t, s] / total[b, h, t]
    y[b, h, t, d] += p[b, h, t, s] * v[b, h, s, d]
"""
SCALED = "product[b, h, t, s] / sqrt(q.shape[3])"
CAUSAL = f"where(s <= t, {SCALED}, -inf)"
ALIBI = f"where((s <= t) & (t - s < {WINDOW}), {SCALED} - slope[h] * (t - s), -inf)"
#: On the CPU, how many queries each of PyTorch's calls takes.
CPU_FORMS = ("64", "128", "256")


def arrays(shape):
    """q, k, v and the result's gradient, and ALiBi's slopes."""
    heads = shape[1]
    slopes = np.float32(2 ** (-8 * np.arange(1, heads + 1) / heads))
    return np.random.default_rng(0).standard_normal((4, *shape), np.float32), slopes


def our_step(nn, attend, values):
    """A compiled step, and the Variables in which it leaves the result and the gradients."""
    dtype = nn.get_current_context().dtype
    *inputs, dy = (nn.Variable.from_numpy_array(x.astype(dtype), need_grad=True) for x in values)
    y = attend(*inputs)
    results = [y, *nn.grad(y, inputs, grad_outputs=dy)]
    return nn.compile(results), results


def windowed(nn, slopes):
    nest = nn.loop_nest(NEST.format(score=ALIBI), name="windowed_alibi")
    return lambda q, k, v: nest(q=q, k=k, v=v, slope=nn.Variable.from_numpy_array(slopes))


def check(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        if not np.linalg.norm(np.float32(a) - b) < 0.03 * np.linalg.norm(np.float32(b)):
            sys.exit("the two sides do not compute the same layer")


def time_window(nn, context, options):
    values, slopes = arrays(options.shape)
    step, results = our_step(nn, windowed(nn, slopes), values)
    forms = CPU_FORMS if options.context == "cpu" else ("flex",)
    with tempfile.TemporaryDirectory() as folder:
        arguments = forms, options.shape, folder
        with Server("benchmarks.attention", *arguments, peer_python=options.peer_python) as peer:
            peer(forms[0])  # It has compiled, so it is idle from here on.
            timers = [timer(step, context.memory.synchronize)]
            ours, *theirs = medians(timers + [lambda f=f: peer(f) for f in forms], options.rounds)
        for form in forms:
            check([y.d for y in results], np.load(f"{folder}/{form}.npz").values())
    print(f"window: forward and backward of {tuple(options.shape)}, {context.dtype}")
    for form, seconds in zip(forms, theirs, strict=True):
        title = "FlexAttention" if form == "flex" else f"PyTorch, {form} queries a call"
        print(f"  {title:28} {seconds * 1e3:9.3f} ms")
    print(f"  {'as a nest':28} {ours * 1e3:9.3f} ms  {min(theirs) / ours:.2f}x", flush=True)
    if options.profile:
        print(step.profile())


def time_causal(nn, context, options):
    shape = (1, 12, 256, 64) if options.context == "cpu" else (16, 12, 1024, 64)
    nest, values = nn.loop_nest(NEST.format(score=CAUSAL)), arrays(shape)[0]
    layers = nest, lambda *x: nn.functions.scaled_dot_product_attention(*x, causal=True)
    steps, results = zip(*(our_step(nn, layer, values) for layer in layers), strict=True)
    timers = [timer(steps[0], context.memory.synchronize)]
    with mock.patch("nnlayers.cuda.cudnn.attention._FEW_KEYS", 0):  # Under cudnn, cuDNN takes it.
        timers.append(timer(steps[1], context.memory.synchronize))
    ours, built_in = medians(timers, options.rounds)
    check(*([y.d for y in side] for side in results))
    print(f"causal: forward and backward of {shape}, {context.dtype}")
    print(f"  {'built-in':28} {built_in * 1e3:9.3f} ms")
    print(f"  {'as a nest':28} {ours * 1e3:9.3f} ms  {built_in / ours:.2f}x", flush=True)


def show_memory(nn, context, options):
    print(f"memory: the arena of window, besides its inputs and results, {context.dtype}")
    for length in (2048, 20_480):
        values, slopes = arrays((*options.shape[:2], length, options.shape[3]))
        step, _ = our_step(nn, windowed(nn, slopes), values)
        print(f"  length {length:6,}: {re.search('arena: (.*)', step.dump())[1]}", flush=True)


def flex_layer(slopes, length):
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def visible(b, h, t, s):
        return (s <= t) & (t - s < WINDOW)

    def alibi(score, b, h, t, s):
        return score - slopes[h] * (t - s)

    blocks, attend = (
        create_block_mask(visible, None, None, length, length),
        torch.compile(flex_attention),
    )
    return lambda q, k, v: attend(q, k, v, score_mod=alibi, block_mask=blocks)


def banded_layer(slopes, queries):
    """Each call sees only the keys that its queries do, under one bias that is made beforehand."""
    import torch

    distance = torch.arange(queries)[:, None] + WINDOW - torch.arange(WINDOW + queries)
    hidden = (distance < 0) | (distance >= WINDOW)
    bias = (-slopes[:, None, None] * distance).masked_fill(hidden, -torch.inf)[None]

    def layer(q, k, v):
        qs, ks, vs = (x.split(queries, 2) for x in (q, k, v))
        results = []
        for i, own in enumerate(qs):
            first = max(i - WINDOW // queries, 0)
            keys, values = (torch.cat(x[first : i + 1], 2) for x in (ks, vs))
            start = WINDOW - (i - first) * queries
            mask = bias[:, :, : own.shape[2], start : start + keys.shape[2]]
            results.append(
                torch.nn.functional.scaled_dot_product_attention(own, keys, values, mask)
            )
        return torch.cat(results, 2)

    return layer


def torch_timer(form, shape, folder):
    import torch

    values, slopes = arrays(shape)
    device, dtype = ("cuda", torch.bfloat16) if form == "flex" else ("cpu", torch.float32)
    *inputs, dy = (torch.tensor(x).to(device, dtype) for x in values)
    inputs, slopes = [x.requires_grad_() for x in inputs], torch.tensor(slopes, device=device)
    layer = flex_layer(slopes, shape[2]) if form == "flex" else banded_layer(slopes, int(form))

    def step():
        y = layer(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    if device == "cpu":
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
    np.savez(f"{folder}/{form}.npz", *(result.float().cpu().numpy() for result in results))
    # The graph reads what `step` holds, so that must live as long as it does.
    return timer(lambda alive=(step, results): graph.replay(), torch.cuda.synchronize)


def serve(forms, shape, folder):
    timers = {form: torch_timer(form, shape, folder) for form in forms}
    return lambda form: timers[form]()


WORKLOADS = {"window": time_window, "causal": time_causal, "memory": show_memory}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--context", default="cpu", choices=["cpu", "cuda", "cudnn"])
    parser.add_argument("--shape", type=int, nargs=4, default=(2, 8, 4096, 64))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peer-python", default=sys.executable, help="one that has PyTorch")
    parser.add_argument("--profile", action="store_true", help="print the stages of window")
    options = parser.parse_args()
    nn, context = enter(options.context, "float" if options.context == "cpu" else "bfloat16")
    for name in options.workloads:
        WORKLOADS[name](nn, context, options)


if __name__ == "__main__":
    main()
