"""A sample of each built-in function. The table has those for which a guess will not do."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import nnlayers.functions as F
from nnlayers import communicators
from nnlayers.graph.registry import OPERATIONS
from nnlayers.graph.variable import Variable
from nnlayers.transforms.samples import Sample, guess_sample

_X, _IMAGE, _FILTERS, _CHANNELS = (2, 3, 4), (2, 2, 4, 4), (2, 2, 3, 3), (1, 3, 1)
_LABELS, _MASK = [[0], [2]], [[1, 0, 1], [0, 1, 1]]
_POSITIVE_DEFINITE = np.array([[[2.0, 0.5], [0.5, 1.0]]])
_POSITIVE = (0.2, 0.8)
_WINDOWS = {"window_size": 4, "stride": 2, "fft_size": 4}
_STATISTICS = [_X, _CHANNELS, _CHANNELS, _CHANNELS, np.ones(_CHANNELS)]

#: These have no gradient, or one that is meant to differ from their slope.
_NO_SLOPE: list[Any] = [
    *(F.assign, F.sink, F.unlink, F.bit_shift, F.one_hot, F.nonzero, F.searchsorted, F.shape),
    *(F.arange, F.constant, F.linspace, F.eye_like, F.vat_noise, F.onnx_non_max_suppression),
    *(F.rand, F.rand_beta, F.rand_binomial, F.rand_gamma, F.randint, F.randn),
    *(F.logical_and_scalar, F.logical_or_scalar, F.logical_xor_scalar),
    *(F.binary_error, F.confusion_matrix, F.top_n_error),
    *(F.clip_grad_by_norm, F.clip_grad_by_value, F.top_k_grad),
    *(F.prune, F.min_max_quantize, F.quantize_linear, F.inq_affine, F.inq_convolution),
    *(F.binary_connect_affine, F.binary_connect_convolution),
    *(F.binary_weight_affine, F.binary_weight_convolution),
]


@functools.wraps(F.batch_cholesky)
def _cholesky_of_symmetric(x: Variable) -> Variable:
    """Its gradient is that among symmetric matrices, so the steps must stay among them."""
    return F.batch_cholesky((x + F.transpose(x, (0, 2, 1))) / 2)


def _table() -> list[Sample]:
    pools = (F.average_pooling, F.max_pooling, F.sum_pooling, F.unpooling)
    alone = communicators.Communicator()
    alone.init()
    mixing = np.linspace(-1, 1, 16).reshape(4, 4) ** 3
    projections = {f"{name}_weight": mixing for name in ("q", "k", "v", "out")}
    return [
        *(Sample(function, [], order=0) for function in _NO_SLOPE),
        *(Sample(f, [_IMAGE], {"kernel": (2, 2)}) for f in pools),
        *(Sample(f, [_IMAGE, _FILTERS, (2,)]) for f in (F.convolution, F.deconvolution)),
        *(Sample(f, [(3, 4, 2)], {"signal_ndim": 1}) for f in (F.fft, F.ifft)),
        *(Sample(f, [_POSITIVE_DEFINITE]) for f in (F.batch_det, F.batch_inv, F.batch_logdet)),
        Sample(_cholesky_of_symmetric, [_POSITIVE_DEFINITE]),
        Sample(F.prelu, [_X, (3,)]),
        Sample(F.where, [_MASK, (2, 3), (2, 3)]),
        Sample(F.clip_by_value, [_X], {"min": -1, "max": 1}),
        Sample(F.dequantize_linear, [_X, (1, 3, 1), (1, 3, 1)], wrt=[0]),
        Sample(F.bool_fill, [(2, 3), _MASK]),
        # Products and convolutions.
        Sample(F.affine, [_X, (12, 2), (2,)]),
        Sample(F.batch_matmul, [_X, (2, 4, 2)]),
        Sample(F.dot, [_X, (4, 2)]),
        Sample(F.einsum, [_X, _X], {"equation": "bik,bjk->bij"}),
        Sample(F.fused_convolution, [_IMAGE, _FILTERS, (2,)]),
        Sample(F.depthwise_convolution, [_IMAGE, (2, 3, 3), (2,)]),
        Sample(F.depthwise_deconvolution, [_IMAGE, (2, 3, 3), (2,)]),
        Sample(F.deformable_convolution, [_IMAGE, _FILTERS, (2, 18, 4, 4)]),
        Sample(F.global_average_pooling, [_IMAGE]),
        Sample(F.max_pooling_backward, [(2, 3, 2), _X], {"kernel": (2,)}),
        # Sequences.
        Sample(F.scaled_dot_product_attention, [(1, *_X)] * 3, {"causal": True}),
        Sample(F.multi_head_attention, [_X, _X, _X], {"num_heads": 2, **projections}),
        Sample(F.rotary_embedding, [(1, *_X)]),
        Sample(F.rnn, [(3, 2, 2), (1, 1, 2, 3), (1, 3, 5)]),
        Sample(F.gru, [(3, 2, 2), (1, 1, 2, 3), (1, 3, 3, 5)]),
        Sample(F.lstm, [(3, 2, 2), (1, 1, 2, 3), (1, 1, 2, 3), (1, 4, 3, 5)]),
        Sample(F.pack_padded_sequence, [(3, 2, 2), [3, 1]]),
        Sample(F.pad_packed_sequence, [(4, 2), [2, 1, 1]]),
        Sample(F.stft, [(2, 10)], _WINDOWS),
        Sample(F.istft, [(2, 3, 6), (2, 3, 6)], _WINDOWS),
        # Normalisation and losses.
        Sample(F.batch_normalization, _STATISTICS, wrt=[0, 1, 2]),
        Sample(F.fused_batch_normalization, _STATISTICS, wrt=[0, 1, 2]),
        Sample(F.sync_batch_normalization, _STATISTICS, {"comm": alone}, wrt=[0, 1, 2]),
        Sample(F.group_normalization, [_X, _CHANNELS, _CHANNELS], {"num_groups": 3}),
        Sample(F.instance_normalization, [_X, _CHANNELS, _CHANNELS]),
        Sample(F.layer_normalization, [_X, (1, 3, 4), (1, 3, 4)]),
        Sample(F.tensor_normalization, [_X], {"axes": [1]}),
        Sample(F.mean_subtraction, [_X, (3, 4), [1]], wrt=[0]),
        Sample(F.clip_by_norm, [_X], {"clip_norm": 1.0}),
        Sample(F.weight_normalization, [_X, (2,)]),
        Sample(F.spectral_norm, [(3, 4), (3,)], {"itr": 12}, domain=_POSITIVE, wrt=[0], order=1),
        Sample(F.epsilon_insensitive_loss, [_X, _X], {"epsilon": 0.1}),
        Sample(F.softmax_cross_entropy, [(2, 3), _LABELS]),
        Sample(F.ctc_loss, [_X, [[1, 2], [3, 0]], [3, 2], [2, 1]]),
        Sample(F.categorical_cross_entropy, [(2, 3), _LABELS], domain=_POSITIVE),
        Sample(F.binary_cross_entropy, [_X, _X], domain=_POSITIVE),
        Sample(F.kl_multinomial, [_X, _X], domain=_POSITIVE),
        # Shapes and indices.
        Sample(F.reshape, [_X], {"shape": (6, 4)}),
        Sample(F.transpose, [_X], {"axes": (2, 0, 1)}),
        Sample(F.broadcast, [_CHANNELS], {"shape": _X}),
        Sample(F.broadcast_to, [_X, (4,)], wrt=[1]),
        Sample(F.tile, [_X], {"reps": (1, 2)}),
        Sample(F.pad, [_X], {"pad_width": (1, 2)}),
        Sample(F.meshgrid, [(2,), (3,)]),
        Sample(F.matrix_diag_part, [(2, 3, 3)]),
        Sample(F.embed, [_LABELS, (3, 4)]),
        Sample(F.gather, [_X, [1, 1, 0]]),
        Sample(F.gather_nd, [_X, _MASK]),
        Sample(F.scatter_nd, [(3,), _MASK], {"shape": (2, 2)}),
        Sample(F.scatter_add, [(2, 3), _MASK, (2, 3)]),
        Sample(F.bool_gather, [_X, _MASK]),
        Sample(F.bool_scatter, [(4, 2), _MASK]),
        Sample(F.top_k_data, [_X], {"k": 3}),
        Sample(F.random_choice, [(2, 3), _MASK], {"shape": [2]}),
        # Images.
        Sample(F.random_erase, [_IMAGE]),
        Sample(F.interpolate, [_IMAGE], {"scale": (2, 2)}),
        Sample(F.onnx_resize, [(4,)], {"scales": (2,), "mode": "linear"}),
        Sample(F.affine_grid, [(2, 2, 3)], {"size": (2, 3)}),
        Sample(F.warp_by_grid, [_IMAGE, (2, 3, 3, 2)], domain=(-1, 1)),
        Sample(F.warp_by_flow, [_IMAGE, _IMAGE]),
        Sample(F.patch_correlation, [_IMAGE, _IMAGE], {"patch": (2, 2), "shift": (1, 0)}),
        Sample(F.adaptive_separable_convolution, [_IMAGE, _FILTERS, _FILTERS]),
        Sample(F.roi_align, [_IMAGE, [[1, 0.3, 0.4, 2.5, 3.1]]], {"output_size": (2, 2)}, wrt=[0]),
        Sample(F.nms_detection2d, [(1, 4, 7)], domain=(0.5, 1), order=1),
    ]


def built_in_samples() -> list[tuple[str, Sample]]:
    """Each of F's operations by name, with its sample."""
    stated = {sample.function.__name__: sample for sample in _table()}
    operations = {*(f.__name__ for f in OPERATIONS.values()), *stated}
    return [
        (name, stated.get(member.__name__) or guess_sample(member))
        for name, member in sorted(vars(F).items())
        if callable(member) and getattr(member, "__name__", "") in operations
    ]
