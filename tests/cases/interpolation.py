import numpy as np
from scipy import ndimage

import nnlayers.functions as F
from tests.support.case import Case


def read(x, *places, order=1):
    """`x` at each combination of the positions on every axis."""
    grid = np.meshgrid(*places, indexing="ij")
    return ndimage.map_coordinates(x, grid, order=order, mode="nearest")


def cubic(x):
    """Catmull-Rom splines, at every half step."""
    a, b, c, d = (np.pad(x, (1, 2), "edge")[i : i + len(x)] for i in range(4))
    return np.stack([x, (9 * (b + c) - a - d) / 16], 1).ravel()


n = np.arange
CASES = [
    Case(
        F.interpolate,
        lambda x: read(x, n(2), (n(6) + 0.5) / 2 - 0.5, (n(12) + 0.5) / 3 - 0.5),
        [(2, 3, 4)],
        {"scale": (2, 3), "half_pixel": True},
    ),
    Case(
        F.interpolate,
        lambda x: read(x, np.linspace(0, 2, 7), np.linspace(0, 4, 3), n(2)),
        [(3, 5, 2)],
        {"output_size": (7, 3), "align_corners": True, "channel_last": True},
    ),
    Case(
        F.interpolate,
        lambda x: x.repeat(2, 1)[..., [0, 1, 3]],
        [(2, 3, 5)],
        {"scale": (2, 0.7), "mode": "nearest"},
    ),
    Case(
        F.onnx_resize,
        cubic,
        [(6,)],
        {
            "scales": (2,),
            "mode": "cubic",
            "cubic_coeff_a": -0.5,
            "coordinate_transformation_mode": "asymmetric",
        },
    ),
    Case(
        F.onnx_resize,
        lambda x: x[:, [1, 1, 2, 2, 2, 2]],
        [(2, 3)],
        {
            "scales": (1, 2),
            "coordinate_transformation_mode": "tf_half_pixel_for_nn",
            "nearest_mode": "ceil",
        },
    ),
    Case(
        F.onnx_resize,
        lambda x: np.where([0, 0, 1], 9, read(x, [0.75, 3], [2, 3.5, 5])),
        [(4, 5)],
        {
            "sizes": (2, 3),
            "roi": (0.25, 0.5, 1, 1.25),
            "mode": "linear",
            "coordinate_transformation_mode": "tf_crop_and_resize",
            "extrapolation_value": 9,
        },
    ),
]
