"""The benchmark's networks, written once against a small set of layers that each side supplies.

Every side makes its parameters in the same order, so that they can start from equal weights. A
model returns its prediction, or that and a term to add to the loss.
"""

from benchmarks.models.audio import wavenet
from benchmarks.models.autoencoders import vae
from benchmarks.models.convolutional import convnext, depthwise, regnety, resnet18, resnet50, unet
from benchmarks.models.small import lenet, lstm, mlp
from benchmarks.models.transformers import bert, gpt, gpt2, llama, vit

__all__ = [
    "bert",
    "convnext",
    "depthwise",
    "gpt",
    "gpt2",
    "lenet",
    "llama",
    "lstm",
    "mlp",
    "regnety",
    "resnet18",
    "resnet50",
    "unet",
    "vae",
    "vit",
    "wavenet",
]
