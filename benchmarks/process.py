"""The sides of a comparison, and the process in which one of them runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

#: Each side's framework, its mode, and the sides that it is compared with.
SIDES = {
    "nnlayers": ("ours", "compiled", ("torch.compile", "torch", "jax")),
    "nnlayers-fed": ("ours", "fed", ()),
    "nnlayers-loop": ("ours", "loop", ("nnlayers-fed", "torch-loop")),
    "nnlayers-eager": ("ours", "eager", ("torch-loop",)),
    "torch.compile": ("pytorch", "compiled", ()),
    "torch": ("pytorch", "eager", ()),
    "torch-loop": ("pytorch", "loop", ()),
    "jax": ("jax", "compiled", ()),
}


class Process:
    def __init__(self, side, workload, options, cache=None, threads=None):
        framework, mode, _ = SIDES[side]
        python = sys.executable if framework == "ours" else options.peer_python
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
            )
        }
        if framework != "ours":  # Keeps freed memory, which makes the peers faster on a CPU.
            environment |= dict.fromkeys(
                ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), str(1 << 32)
            )
        if threads is not None:
            environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        if cache is not None:
            for name in (
                "NNLAYERS_CACHE",
                "TORCHINDUCTOR_CACHE_DIR",
                "TRITON_CACHE_DIR",
                "CUDA_CACHE_PATH",
            ):
                environment[name] = f"{cache}/{side}/{name}"
        self.side = side
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.worker", json.dumps([framework, *workload, mode])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )

    def ask(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise SystemExit(f"{self.side} failed; its error is above")
        return json.loads(answer)

    def close(self):
        self._process.communicate()
