import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S


def test_the_table():
    h = PF.convolution(nn.Variable((2, 3, 8, 8)), 4, (3, 3), with_bias=False, name="c")
    y = PF.affine(F.reshape(F.relu(h), (2, -1)), 10, name="fc")
    assert str(nn.summary(y)).splitlines() == [
        "Function     Scope      Output        Parameters   FLOPs",
        "--------------------------------------------------------",
        f"Convolution  c/conv     (2, 4, 6, 6)         108  {2 * 288 * 27:,}",
        "ReLU                    (2, 4, 6, 6)                 288",
        "Reshape                 (2, 144)                       0",
        f"Affine       fc/affine  (2, 10)            1,450   {2 * 20 * 144 + 20:,}",
        "--------------------------------------------------------",
        "Total                                      1,558  21,620",
        "Trainable                                  1,558",
    ]


def test_shared_parameters_count_once_and_statistics_are_not_trainable():
    h = PF.affine(PF.affine(nn.Variable((2, 3)), 3), 3)
    y = PF.batch_normalization(h)
    summary = nn.summary([y, h])
    assert [layer.parameters for layer in summary] == [12, 0, 12]
    assert (summary.parameters, summary.trainable) == (24, 18)
    assert not nn.get_parameters(grad_only=False)["bn/mean"].d.any()


def test_products_inside_a_composition_count():
    q = nn.Variable((1, 2, 64, 32))
    products = 2 * (2 * 2 * 64 * 64 * 32)
    assert products < nn.summary(F.scaled_dot_product_attention(q, q, q)).flops < 1.1 * products
    with pytest.raises(TypeError, match="must be a Variable or a list"):
        nn.summary({"q": q})


def test_reprs():
    y = F.leaky_relu(PF.affine(nn.Variable((2, 3)), 4), 0.5)
    assert repr(y.parent.function).startswith("LeakyReLU(alpha=0.5")
    solver = S.Sgd(0.1)
    assert repr(nn.compile(y)) == "<Step: forward, outputs (2, 4)>"
    assert f"forward and backward with {solver!r}" in repr(nn.compile(y, solver=solver))
