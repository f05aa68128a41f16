"""Which attention cuDNN takes, and how its arrays, masks and biases are given to it."""

from __future__ import annotations

import math

from nnlayers.attention.formula import Normalizer
from nnlayers.attention.primitive import Attention, mapped, scores_shape
from nnlayers.attention.standard import Band, Standard, as_standard
from nnlayers.attention.visibility import may_hide
from nnlayers.cuda import device
from nnlayers.cuda.cudnn.call import HALF_TYPES
from nnlayers.cuda.cudnn.flash import Flash
from nnlayers.graph import views
from nnlayers.graph.context import widened
from nnlayers.graph.formula import elementwise
from nnlayers.graph.function import Function, Specs, Variables
from nnlayers.graph.reduce import reduce
from nnlayers.graph.spec import Shape
from nnlayers.graph.variable import Variable
from nnlayers.ir import scalar as s
from nnlayers.ir.expression import Expr

_LARGEST_HEAD = 128
_FEWEST_STEPS = 64
_TILE = 128


@elementwise
def _below_peak(bias: Expr, peak: Expr) -> Expr:
    return s.where(peak == -math.inf, 0, bias - peak)


@elementwise
def _finite(bias: Expr) -> Expr:
    """cuDNN makes NaN of a row of -inf. These fit float16, and still leave a key no weight."""
    return s.where(bias == -math.inf, -60_000, s.maximum(bias, -30_000))


@elementwise
def _unless_all_hidden(y: Expr, peak: Expr, *, otherwise: float) -> Expr:
    return s.where(peak == -math.inf, otherwise, y)


class AttentionCudnn(Attention, extension="cudnn", dtypes=HALF_TYPES):
    #: The gradient is that of the expansion, which reads cuDNN's own statistics.
    backward = Function.backward

    def accepts(self, inputs: Specs) -> bool:
        form, (q, _, v) = as_standard(self.weighting), inputs[:3]
        if form is None or not _suits(form, *scores_shape(inputs)[-2:]):
            return False
        heads = all(n % 8 == 0 and n <= _LARGEST_HEAD for n in (q.shape[-1], v.shape[-1]))
        # Before Hopper, cuDNN's gradient is not known to repeat its bits.
        oldest = 90 if self.context.deterministic else 80
        return heads and device.gpu_of(self.context).capability >= oldest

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
        if form.bias is not None:
            arrays.append(self._bias(form, inputs, batch, heads))
        call = AttentionCudnn, tuple(x.shape for x in inputs)
        y, _ = Flash(form.scale, form.band, call)(*arrays)
        y = views.reshape(y, (*q.shape[:-1], v.shape[-1]))
        if form.bias is None or not may_hide(self.weighting, form.bias):
            return (y,)
        with widened():
            visible = form.band.hiding(form.bias, *self.weighting.indices[-2:])
            peak = reduce("max", mapped(self.weighting, visible, inputs), (q.ndim - 1,))
        otherwise = 0.0 if self.weighting.normalizer is Normalizer.MASKED_SOFTMAX else math.nan
        return (_unless_all_hidden(y, views.detach(peak), otherwise=otherwise),)

    def _bias(self, form: Standard, inputs: Variables, batch: Shape, heads: Shape) -> Variable:
        """(B or 1, H or 1, T or 1, S). It has only the axes along which it varies."""
        assert form.bias is not None
        with widened():
            bias = mapped(self.weighting, form.bias, inputs)
            if form.band == Band():  # This changes no softmax, and leaves no row low throughout.
                bias = _below_peak(bias, reduce("max", bias, (bias.ndim - 1,)))
        own = bias.shape[: len(batch)], bias.shape[len(batch) : -2]
        batch, heads = (
            x if math.prod(x) == 1 else y for x, y in zip(own, (batch, heads), strict=True)
        )
        bias = views.broadcast(bias, (*batch, *heads, bias.shape[-2], inputs[1].shape[-2]))
        return _in_four_axes(_finite(bias), batch, heads)


def _suits(form: Standard, queries: int, keys: int) -> bool:
    least, most = form.band
    leaves_each_query_a_key = least <= 0 <= most and (most == math.inf or queries <= keys)
    if min(queries, keys) < _FEWEST_STEPS or not leaves_each_query_a_key:
        return False
    # Beside a partial tile, and above all a half one, cuDNN's gradient can be NaN for a row whose
    # scores are all low. A bias makes such rows inside a band. It is also read in whole vectors.
    if form.bias is not None and form.band != Band():
        return queries % _TILE == keys % _TILE == 0
    return form.bias is None or (keys % 8 == 0 and keys % _TILE != _TILE // 2)


def _in_four_axes(x: Variable, batch: Shape, heads: Shape) -> Variable:
    whole = views.broadcast(x, (*batch, *heads, *x.shape[-2:]))
    return views.reshape(whole, (math.prod(batch), math.prod(heads), *x.shape[-2:]))
