"""Time training steps on 1, 2, 4... cores beside eager PyTorch: `python -m benchmarks.cores`.

Each side and number of threads has its own process. All warm up together, and then take turns.
"""

import argparse
import contextlib
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.process import Process
from benchmarks.workloads import WORKLOADS
from nnlayers.cpu.machine import thread_count

ROUND_SECONDS = 0.1


def step_seconds(processes, rounds):
    steps = [max(1, round(ROUND_SECONDS / process("time", 1))) for process in processes]
    times = [
        [process("time", count) for process, count in zip(processes, steps, strict=True)]
        for _ in range(rounds)
    ]
    return list(map(statistics.median, zip(*times, strict=True)))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--peer-python", default=sys.executable, help="one with PyTorch")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    counts = sorted({1 << i for i in range(thread_count().bit_length())} | {thread_count()})

    with contextlib.ExitStack() as stack:

        def start(side, name, threads):
            workload = [name, WORKLOADS[name].cpu_batch, "cpu", "float"]
            process = Process(side, workload, options, threads=threads)
            return stack.enter_context(process)

        pairs = {
            (name, threads): [start(side, name, threads) for side in ("nnlayers", "torch")]
            for name in options.workloads
            for threads in counts
        }
        everyone = [process for pair in pairs.values() for process in pair]
        with ThreadPoolExecutor(len(everyone)) as pool:
            list(pool.map(lambda process: process("first_step"), everyone))

        print("workload   cores   nnlayers ms (speed-up)   PyTorch ms (speed-up)   ratio")
        alone = {}
        for (name, threads), pair in pairs.items():
            ours, theirs = step_seconds(pair, options.rounds)
            ours_alone, theirs_alone = alone.setdefault(name, (ours, theirs))
            print(
                f"{name:10} {threads:5} {ours * 1e3:13.2f} ({ours_alone / ours:7.1f}x) "
                f"{theirs * 1e3:12.2f} ({theirs_alone / theirs:7.1f}x) {theirs / ours:6.2f}x",
                flush=True,
            )


main()
