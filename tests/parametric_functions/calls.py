"""A call of each layer. Run by a Python that has nnabla 1.39, this file writes nnabla.json."""

import importlib
import json
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("nnabla.json")


def values(*shape):
    return np.float32(np.random.RandomState(sum(shape)).standard_normal(shape))


IMAGES, STEPS, STATE = values(2, 4, 5, 6), values(3, 2, 4), values(2, 2, 2, 3)
AFFINE, CONVOLUTION = (STEPS, 5), (IMAGES, 6, (3, 2))
WINDOW = {"pad": (1, 0), "stride": (2, 1), "dilation": (1, 2)}
GROUPED = {**WINDOW, "group": 2}
STACKED = {"num_layers": 2, "bidirectional": True}
BLOCK = {"embed_dim": 4, "num_heads": 2, "dim_feedforward": 6, "dropout": 0.0}

CALLS = {
    "affine": ((STEPS, (3, 2)), {"base_axis": 2, "name": "outer/inner"}),
    "batch_normalization": ((IMAGES,), {"no_bias": True, "decay_rate": 0.6}),
    "binary_connect_affine": (AFFINE, {}),
    "binary_connect_convolution": (CONVOLUTION, WINDOW),
    "binary_weight_affine": (AFFINE, {"with_bias": False}),
    "binary_weight_convolution": (CONVOLUTION, WINDOW),
    "convolution": (CONVOLUTION, GROUPED),
    "deconvolution": (CONVOLUTION, GROUPED | {"output_padding": (1, 0)}),
    "deformable_convolution": ((*CONVOLUTION, values(2, 12, 5, 6)), {}),
    "depthwise_convolution": ((IMAGES, (3, 2)), WINDOW | {"multiplier": 2}),
    "depthwise_deconvolution": ((IMAGES, (3, 2)), WINDOW | {"divisor": 2}),
    "embed": ((np.array([[1, 4], [0, 1]]), 5, 3), {}),
    "fixed_point_quantized_affine": (AFFINE, {"n_w": 3, "delta_w": 0.1, "quantize_b": False}),
    "fixed_point_quantized_convolution": (CONVOLUTION, GROUPED | {"sign_w": False}),
    "fused_batch_normalization": ((IMAGES, IMAGES[::-1]), {}),
    "group_normalization": ((IMAGES, 2), {"no_scale": True}),
    "gru": ((STEPS, STATE), STACKED),
    "inq_affine": (AFFINE, {}),
    "inq_convolution": (CONVOLUTION, WINDOW),
    "instance_normalization": ((IMAGES,), {"channel_axis": 3}),
    "layer_normalization": ((IMAGES,), {"batch_axis": [0, 1], "eps": 0.1}),
    "lstm": ((STEPS, STATE, -STATE), STACKED),
    "lstm_cell": ((STEPS[0], STATE[0, 0], STATE[0, 1], 3), {}),
    "mean_subtraction": ((STEPS,), {}),
    "min_max_quantize": ((STEPS,), {"ql_max": 7}),
    "min_max_quantized_affine": (AFFINE, {"ql_max_w": 15}),
    "min_max_quantized_convolution": (CONVOLUTION, GROUPED | {"w_min_max": True}),
    "multi_head_attention": (
        (STEPS, values(5, 2, 3), values(5, 2, 6), 2),
        {"k_embed_dim": 8, "out_dim": 5, "add_attn_bias": True},
    ),
    "pow2_quantized_affine": (AFFINE, {"n_w": 3, "m_w": -1, "with_zero_w": True}),
    "pow2_quantized_convolution": (CONVOLUTION, GROUPED),
    "prelu": ((IMAGES,), {"shared": False}),
    "pruned_affine": (AFFINE, {"rate_w": 0.5}),
    "pruned_convolution": (CONVOLUTION, GROUPED | {"prune_b": False}),
    "rnn": ((STEPS, STATE), STACKED | {"nonlinearity": "relu"}),
    "spectral_norm": ((IMAGES,), {"dim": 1, "itr": 2}),
    "svd_affine": ((*AFFINE, 2), {}),
    "svd_convolution": ((*CONVOLUTION, 2), WINDOW),
    "transformer": ((STEPS, -STEPS), BLOCK | {"num_encoder_layers": 1, "num_decoder_layers": 1}),
    "transformer_decode": ((STEPS, values(5, 2, 4)), BLOCK),
    "transformer_encode": ((STEPS,), BLOCK | {"add_attn_bias": True}),
    "weight_normalization": ((IMAGES,), {"dim": 1}),
}


def build(nn, layer, **options):
    arguments, keywords = CALLS[layer]
    inputs = [
        nn.Variable.from_numpy_array(a) if isinstance(a, np.ndarray) else a for a in arguments
    ]
    layers = importlib.import_module(f"{nn.__name__}.parametric_functions")
    outputs = getattr(layers, layer)(*inputs, **keywords, **options)
    return list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]


def observe(nn, layer):
    """The new parameters, then the outputs: name, shape, need_grad and a weighted sum of each."""

    def row(name, x):
        return [name, list(x.shape), x.need_grad, round(float(np.sum(x.d * values(*x.shape))), 5)]

    nn.clear_parameters()
    nn.random.prng.seed(313)
    outputs = build(nn, layer)
    rows = [row(name, x) for name, x in nn.get_parameters(grad_only=False).items()]
    nn.forward_all(outputs)
    return rows + [row("output", y) for y in outputs]


if __name__ == "__main__":
    nnabla = importlib.import_module("nnabla")
    lines = (f'"{layer}": {json.dumps(observe(nnabla, layer))}' for layer in CALLS)
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
