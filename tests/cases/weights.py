import numpy as np
from numpy.linalg import vector_norm
from scipy import stats

import nnlayers.functions as F
from tests.support.case import Case

W = (3, 4, 11)
# Its second singular value is a tenth of the first, so the power iteration converges quickly.
STEEP = np.float32(np.outer([1, -2, 3], [2, 1, -1, 3]) + np.eye(3, 4))

CASES = [
    Case(
        F.weight_normalization,
        lambda w, g: g[:, None] * w / vector_norm(w, axis=(0, 2), keepdims=True),
        [W, (4,)],
        {"dim": -2},
    ),
    Case(F.weight_standardization, lambda w: stats.zscore(w, (1, 2)), [W]),
    Case(
        F.spectral_norm,
        lambda w, u: w / np.linalg.norm(w, 2),
        [STEEP, np.float32([1, 0, 0, 0])],
        {"dim": 1, "itr": 5},
        order=1,
        wrt=[0],
    ),
]
