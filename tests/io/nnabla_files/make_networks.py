"""Run under nnabla 1.39, this writes network.{nnp,protobuf,npz} beside itself."""

from pathlib import Path

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import numpy as np
from nnabla.utils.save import save

rng = np.random.RandomState(0)
x = nn.Variable.from_numpy_array(rng.randn(4, 2, 4, 4).astype(np.float32))
h = PF.convolution(x, 3, (3, 3), pad=(1, 1), with_bias=False, name="c")
h = F.relu(PF.batch_normalization(h, batch_stat=False, no_bias=True))
features = F.average_pooling(h, (4, 4), including_pad=False)
h = F.concatenate(*F.split(F.reshape(features, (4, 1, 3)), axis=2), axis=1)
y = F.softmax(PF.affine(h - F.mean(h, axis=1, keepdims=True), 2), axis=1)
for parameter in nn.get_parameters(grad_only=False).values():
    parameter.d = rng.uniform(0.1, 1, parameter.shape).astype(np.float32)
y.forward()

folder = Path(__file__).parent
names = {"x": x, "features": features}
contents = {
    "networks": [{"name": "main", "batch_size": 4, "outputs": {"y": y}, "names": names}],
    "executors": [{"name": "runtime", "network": "main", "data": ["x"], "output": ["y"]}],
}
save(str(folder / "network.nnp"), contents)
save(str(folder / "network.protobuf"), contents, include_params=True)
np.savez(folder / "network.npz", x=x.d, features=features.d, y=y.d)
