"""Short ways to make and run small graphs."""

import numpy as np

import nnlayers as nn


def leaf(values, need_grad=True):
    return nn.Variable.from_numpy_array(np.array(values, np.float32), need_grad=need_grad)


def computed(y):
    y.forward()
    return y.d


def run(y, *args, **kwargs):
    y.forward()
    y.backward(*args, **kwargs)
