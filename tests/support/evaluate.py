"""A function's values and gradients at a small input, from one compiled step."""

import numpy as np

import nnlayers as nn
import nnlayers.functions as F


def evaluate(function, *inputs, incoming=1):
    """The result, then each input's gradient. Lists become float32; integer arrays get none."""
    arrays = [a if isinstance(a, np.ndarray) else np.float32(a) for a in inputs]
    variables = [nn.Variable.from_numpy_array(a, need_grad=a.dtype.kind == "f") for a in arrays]
    y = function(*variables)
    weights = np.broadcast_to(np.float32(incoming), y.shape)
    nn.compile([F.sum(y * weights), y], backward=True)()
    return y.d, *(x.g for x in variables if x.need_grad)
