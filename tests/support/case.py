"""One row of the table that drives the value, gradient and backend tests."""

import zlib
from dataclasses import dataclass, field

import numpy as np

import nnlayers as nn


@dataclass
class Ints:
    """An integer input, drawn from [low, high)."""

    shape: tuple
    high: int
    low: int = 0


@dataclass
class Case:
    """`op(*inputs, **kwargs)` must equal `reference(*arrays)`, which is independent of nnlayers.

    An input is a shape (floats drawn from `domain`), an `Ints`, an array, or None.
    """

    op: object
    reference: object
    inputs: list
    kwargs: dict = field(default_factory=dict)
    domain: tuple = (-2.0, 2.0)
    #: The highest order of gradient to check; 0 where there is none or it is a stated one.
    order: int = 2
    #: The inputs to differentiate; by default all floats.
    wrt: list | None = None
    tolerance: float = 2e-5
    name: str = ""

    def __str__(self):
        return self.name or self.op.__name__

    def arrays(self):
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))

        def draw(item):
            if isinstance(item, Ints):
                return rng.integers(item.low, item.high, item.shape)
            if isinstance(item, tuple):
                return np.asarray(rng.uniform(*self.domain, item), np.float32)
            return item

        return [draw(item) for item in self.inputs]

    def __call__(self, *variables):
        outputs = self.op(*variables, **self.kwargs)
        return list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]

    def variables(self):
        def leaf(position, array):
            floats = array.dtype.kind == "f" and (self.wrt is None or position in self.wrt)
            return nn.Variable.from_numpy_array(array, need_grad=floats)

        return [None if a is None else leaf(i, a) for i, a in enumerate(self.arrays())]


def assert_close(actual, expected, tolerance=2e-5, label=""):
    """Equal shapes, and errors within `tolerance` of the largest expected value."""
    actual, expected = np.asarray(actual).astype(float), np.asarray(expected).astype(float)
    assert actual.shape == expected.shape, label
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.05)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=label)
