"""What the recording and the test agree on."""

from pathlib import Path

import numpy as np

RESNET, GPT = "timm/resnet18.a1_in1k", "distilbert/distilgpt2"
LOGITS = Path(__file__).with_name("logits.npz")
SENTENCE = "A layer is written once, and its gradients of any order follow from it."
#: The file keeps the scores of one word in this many.
WORD_STRIDE = 211


def images():
    """Two pictures of coloured rings."""
    picture, channel, row, column = np.ogrid[1:3, 1:4, :224, :224]
    radius = np.hypot(row - 70 * picture, column - 50 * channel)
    return (2 * np.sin(radius / (3 * picture + channel))).astype(np.float32)
