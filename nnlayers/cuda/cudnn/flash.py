"""cuDNN's fused attention kernels, which never store the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnlayers.attention import formula
from nnlayers.attention.primitive import composed
from nnlayers.attention.standard import Band
from nnlayers.cuda import device
from nnlayers.cuda.cudnn.call import CudnnCall
from nnlayers.cuda.kernel import VECTOR_BYTES
from nnlayers.graph import views
from nnlayers.graph.composite import pull_back_through
from nnlayers.graph.function import Function, Gradients, Role, Specs, Variables, takes_missing_grads
from nnlayers.graph.spec import Order, Spec, dense_strides
from nnlayers.graph.variable import Variable
from nnlayers.ir.expression import number
from nnlayers.plan.decline import Call, Declined
from nnlayers.plan.layout import Layouts, WritesAnywhere

_FEW_KEYS = 256
_IN_ORDER: Order = (0, 1, 2, 3)
# (B, T, H, D) in memory, so that joining the heads moves nothing.
_HEADS_TOGETHER: Order = (0, 2, 1, 3)


class _FlashPart(Function):
    """On q (B, H, T, D), and k and v with as many heads or fewer.

    `call` is what to pass over if cuDNN declines.
    """

    def __init__(self, scale: float, band: Band, call: Call) -> None:
        self.scale, self.band, self.call = scale, band, call

    def layouts(self, inputs: Specs) -> Layouts:
        """Reads through any strides that keep vectors whole, as slices of a packed QKV do."""

        def order(x: Spec) -> Order | None:
            if x.shape[-1] == 1:
                return _IN_ORDER
            return None if _in_whole_vectors(x) else _HEADS_TOGETHER

        outputs = self._definition.setup(self, inputs)
        return Layouts(list(map(order, inputs)), list(map(_output_order, outputs)))

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return 2 * len(outputs) * inputs[0].size * self.band.mean_keys(inputs[1].shape[2])


def _in_whole_vectors(x: Spec) -> bool:
    steps = [step * x.dtype.itemsize for step in x.strides[:-1]]
    return x.strides[-1] == 1 and all(
        n > 0 and n % VECTOR_BYTES == 0 for n in (*steps, x.alignment)
    )


def _output_order(y: Spec) -> Order:
    return _IN_ORDER if y.shape[-1] == 1 else _HEADS_TOGETHER


class Flash(_FlashPart):
    """Attention's result, and the logarithm of each row's sum of exponentials."""

    def setup(self, inputs: Specs) -> Specs:
        q, _, v = inputs[:3]
        return Spec((*q.shape[:3], v.shape[3]), q.dtype), Spec((*q.shape[:3], 1), np.float32)

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        (q, k, v), (y, logarithms) = inputs, outputs
        gradient = _FlashGradient(self.scale, self.band, self.call)
        return tuple(gradient(q, k, v, y, grads[0], logarithms))


class _FlashGradient(_FlashPart):
    """The gradients of q, k and v, from q, k, v, the result, its gradient and the log-sum-exp."""

    roles = (Role.VALUE,) * 5 + (Role.STORED,)

    def setup(self, inputs: Specs) -> Specs:
        return tuple(Spec(x.shape, x.dtype) for x in inputs[:3])

    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        def reference(*operands: Any) -> Gradients:
            q, k, v, _, dy, _ = operands
            return pull_back_through(self._composed, (q, k, v), (dy,))

        return pull_back_through(reference, inputs, grads)

    def _composed(self, *inputs: Variable) -> Variables:
        """With one axis for the groups of heads, and one for their members."""
        q, k, v = inputs
        score = formula.VALUE * number(self.scale)
        score = self.band.hiding(score, formula.index(3), formula.index(4))
        weighting = formula.Weighting(score, formula.Normalizer.SOFTMAX, formula.VALUE, 5)
        grouped = (
            views.reshape(x, (x.shape[0], min(k.shape[1], x.shape[1]), -1, *x.shape[2:]))
            for x in inputs
        )
        return (views.reshape(composed(weighting, *grouped)[0], (*q.shape[:3], v.shape[3])),)


class _FlashCall(WritesAnywhere, CudnnCall, _FlashPart):
    def can_write(self, output: Spec) -> bool:
        return _in_whole_vectors(output)

    def setup(self, inputs: Specs) -> Specs:
        outputs, moved = super().setup(inputs), self.redirected
        laid = tuple(
            moved.get(i) or Spec(y.shape, y.dtype, dense_strides(y.shape, _output_order(y)))
            for i, y in enumerate(outputs)
        )
        try:
            return (*outputs, self._prepare(inputs, laid, self.scale, *self.band))
        except Declined as error:
            # The gradient needs cuDNN's own logarithms, so both parts go or stay together.
            raise Declined(str(error), [self.call]) from error

    def _options(self) -> dict[str, Any]:
        least, most = self.band
        options: dict[str, Any] = {"attn_scale": self.scale}
        if most == math.inf and least in (0, -math.inf):
            options["use_causal_mask"] = least == 0
        else:
            # The left bound counts the query's own position, and the right one does not.
            options |= {"diagonal_band_left_bound": int(most) + 1} if most < math.inf else {}
            options |= {"diagonal_band_right_bound": -int(least)} if least > -math.inf else {}
        return options


class _FlashCudnn(_FlashCall, Flash, extension="cudnn"):
    def describe(self, graph: Any, *tensors: Any) -> Sequence[Any]:
        return list(graph.sdpa(*tensors, generate_stats=True, **self._options()))


class _FlashGradientCudnn(_FlashCall, _FlashGradient, extension="cudnn"):
    def describe(self, graph: Any, *tensors: Any) -> Sequence[Any]:
        # Over few keys, Hopper's ordered algorithm is also its faster one.
        on_hopper = device.gpu_of(self.context).capability == 90
        ordered = on_hopper and tensors[1].get_dim()[2] <= _FEW_KEYS
        options = self._options() | {"use_deterministic_algorithm": ordered}
        return list(graph.sdpa_backward(*tensors, **options))
