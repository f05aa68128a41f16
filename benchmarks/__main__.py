"""Time training steps beside the peers: `python -m benchmarks --context cudnn lenet gpt`.

Each side runs in its own process. They take turns, and the medians of their rounds are compared.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.process import SIDES, Process
from benchmarks.workloads import WORKLOADS

#: The largest relative error allowed between two sides' gradients. ReLU and max pooling turn
#: rounding into a few wholly different terms, so these lie above the types' own precision.
TOLERANCES = {"float": 0.02, "tf32": 0.05, "bfloat16": 0.5}
ROUND_SECONDS = 0.15


def compare_gradients(processes, type_config, folder):
    """From equal weights, the first side's loss and gradients against each other's."""
    results = []
    for process in processes:
        path = f"{folder}/{process.side}.npz"
        loss = process.ask("gradients", path)
        results.append((process.side, loss, np.concatenate(list(np.load(path).values()))))
    (_, our_loss, ours), *others = results
    for side, loss, theirs in others:
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        print(
            f"  against {side}: loss {our_loss:.5f} and {loss:.5f}, gradients differ by {error:.1e}"
        )
        if not max(error, 25 * abs(our_loss / loss - 1)) < TOLERANCES[type_config]:
            raise SystemExit("the two sides do not compute the same step")


def measure(name, options, folder):
    gpu, workload = options.context in ("cuda", "cudnn"), WORKLOADS[name]
    batch = options.batch_size or (workload.gpu_batch if gpu else workload.cpu_batch)
    type_config = options.type_config or (workload.gpu_type if gpu else "float")
    arguments = [name, batch, options.context, type_config]
    sides = options.sides or default_sides(name, gpu, type_config)
    cache = folder if options.cold else None
    print(f"{name}: batch {batch}, {type_config}, {options.context}", flush=True)
    with contextlib.ExitStack() as stack:

        def start(side):
            return stack.enter_context(contextlib.closing(Process(side, arguments, options, cache)))

        processes = [start(side) for side in sides]
        with ThreadPoolExecutor(len(sides) if options.start_together else 1) as pool:
            first = list(pool.map(lambda process: process.ask("first_step"), processes))
        steps = []
        for process in processes:
            process.ask("time", 6)
            steps.append(max(1, round(ROUND_SECONDS / process.ask("time", 3))))
        memory = [process.ask("memory") for process in processes]
        rounds = [
            [process.ask("time", count) for process, count in zip(processes, steps, strict=True)]
            for _ in range(options.rounds)
        ]
        if options.profile:
            print(processes[0].ask("profile"))
        checked = [p for p in processes if p is processes[0] or SIDES[p.side][0] != "ours"]
        if len(checked) > 1:
            compare_gradients(checked, type_config, folder)
        warm = start(sides[0]).ask("first_step") if options.cold else None

    medians = dict(zip(sides, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    for side, seconds, nbytes in zip(sides, first, memory, strict=True):
        peers = [peer for peer in SIDES[side][2] if peer in medians]
        ratios = ", ".join(f"{medians[peer] / medians[side]:.2f}x {peer}" for peer in peers)
        print(
            f"  {side:15} {medians[side] * 1e3:9.4f} ms {nbytes / 2**20:7.0f} MiB  "
            f"first step {seconds:5.2f} s  {ratios}",
            flush=True,
        )
    if warm is not None:
        print(f"  {sides[0]}'s first step with a warm cache: {warm:.2f} s", flush=True)


def default_sides(name, gpu, type_config):
    if name == "lstm":
        return ["nnlayers", "torch"]
    with_jax = ["jax"] if type_config != "bfloat16" else []
    return ["nnlayers", "torch.compile", *([] if gpu else ["torch"]), *with_jax]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--context", default="cpu")
    parser.add_argument("--type-config", choices=list(TOLERANCES))
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--sides", type=lambda text: text.split(","), help=",".join(SIDES))
    parser.add_argument("--peer-python", default=sys.executable, help="one with PyTorch and JAX")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cold", action="store_true", help="start from empty compiler caches")
    parser.add_argument("--profile", action="store_true", help="print nnlayers' stages")
    parser.add_argument(
        "--start-together", action="store_true", help="quicker, but first steps disturb each other"
    )
    options = parser.parse_args()
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, options, folder)


main()
