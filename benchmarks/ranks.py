"""Time single-threaded MPI ranks against one: `python -m benchmarks.ranks`.

The jobs take turns, and the medians of their steps are compared in samples a second. The ranks
run twice: sharing the one rank's batch, and each with a batch of that size.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.workloads import WORKLOADS

WARM_UP_STEPS = 2


def work(name, batch, steps):
    """One rank's part. Rank 0 prints the seconds of each step."""
    import nnlayers as nn
    from benchmarks.sides.ours import Side

    comm = nn.communicators.world()
    side = Side(WORKLOADS[name].on("cpu"), batch, "cpu", "float", "compiled")
    step = nn.compile(side.loss, solver=side.solver, communicator=comm if comm.size > 1 else None)
    seconds = []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        step()
        comm.barrier()
        seconds.append(time.perf_counter() - start)
    if comm.rank == 0:
        print(json.dumps(seconds[WARM_UP_STEPS:]))


def job(ranks, batch, options):
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    launcher = shutil.which("mpiexec", path=folders) or sys.exit("pip install mpi4py mpich")
    task = json.dumps([options.workload, batch, options.steps])
    output = subprocess.check_output(
        [launcher, "-n", str(ranks), sys.executable, "-m", "benchmarks.ranks", "--work", task],
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[1],
    )
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="resnet18", choices=WORKLOADS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, help="the one rank's; by default the workload's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed in each round")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(*json.loads(options.work))
        return
    ranks, batch = options.ranks, options.batch or WORKLOADS[options.workload].cpu_batch
    seconds = {(1, batch): [], (ranks, max(batch // ranks, 1)): [], (ranks, batch): []}
    for _ in range(options.rounds):
        for shape, times in seconds.items():
            times += job(*shape, options)
    alone = batch / statistics.median(seconds[1, batch])
    print("| ranks | batch of each | ms a step | samples/s | against one |\n|---|---|---|---|---|")
    for (count, share), times in seconds.items():
        step = statistics.median(times)
        rate = count * share / step
        print(f"| {count} | {share} | {step * 1e3:.1f} | {rate:.1f} | {rate / alone:.2f}x |")


if __name__ == "__main__":
    main()
