"""The workloads: a model, a solver, and a batch and type for each kind of device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.models.autoencoders import LATENT_WIDTH
from benchmarks.models.convolutional import NOISE_LEVELS
from benchmarks.models.transformers import BERT_VOCABULARY

LEARNING_RATE = 1e-3


def _labelled_reals(rng, shape, classes):
    return rng.standard_normal(shape, np.float32), rng.integers(0, classes, shape[0])


def _labelled_tokens(rng, shape, classes):
    return tuple(rng.integers(0, classes, (2, *shape)))


def _padded_sentences(rng, shape, classes):
    batch, longest = shape
    is_token = np.arange(longest) < rng.integers(longest // 2, longest + 1, (batch, 1))
    return rng.integers(0, BERT_VOCABULARY, shape), is_token, rng.integers(0, classes, batch)


def _noisy_images(rng, shape, channels):
    images, noise = rng.standard_normal((2, *shape), np.float32)
    return images + noise, rng.integers(0, NOISE_LEVELS, shape[0]), noise


def _images_to_encode(rng, shape, channels):
    images = rng.random(shape, np.float32) * 2 - 1
    return images, rng.standard_normal((shape[0], LATENT_WIDTH), np.float32), images.copy()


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
    draw: Callable = _labelled_reals
    #: Whether the model has dropout, which is off while the sides' results are compared.
    drops: bool = False
    #: The shape of a sample on the CPU, where that is smaller.
    cpu_sample: tuple[int, ...] | None = None
    learning_rate: float = LEARNING_RATE

    def on(self, context: str) -> "Workload":
        on_cpu = self.cpu_sample is not None and context not in ("cuda", "cudnn")
        return self._replace(sample=self.cpu_sample) if on_cpu else self

    def data(self, batch: int) -> tuple[np.ndarray, ...]:
        """The model's inputs, then the targets: labels for cross-entropy, or reals to be fitted."""
        return self.draw(np.random.default_rng(0), (batch, *self.sample), self.classes)

    def arguments(self, checking: bool = False) -> dict[str, float]:
        return dict(self.options) | ({"dropout": 0.0} if checking and self.drops else {})


def _text(cpu_length, draw=_labelled_tokens):
    return {"cpu_sample": (cpu_length,), "draw": draw}


_CIFAR = Workload("resnet18", (3, 32, 32), 10, "momentum", 256, "bfloat16", 32)
WORKLOADS = {
    "lenet": Workload("lenet", (1, 28, 28), 10, "adam", 128, "tf32", 128),
    "mlp": Workload("mlp", (784,), 10, "adam", 256, "tf32", 256),
    "resnet18": _CIFAR,
    "resnet50": Workload("resnet50", (3, 224, 224), 1000, "momentum", 128, "bfloat16", 2),
    "gpt": Workload("gpt", (256,), 128, "adamw", 64, "bfloat16", 4, draw=_labelled_tokens),
    "lstm": Workload("lstm", (35, 650), 10, "momentum", 64, "tf32", 8),
    "resnet18-batch100": _CIFAR._replace(gpu_batch=100, cpu_batch=100),
    "resnet18-odd": _CIFAR._replace(options=(("width", 51),)),
    "depthwise": Workload("depthwise", (3, 64, 64), 10, "momentum", 256, "bfloat16", 16),
    "gpt2": Workload("gpt2", (1024,), 50304, "adamw", 16, "bfloat16", 1, **_text(256)),
    "llama": Workload("llama", (2048,), 49152, "adamw", 8, "bfloat16", 1, **_text(512)),
    "bert": Workload(
        "bert", (512,), 2, "adamw", 32, "bfloat16", 4, **_text(128, _padded_sentences), drops=True
    ),
    "vit": Workload("vit", (3, 224, 224), 1000, "adamw", 128, "bfloat16", 4),
    "convnext": Workload("convnext", (3, 224, 224), 1000, "adamw", 128, "bfloat16", 4),
    "unet": Workload("unet", (3, 32, 32), 3, "adamw", 128, "bfloat16", 4, draw=_noisy_images),
    "regnety": Workload("regnety", (3, 224, 224), 1000, "momentum", 128, "bfloat16", 4),
    "wavenet": Workload("wavenet", (8192,), 256, "adam", 8, "bfloat16", 1, **_text(4096)),
    "vae": Workload(
        "vae",
        (3, 64, 64),
        3,
        "adam",
        512,
        "bfloat16",
        8,
        draw=_images_to_encode,
        learning_rate=1e-4,
    ),
}
