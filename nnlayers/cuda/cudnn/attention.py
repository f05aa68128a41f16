"""Which attention cuDNN takes, and how its arrays are given to it."""

from __future__ import annotations

import math

from nnlayers.attention.primitive import Attention, scores_shape
from nnlayers.attention.standard import Band, as_standard
from nnlayers.cuda import device
from nnlayers.cuda.cudnn.call import HALF_TYPES
from nnlayers.cuda.cudnn.flash import Flash
from nnlayers.graph import views
from nnlayers.graph.function import Function, Specs, Variables
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable

_LARGEST_HEAD = 128
_FEWEST_STEPS = 64
#: On Hopper, our own kernels are faster for heads this narrow whose queries see this few keys.
_NARROW_HEAD, _FEW_KEYS = 64, 512
#: cuDNN adds up the gradients of shared keys in a further pass.
_FEW_SHARED_KEYS = 1024


class AttentionCudnn(Attention, extension="cudnn", dtypes=HALF_TYPES):
    #: The gradient is that of the expansion, which reads cuDNN's own statistics.
    backward = Function.backward

    def accepts(self, inputs: Specs) -> bool:
        form, (queries, keys) = as_standard(self.weighting), scores_shape(inputs)[-2:]
        # cuDNN's repeatable gradient needs memory that is quadratic in the length.
        if form is None or self.context.deterministic or not _suits(form.band, queries, keys):
            return False
        features = inputs[0].shape[-1], inputs[2].shape[-1]
        capability = device.gpu_of(self.context).capability
        is_grouped = math.prod(inputs[1].shape[:-2]) < math.prod(inputs[0].shape[:-2])
        few_keys = form.band.mean_keys(keys) <= (_FEW_SHARED_KEYS if is_grouped else _FEW_KEYS)
        is_small = max(features) <= _NARROW_HEAD and few_keys
        if capability < 80 or (capability == 90 and is_small):
            return False
        return all(n % 8 == 0 and n <= _LARGEST_HEAD for n in features)

    def expand(self, inputs: Variables) -> Variables:
        form, (q, k, v) = as_standard(self.weighting), inputs[:3]
        assert form is not None
        if not form.is_smooth:
            q, k = views.detach(q), views.detach(k)
        # The last leading axis is the heads, or the last two if they are groups and their members.
        split = q.ndim - (4 if q.ndim > 4 and k.shape[-3] == 1 else 3)
        batch, heads, key_heads = q.shape[:split], q.shape[split:-2], k.shape[split:-2]
        key_heads = (*heads[:-1], key_heads[-1])
        arrays = [
            _in_four_axes(q, batch, heads),
            *(_in_four_axes(x, batch, key_heads) for x in (k, v)),
        ]
        call = AttentionCudnn, tuple(x.shape for x in inputs)
        y, _ = Flash(form.scale, form.band, call)(*arrays)
        return (views.reshape(y, (*q.shape[:-1], v.shape[-1])),)


def _suits(band: Band, queries: int, keys: int) -> bool:
    least, most = band
    leaves_each_query_a_key = least <= 0 <= most and (most == math.inf or queries <= keys)
    return min(queries, keys) >= _FEWEST_STEPS and leaves_each_query_a_key


def _in_four_axes(x: Variable, batch: Shape, heads: Shape) -> Variable:
    whole = views.broadcast(x, (*batch, *heads, *x.shape[-2:]))
    return views.reshape(whole, (math.prod(batch), math.prod(heads), *x.shape[-2:]))
