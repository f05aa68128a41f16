"""Attention through cuDNN's fused kernels, which never store the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnlayers.attention.formula import Weighting
from nnlayers.attention.primitive import Attention, composed
from nnlayers.attention.standard import as_standard
from nnlayers.cuda import device
from nnlayers.cuda.cudnn.call import HALF_TYPES, CudnnCall
from nnlayers.cuda.kernel import VECTOR_BYTES
from nnlayers.graph import views
from nnlayers.graph.composite import pull_back_through
from nnlayers.graph.function import Function, Gradients, Role, Specs, Variables, takes_missing_grads
from nnlayers.graph.spec import Order, Shape, Spec, dense_strides
from nnlayers.graph.variable import Variable
from nnlayers.plan.decline import Declined
from nnlayers.plan.epilogue import WritesAnywhere
from nnlayers.plan.layout import Layouts

_LARGEST_HEAD = 128
_FEW_KEYS = 256
# (B, T, H, D) in memory, so that joining the heads moves nothing.
_HEADS_TOGETHER: Order = (0, 2, 1, 3)


class AttentionCudnn(Attention, extension="cudnn", dtypes=HALF_TYPES):
    #: The gradient is that of the expansion, which reads cuDNN's own statistics.
    backward = Function.backward

    def accepts(self, inputs: Specs) -> bool:
        q, k, v = inputs[:3]
        form = as_standard(self.weighting)
        if form is None or form.least not in (0, -math.inf) or form.most < math.inf:
            return False
        heads = all(n % 8 == 0 and n <= _LARGEST_HEAD for n in (q.shape[-1], v.shape[-1]))
        # Before Hopper, cuDNN's gradient is not known to repeat its bits.
        oldest = 90 if self.context.deterministic else 80
        recent = device.gpu_of(self.context).capability >= oldest
        return heads and recent and min(q.shape[-2], k.shape[-2]) >= 64

    def expand(self, inputs: Variables) -> Variables:
        q, k, v = inputs
        flash = _Flash(self.weighting, tuple(x.shape for x in inputs))
        if not flash.form.is_smooth:
            q, k = views.detach(q), views.detach(k)
        leading = q.shape[:-2]
        # The last leading axis is the heads, or the last two if they are groups and their members.
        heads = math.prod(leading[-2 if len(leading) > 2 and k.shape[-3] == 1 else -1 :])
        y, _ = flash(
            *(
                views.reshape(
                    views.broadcast(x, leading + x.shape[-2:]), (-1, heads, *x.shape[-2:])
                )
                for x in (q, k, v)
            )
        )
        return (views.reshape(y, (*q.shape[:-1], v.shape[-1])),)


class _FlashPart(Function):
    """On (B, H, T, D) arrays. `shapes` are those of the inputs of the Attention that it is for."""

    def __init__(self, weighting: Weighting, shapes: tuple[Shape, ...]) -> None:
        form = as_standard(weighting)
        assert form is not None
        self.weighting, self.shapes, self.form = weighting, shapes, form

    @property
    def causal(self) -> bool:
        return self.form.least == 0

    def layouts(self, inputs: Specs) -> Layouts:
        """Reads through any strides that keep vectors whole, as slices of a packed QKV do."""

        def order(x: Spec) -> Order | None:
            if x.shape[-1] == 1:
                return (0, 1, 2, 3)
            return None if _in_whole_vectors(x) else _HEADS_TOGETHER

        outputs = self._definition.setup(self, inputs)
        return Layouts(list(map(order, inputs)), list(map(_output_order, outputs)))

    def flops(self, inputs: Specs, outputs: Specs) -> int:
        return 2 * len(outputs) * inputs[0].size * inputs[1].shape[2] // (1 + self.causal)


def _in_whole_vectors(x: Spec) -> bool:
    steps = [step * x.dtype.itemsize for step in x.strides[:-1]]
    return x.strides[-1] == 1 and all(
        n > 0 and n % VECTOR_BYTES == 0 for n in (*steps, x.alignment)
    )


def _output_order(y: Spec) -> Order:
    return (0, 1, 2, 3) if y.shape[-1] == 1 else _HEADS_TOGETHER


class _Flash(_FlashPart):
    """Attention's result, and the logarithm of each row's sum of exponentials."""

    def setup(self, inputs: Specs) -> Specs:
        q, _, v = inputs
        return Spec((*q.shape[:3], v.shape[3]), q.dtype), Spec((*q.shape[:3], 1), np.float32)

    @takes_missing_grads
    def backward(self, grads: Variables, inputs: Variables, outputs: Variables) -> Gradients:
        gradients: Gradients = _FlashGradient(self.weighting, self.shapes)(
            *inputs, outputs[0], grads[0], outputs[1]
        )
        return gradients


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

    def _composed(self, q: Variable, k: Variable, v: Variable) -> Variables:
        leading = self.shapes[0][:-2]
        (y,) = composed(
            self.weighting, *(views.reshape(x, leading + x.shape[2:]) for x in (q, k, v))
        )
        return (views.reshape(y, (*q.shape[:3], v.shape[3])),)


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
            return (*outputs, self._prepare(inputs, laid, self.causal, self.form.scale))
        except Declined as error:
            # The gradient needs cuDNN's own logarithms, so both parts go or stay together.
            raise Declined(str(error), [(AttentionCudnn, self.shapes)]) from error


class _FlashCudnn(_FlashCall, _Flash, extension="cudnn"):
    def describe(self, graph: Any, *tensors: Any) -> Sequence[Any]:
        options = {"attn_scale": self.form.scale, "use_causal_mask": self.causal}
        return list(graph.sdpa(*tensors, generate_stats=True, **options))


class _FlashGradientCudnn(_FlashCall, _FlashGradient, extension="cudnn"):
    def describe(self, graph: Any, *tensors: Any) -> Sequence[Any]:
        options = {"attn_scale": self.form.scale, "use_causal_mask": self.causal}
        # Over few keys, Hopper's ordered algorithm is also its faster one.
        on_hopper = device.gpu_of(self.context).capability == 90
        ordered = self.context.deterministic or (on_hopper and tensors[1].get_dim()[2] <= _FEW_KEYS)
        return list(graph.sdpa_backward(*tensors, use_deterministic_algorithm=ordered, **options))
