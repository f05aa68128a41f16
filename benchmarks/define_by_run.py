"""Time graphs that are rebuilt at each step, beside eager PyTorch.

    python -m benchmarks.define_by_run --context cudnn

A step feeds a batch, builds the graph under `auto_forward`, differentiates, updates and reads the
loss. Each side runs in its own process. They take turns, and their median rounds are compared.
"""

import argparse
import contextlib
import statistics
import sys
import time

from benchmarks.server import Server
from benchmarks.workloads import WORKLOADS

ROUND_SECONDS = 0.15
#: Enough for every plan to be compiled and recorded.
WARM_STEPS = 12
MODELS = {
    "transformer": WORKLOADS["gpt"]._replace(
        sample=(64,),
        solver="adam",
        gpu_batch=32,
        cpu_batch=4,
        options=(("width", 256), ("heads", 4), ("blocks", 4)),
    ),
    "lenet": WORKLOADS["lenet"],
}
PEER = "eager PyTorch"
#: The ways to write our step: whether backward clears, and whether the loss is read before it.
STYLES = {
    "backward(clear_buffer=True)": (True, False),
    "backward()": (False, False),
    "loss read, then backward()": (False, True),
}


def our_side(arguments, clears, reads_first):
    """The step, which returns its loss, and a function that waits for the device."""
    import nnlayers as nn
    from benchmarks.sides.ours import Side

    side = Side(*arguments, "eager")
    nn.set_auto_forward(True)

    def step():
        side.inputs = [nn.Variable.from_numpy_array(array) for array in side.batch]
        side.solver.zero_grad()
        loss = side._network()
        if reads_first:
            loss.item()
        loss.backward(clear_buffer=clears)
        side.solver.update()
        return loss.item()

    return step, side.wait


def peer_side(arguments):
    from benchmarks.sides.pytorch import Side

    side = Side(*arguments, "loop")

    def step():
        for tensor, array in zip(side.inputs, side.batch, strict=True):
            tensor.copy_(array)
        return side._train().item()

    return step, side.wait


def serve(name, context, style):
    """A function from a count of steps to the seconds of one, and the last loss."""
    workload, gpu = MODELS[name], context in ("cuda", "cudnn")
    batch, type_config = (workload.gpu_batch, "tf32") if gpu else (workload.cpu_batch, "float")
    arguments = (workload, batch, context, type_config)
    step, wait = peer_side(arguments) if style == PEER else our_side(arguments, *STYLES[style])

    def train(steps):
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            loss = step()
        wait()
        return (time.perf_counter() - start) / steps, loss

    return train


def measure(name, options):
    def start(style):
        python = options.peer_python if style == PEER else None
        return Server("benchmarks.define_by_run", name, options.context, style, peer_python=python)

    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(start(style)) for style in (PEER, *STYLES)]
        peer_loss, *losses = (server(WARM_STEPS)[1] for server in servers)
        if not all(abs(loss / peer_loss - 1) < 0.01 for loss in losses):
            raise SystemExit(f"after {WARM_STEPS} steps, the losses are {losses} and {peer_loss}")
        steps = [max(1, round(ROUND_SECONDS / server(3)[0])) for server in servers]
        rounds = [
            [server(count)[0] for server, count in zip(servers, steps, strict=True)]
            for _ in range(options.rounds)
        ]
    peer, *ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}, {options.context}\n  {PEER:28} {peer * 1e3:8.3f} ms")
    for style, seconds in zip(STYLES, ours, strict=True):
        print(f"  {style:28} {seconds * 1e3:8.3f} ms  {peer / seconds:.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.define_by_run", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--context", default="cpu")
    parser.add_argument("--peer-python", default=sys.executable, help="one with PyTorch")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"no model is named {', '.join(unknown)}")
    for name in options.models or MODELS:
        measure(name, options)


if __name__ == "__main__":
    main()
