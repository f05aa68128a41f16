import numpy as np
from scipy import ndimage

import nnlayers.functions as F
from tests.support.case import Case


def read(x, places, mode, order=1):
    """Images (N, C, *S) at the positions (N, len(S), *P)."""
    return np.array(
        [
            [ndimage.map_coordinates(plane, at, order=order, mode=mode) for plane in image]
            for image, at in zip(x, places, strict=True)
        ]
    )


def by_grid(shapes, outside, **options):
    def reference(x, grid):
        x = np.moveaxis(x, -1, 1) if options.get("channel_last") else x
        shares, sizes = (grid[..., ::-1] + 1) / 2, np.array(x.shape[2:])
        places = shares * (sizes - 1) if options.get("align_corners") else shares * sizes - 0.5
        y = read(x, np.moveaxis(places, -1, 1), outside, int(options.get("mode") != "nearest"))
        return np.moveaxis(y, 1, -1) if options.get("channel_last") else y

    return Case(F.warp_by_grid, reference, shapes, options, domain=(-1.7, 1.7))


def affine_grid(theta):
    y, x = np.meshgrid([-0.5, 0.5], [-2 / 3, 0, 2 / 3], indexing="ij")
    return np.einsum("bij,jhw->bhwi", theta, [x, y, np.ones_like(x)])


def deformable(x, w, offset, mask, b):
    """With pad (1, 0), stride (2, 1), dilation (1, 2), and two groups of both kinds."""
    y = np.zeros((2, 6, 3, 3)) + b[:, None, None]
    moves = offset[..., ::2, :3].reshape(2, 2, 3, 2, 2, 3, 3)
    scales = mask[..., ::2, :3].reshape(2, 2, 3, 2, 1, 3, 3)
    rows, columns = np.indices((3, 3))
    for g, i, j in np.ndindex(2, 3, 2):
        places = moves[:, g, i, j] + [2 * rows + i - 1, columns + 2 * j]
        taps = read(x[:, 2 * g :][:, :2], places, "grid-constant") * scales[:, g, i, j]
        y[:, 3 * g :][:, :3] += np.einsum("nchw,kc->nkhw", taps, w[3 * g :][:3, :, i, j])
    return y


PLANAR = [(2, 3, 4, 5), (2, 3, 6, 2)]
CASES = [
    Case(F.affine_grid, affine_grid, [(2, 2, 3)], {"size": (2, 3)}),
    by_grid(PLANAR, "grid-constant"),
    by_grid(PLANAR, "mirror", padding_mode="reflect", align_corners=True),
    by_grid(PLANAR, "nearest", padding_mode="repeat", mode="nearest"),
    by_grid(
        [(2, 3, 4, 2, 3), (2, 2, 3, 2, 3)], "reflect", padding_mode="reflect", channel_last=True
    ),
    Case(
        F.warp_by_flow,
        lambda x, flow: read(x, flow[:, ::-1] + np.indices((4, 5)), "nearest"),
        [(2, 3, 4, 5), (2, 2, 4, 5)],
    ),
    Case(
        F.deformable_convolution,
        deformable,
        [(2, 4, 5, 5), (6, 2, 3, 2), (2, 24, 5, 5), (2, 12, 5, 5), (6,)],
        {"pad": (1, 0), "stride": (2, 1), "dilation": (1, 2), "group": 2, "deformable_group": 2},
    ),
]
