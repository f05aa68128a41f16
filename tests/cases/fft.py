import numpy as np
import scipy.fft

import nnlayers.functions as F
from tests.support.case import Case


def case(op, transform, shape, signal_ndim, normalized=False):
    def reference(x):
        y = transform(
            x @ [1, 1j], axes=range(-signal_ndim, 0), norm="ortho" if normalized else None
        )
        return np.stack([y.real, y.imag], -1)

    return Case(op, reference, [shape], {"signal_ndim": signal_ndim, "normalized": normalized})


CASES = [
    case(F.fft, scipy.fft.fftn, (3, 70, 2), 1),
    case(F.fft, scipy.fft.fftn, (2, 3, 4, 5, 2), 3, normalized=True),
    case(F.ifft, scipy.fft.ifftn, (2, 5, 6, 2), 2),
]
