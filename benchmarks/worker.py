"""What the process of one side does when it is asked."""

import gc
import importlib
import os
import re
import resource
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.workloads import WORKLOADS


def process_bytes(gpu):
    """The process's own bytes: on its GPU now, or else resident at their peak."""
    if not gpu and sys.platform == "linux":  # There, getrusage counts the parent's too.
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    if not gpu:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    import pynvml

    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(p.usedGpuMemory for p in processes if p.pid == os.getpid())


class Worker:
    def __init__(self, framework, name, batch, context, type_config, mode):
        module = importlib.import_module(f"benchmarks.sides.{framework}")
        self.gpu = context in ("cuda", "cudnn")
        self._arguments = WORKLOADS[name].on(context), batch, context, type_config, mode
        self._make = module.Side

    def first_step(self):
        """The seconds of a built model's first step, and on a GPU of its second too.

        There, nnlayers leaves its tuning to the second.
        """
        self.side = self._make(*self._arguments)
        return [self.time(1) for _ in range(2 if self.gpu else 1)]

    def gradients(self, path, exact):
        """The loss and gradients from the initial weights, in true float32 if `exact`."""
        # A new side would take PyTorch long to compile, so it restores its weights instead.
        side = self.side if hasattr(self.side, "initial") else self._make(*self._arguments)
        loss, grads = side.exact_gradients() if exact else side.gradients()
        np.savez(path, *(grad.ravel() for grad in grads))
        del side
        gc.collect()
        self.side.release_memory()
        return loss

    def time(self, steps):
        self.side.wait()
        start = time.perf_counter()
        for _ in range(steps):
            self.side.step()
        self.side.wait()
        return (time.perf_counter() - start) / steps

    def memory(self):
        return process_bytes(self.gpu)

    def profile(self):
        return self.side.profile()


def serve(*arguments):
    worker = Worker(*arguments)
    return lambda method, *given: getattr(worker, method)(*given)
