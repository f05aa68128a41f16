import numpy as np
from scipy import ndimage

import nnlayers.functions as F
from tests.support.case import Case


def pad(widths, mode, numpy_mode, **fill):
    pairs = [(0, 0), *zip(widths[::2], widths[1::2], strict=True)]
    options = {"pad_width": widths, "mode": mode, "constant_value": fill.get("constant_values", 0)}
    return Case(F.pad, lambda x: np.pad(x, pairs, numpy_mode, **fill), [(2, 3, 4)], options)


def shift(shifts, mode):
    return Case(
        F.shift,
        lambda x: ndimage.shift(x, (0, *shifts), order=0, mode=mode),
        [(2, 3, 5)],
        {"shifts": shifts, "border_mode": mode},
    )


CASES = [
    Case(
        F.slice,
        lambda x: x[:, 1:9:2, -2::-2],
        [(2, 5, 6)],
        {"start": (1, -2), "stop": (9, None), "step": (2, -2)},
    ),
    pad((1, 0, 2, 3), "constant", "constant", constant_values=-1.5),
    pad((1, 2, 14, 9), "reflect", "reflect"),
    pad((0, 2, 3, 1), "repeat", "edge"),
    shift((-4, 2), "nearest"),
    shift((1, -7), "reflect"),
    shift((-1, 2), "constant"),
    Case(F.flip, lambda x: x[::-1, :, ::-1], [(2, 3, 4)], {"axes": (-1, 0)}),
    Case(F.tile, lambda x: np.tile(x, (2, 1, 3)), [(3, 2)], {"reps": (2, 1, 3)}),
    Case(
        F.unpooling,
        lambda x: x.repeat(2, 1).repeat(3, 2),
        [(2, 3, 2, 4)],
        {"kernel": (2, 3), "channel_last": True},
    ),
    Case(F.broadcast_to, lambda x, y: y[:, None] + 0 * x, [(2, 3, 4), (3,)], {"axis": 1}, wrt=[1]),
    Case(F.meshgrid, np.meshgrid, [(2,), (3,), (4,)]),
    Case(F.shape, lambda x: np.array([3, 4]), [(2, 3, 4, 5)], {"start": 1, "end": -1}, order=0),
]
