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

#: ReLU and max pooling turn rounding into a few wholly different terms, even in float32.
FLOAT_TOLERANCE = 0.02
ROUND_SECONDS = 0.15
#: Each takes several times a step's memory.
CHECKS_AT_ONCE = 3
#: The models whose layers `sides/jax.py` has.
JAX_MODELS = ("lenet", "mlp", "resnet18", "resnet50", "gpt", "depthwise")


class Disagreement(Exception):
    """Its arguments are lines to print."""


def check_gradients(ours, peer, folder):
    """From equal weights, each of our gradients must be about as near float32 as the peer's.

    In a deep net with 16-bit values, only the last layers' are near at all, on either side.
    """

    def results(process, exact=False):
        loss = process("gradients", f"{folder}/gradients.npz", exact)
        return loss, list(np.load(f"{folder}/gradients.npz").values())

    loss, grads = results(peer, exact=True)
    errors, report = [], []
    for process in (ours, peer):
        own_loss, own = results(process)
        pairs = zip(own, grads, strict=True)
        errors.append(np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
        report.append(
            f"  {process.side} against float32: loss {own_loss:.5f} and {loss:.5f}, "
            f"gradients off by {errors[-1].min():.1e} to {errors[-1].max():.1e}"
        )
        if not abs(own_loss / loss - 1) < 0.01:
            raise Disagreement(*report, "the two sides do not compute the same loss")
    if not np.all(errors[0] < 2 * errors[1] + FLOAT_TOLERANCE):
        raise Disagreement(*report, "the two sides do not compute the same gradients")
    return report


class Contest:
    """One workload's processes. `entry` is its name, or `name:side,side`."""

    def __init__(self, entry, options, stack):
        name, _, named = entry.partition(":")
        gpu, workload = options.context in ("cuda", "cudnn"), WORKLOADS[name]
        batch = options.batch_size or (workload.gpu_batch if gpu else workload.cpu_batch)
        type_config = options.type_config or (workload.gpu_type if gpu else "float")
        self.title = f"{name}: batch {batch}, {type_config}, {options.context}"
        self.sides = named.split(",") if named else options.sides
        self.sides = self.sides or default_sides(name, gpu, type_config)
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())

        def start(side):
            arguments = [name, batch, options.context, type_config]
            process = Process(side, arguments, options, self.folder if options.cold else None)
            return stack.enter_context(process)

        self.start = start
        self.processes = list(map(start, self.sides))

    def warm_up(self):
        self.steps = []
        for process in self.processes:
            process("time", 6)
            self.steps.append(max(1, round(ROUND_SECONDS / process("time", 3))))
        self.memory = [process("memory") for process in self.processes]

    def check(self):
        """Lines that say how near each side's gradients are."""
        ours, peers = self.processes[0], [p for p in self.processes if SIDES[p.side][0] != "ours"]
        if SIDES[ours.side][0] != "ours":
            return []
        return [line for peer in peers for line in check_gradients(ours, peer, self.folder)]


def first_steps(processes, together):
    """Each one's seconds. Ours always take turns, so that none disturbs another's tuning."""
    with ThreadPoolExecutor(len(processes)) as pool:
        peers = [p for p in processes if together and SIDES[p.side][0] != "ours"]
        started = {p: pool.submit(p, "first_step") for p in peers}
        alone = {p: p("first_step") for p in processes if p not in started}
    return alone | {p: future.result() for p, future in started.items()}


def as_start(seconds):
    return ", second ".join(f"{each:5.2f} s" for each in seconds)


def measure(contest, first, options):
    sides, processes = contest.sides, contest.processes
    rounds = [
        [process("time", count) for process, count in zip(processes, contest.steps, strict=True)]
        for _ in range(options.rounds)
    ]
    if options.profile:
        print(processes[0]("profile"))

    medians = dict(zip(sides, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    for side, seconds, nbytes in zip(sides, map(first.get, processes), contest.memory, strict=True):
        peers = [peer for peer in SIDES[side][2] if peer in medians]
        ratios = ", ".join(f"{medians[peer] / medians[side]:.2f}x {peer}" for peer in peers)
        print(
            f"  {side:15} {medians[side] * 1e3:9.4f} ms {nbytes / 2**20:7.0f} MiB  "
            f"first step {as_start(seconds)}  {ratios}",
            flush=True,
        )
    if options.cold:
        warm = contest.start(sides[0])("first_step")
        print(f"  {sides[0]}'s first step with a warm cache: {as_start(warm)}", flush=True)


def default_sides(name, gpu, type_config):
    if name == "lstm":
        return ["nnlayers", "torch"]
    in_jax = WORKLOADS[name].model in JAX_MODELS and type_config != "bfloat16"
    with_jax = ["jax"] if in_jax else []
    return ["nnlayers", "torch.compile", *([] if gpu else ["torch"]), *with_jax]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="+", metavar="NAME[:SIDES]", help=", ".join(WORKLOADS))
    parser.add_argument("--context", default="cpu")
    parser.add_argument("--type-config", choices=["float", "tf32", "bfloat16"])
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
    entries, together = options.workloads, options.start_together
    if unknown := {entry.partition(":")[0] for entry in entries} - WORKLOADS.keys():
        parser.error(f"no workload is named {', '.join(unknown)}")
    failed = []
    for group in [entries] if together else [[entry] for entry in entries]:
        with contextlib.ExitStack() as stack:
            contests = [Contest(entry, options, stack) for entry in group]
            first = first_steps([p for contest in contests for p in contest.processes], together)
            for contest in contests:
                contest.warm_up()
            with ThreadPoolExecutor(CHECKS_AT_ONCE) as pool:
                checks = [pool.submit(contest.check) for contest in contests]
            for contest, check in zip(contests, checks, strict=True):
                try:
                    print(contest.title, *check.result(), sep="\n", flush=True)
                    measure(contest, first, options)
                except Disagreement as error:
                    print(contest.title, *error.args, sep="\n", flush=True)
                    failed.append(contest.title)
    if failed:
        sys.exit(f"not timed, since the sides disagree: {'; '.join(failed)}")


main()
