"""The workloads: a model, a solver, and a batch and type for each kind of device."""

from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    model: str
    sample: tuple[int, ...]
    classes: int
    solver: str
    gpu_batch: int
    gpu_type: str
    cpu_batch: int
    #: The model's keyword arguments.
    options: tuple[tuple[str, int], ...] = ()
    #: Whether the inputs are token indices, each with a label of its own.
    tokens: bool = False

    def data(self, batch: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        if self.tokens:
            x, labels = rng.integers(0, self.classes, (2, batch, *self.sample))
            return x, labels
        x = rng.standard_normal((batch, *self.sample), np.float32)
        return x, rng.integers(0, self.classes, batch)


_CIFAR = Workload("resnet18", (3, 32, 32), 10, "momentum", 256, "bfloat16", 32)
WORKLOADS = {
    "lenet": Workload("lenet", (1, 28, 28), 10, "adam", 128, "tf32", 128),
    "mlp": Workload("mlp", (784,), 10, "adam", 256, "tf32", 256),
    "resnet18": _CIFAR,
    "resnet50": Workload("resnet50", (3, 224, 224), 1000, "momentum", 128, "bfloat16", 2),
    "gpt": Workload("gpt", (256,), 128, "adamw", 64, "bfloat16", 4, tokens=True),
    "lstm": Workload("lstm", (35, 650), 10, "momentum", 64, "tf32", 8),
    "resnet18-batch100": _CIFAR._replace(gpu_batch=100, cpu_batch=100),
    "resnet18-odd": _CIFAR._replace(options=(("width", 51),)),
    "depthwise": Workload("depthwise", (3, 64, 64), 10, "momentum", 256, "bfloat16", 16),
}
LEARNING_RATE = 1e-3
