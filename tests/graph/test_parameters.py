"""Naming, sharing and initialising parameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnlayers as nn
import nnlayers.parametric_functions as PF
from nnlayers.parameter import get_parameter, get_parameter_or_create, pop_parameter, set_parameter
from tests.support.variables import leaf, run

X = (2, 3, 4, 4)


def test_names_are_relative_and_depth_first_in_creation_order():
    x = nn.Variable(X)
    with nn.parameter_scope("net"):
        PF.affine(x, 2, name="z")
    PF.affine(x, 2, with_bias=False)
    with nn.parameter_scope("net/a"):
        PF.batch_normalization(x)
        assert list(nn.get_parameters()) == ["bn/beta", "bn/gamma"]
    assert " ".join(nn.get_parameters(grad_only=False)) == (
        "net/z/affine/W net/z/affine/b net/a/bn/beta net/a/bn/gamma net/a/bn/mean net/a/bn/var "
        "affine/W"
    )


def test_a_repeated_name_shares_weights_or_raises():
    x = nn.Variable(X)
    assert PF.affine(x, 2).parent.inputs[1] is PF.affine(x, 2).parent.inputs[1]
    with pytest.raises(ValueError, match=r"'W' already has shape \(48, 2\)"):
        PF.affine(x, 3)


def test_fix_parameters_affects_one_use():
    x = leaf([[1, 2]], need_grad=False)
    run(PF.affine(x, 1, fix_parameters=True) * 100 + PF.affine(x, 1))
    assert_array_equal(nn.get_parameters()["affine/W"].g, [[1], [2]])


def test_get_set_pop_and_clear():
    w = leaf([1])
    set_parameter("a/b/w", w)
    set_parameter("other", leaf([2]))
    with nn.parameter_scope("a"):
        assert get_parameter("b/w") is get_parameter_or_create("b/w", (1,)) is w
        assert get_parameter("b") is get_parameter("missing/w") is None
        nn.clear_parameters()
    assert list(nn.get_parameters()) == ["other"]
    assert pop_parameter("other").d == 2
    assert pop_parameter("other") is None


def test_an_array_gives_a_parameter_its_shape():
    assert_array_equal(get_parameter_or_create("p", initializer=np.eye(2, 3)).d, np.eye(2, 3))
    with pytest.raises(ValueError, match="no shape is given"):
        get_parameter_or_create("q", initializer=np.ones)


def test_a_parameter_has_the_last_part_of_its_name():
    assert get_parameter_or_create("a/b", (2,)).name == "b"
    assert PF.affine(nn.Variable(X), 1, fix_parameters=True).parent.inputs[1].name == "W"


def test_a_scope_of_ones_own():
    own = {}
    with nn.parameter_scope("", own):
        PF.affine(nn.Variable(X), 1)
    assert not nn.get_parameters()
    assert list(nn.get_parameters(own)) == ["affine/W", "affine/b"]


def test_initial_weights_are_nnablas():
    nn.seed(313)
    np.random.seed(1)
    PF.convolution(nn.Variable(X), 5, (3, 3))
    limit = np.sqrt(6 / (9 * (3 + 5)))
    expected = np.random.RandomState(313).uniform(-limit, limit, (5, 3, 3, 3))
    assert_allclose(get_parameter("conv/W").d, expected, rtol=1e-6)
    assert not get_parameter("conv/b").d.any()
