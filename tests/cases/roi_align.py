import numpy as np
from scipy import ndimage

import nnlayers.functions as F
from tests.support.case import Case

BOXES = np.array(
    [
        [1, 0.3, 1.1, 4.2, 6.3],
        [0, -3.1, -2.2, 19.4, 3.1],
        [1, 2.2, 2.1, 2.3, 2.9],
        [0, 30, 1, 40, 2],
    ],
    np.float32,
)


def case(ratio, scale, channel_last):
    def reference(x, boxes):
        x = np.moveaxis(x, -1, 1) if channel_last else x
        y = np.zeros((len(boxes), x.shape[1], 2, 3))
        for (image, *corners), maps in zip(boxes, y, strict=True):
            low, high = np.reshape(corners, (2, 2))[:, ::-1] * scale - 0.5
            counts = [ratio] * 2 if ratio else np.ceil((high - low) / (2, 3)).astype(int)
            samples = np.multiply(counts, (2, 3))
            places = low + (np.indices(samples).T + 0.5) * (high - low) / samples
            inside = ((places >= -1) & (places <= x.shape[2:])).all(-1).T
            for plane, bins in zip(x[int(image)], maps, strict=True):
                values = ndimage.map_coordinates(plane, places.T, order=1, mode="nearest") * inside
                bins[...] = values.reshape(2, counts[0], 3, counts[1]).mean((1, 3))
        return np.moveaxis(y, 1, -1) if channel_last else y

    options = {"spatial_scale": scale, "sampling_ratio": ratio, "channel_last": channel_last}
    inputs = [(2, 5, 6, 7), BOXES]
    return Case(F.roi_align, reference, inputs, {"output_size": (2, 3), **options}, wrt=[0])


CASES = [case(None, (1.0, 1.0), False), case(2, (0.5, 1.5), True)]
