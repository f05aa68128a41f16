"""Bad arguments are refused when the graph is built, with the function's name and the cause."""

import re

import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F

V = nn.Variable
X, IMAGES = V((2, 3)), V((2, 4, 5, 5))

REFUSALS = [
    (F.add_n, [], "at least one input"),
    (F.add_n, [X, V((4,))], "do not broadcast"),
    (F.bit_shift, [X, X, "UP"], "'LEFT' or 'RIGHT', got 'UP'"),
    (F.prelu, [X, V((2,))], "expected () or (3,)"),
    (F.crelu, [X, 2], "axis 2 does not exist"),
    (F.arange, [0, 1, 0], "a step other than 0"),
    (F.linspace, [0, 1, -1], "num must not be negative"),
    (F.sigmoid_cross_entropy, [V((2, 1)), X], "target has shape (2, 3), expected (2, 1)"),
    (F.categorical_cross_entropy, [X, X], "expected (2, 1)"),
    (F.kl_multinomial, [X, V((2, 1))], "one shape"),
    (F.top_n_error, [X, V((2, 1)), None, 0], "n must be at least 1"),
    (F.assign, [X, V((3,))], "src has shape (3,)"),
    (F.reduce, [X, "prod"], "'sum' or 'mean'"),
    (F.norm, [X, 0], "p must be positive"),
    (F.clip_by_norm, [X, 0], "clip_norm must be positive"),
    (F.cumsum, [V(())], "axis 0 does not exist"),
    (F.group_normalization, [IMAGES, None, None, 3], "does not divide the 4 channels"),
    (F.group_normalization, [IMAGES, V((4,)), None, 2], "beta of shape (4,)"),
    (F.instance_normalization, [IMAGES, None, None, 0], "is also a batch_axis"),
    (F.fused_batch_normalization, [X, None, None, None, None, V((3,))], "z has shape (3,)"),
    (F.mean_subtraction, [X, V((2,)), V((1,))], "expected (3,) and (1,)"),
    (F.spectral_norm, [X, V((3,))], "u has shape (3,), expected (2,)"),
    (F.fixed_point_quantize, [X, True, 1], "n must be from 2 to 64"),
    (F.fixed_point_quantize, [X, True, 8, 0], "delta must be positive"),
    (F.pow2_quantize, [X, True, True, 2], "n must be from 3 to 64"),
    (F.quantize_linear, [X, X, X, "UP"], "round_mode must be one of"),
    (F.quantize_linear, [X, X, X, "HALF_TO_EVEN", False, np.float32], "an integer type"),
    (F.prune, [X, 1.5], "between 0 and 1"),
    (F.inq_affine, [X, V((3, 2)), X], "indicator_fixedweights has shape (2, 3)"),
    (F.max_pooling, [IMAGES, (6, 6), (1, 1)], "larger than the padded x"),
    (F.convolution, [IMAGES, V((1, 4, 7, 7)), None, 1, None, 2], "larger than the padded x"),
    (F.unpooling, [IMAGES, 2], "must list the factors"),
    (F.patch_correlation, [IMAGES, X], "one shape of 4 axes"),
    (F.patch_correlation, [IMAGES, IMAGES, 1, 0, 1, 1, (1, 2, 3)], "1, 2 or 4 entries"),
    (F.adaptive_separable_convolution, [IMAGES, V((2, 2, 3, 3)), IMAGES], "do not fit"),
    (F.rand, [1, 0], "in order"),
    (F.randint, [2, 2], "low < high"),
    (F.rand_gamma, [0], "k must be positive"),
    (F.rand_binomial, [3, 2], "p from 0 to 1"),
    (F.random_choice, [X, X, (4,), False], "4 of 3 elements"),
    (F.random_crop, [X, (4,)], "does not fit"),
    (F.random_shift, [X, (1,), "wrap"], "border_mode must be one of"),
    (F.random_erase, [X], "three axes"),
    (F.image_augmentation, [IMAGES, (3, 5, 5)], "only in height and width"),
    (F.image_augmentation, [IMAGES, None, (0, 0), 0], "contrast above 0"),
]


@pytest.mark.parametrize(("function", "arguments", "cause"), REFUSALS)
def test_refusal(function, arguments, cause):
    with pytest.raises(ValueError, match=f"^{function.__name__}: .*{re.escape(cause)}"):
        function(*arguments)


@pytest.mark.parametrize("function", [F.concatenate, F.stack, F.add_n, F.sum, F.relu])
def test_a_list_of_variables_is_not_taken_for_a_constant(function):
    with pytest.raises(TypeError, match="got a list of them"):
        function([X, X])


@pytest.mark.parametrize(("function", "name"), [(F.randn, "mu"), (F.rand, "low")])
def test_a_shape_in_the_place_of_a_number(function, name):
    with pytest.raises(TypeError, match=f"{name} must be a number"):
        function((4, 3))
