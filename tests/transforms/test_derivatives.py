import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from tests.support.case import assert_close


def random(*shape):
    values = np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)
    return nn.Variable.from_numpy_array(values)


@pytest.mark.parametrize("eager", [False, True])
def test_jvp(context, eager):
    x, w, unrelated, dx, dw = (
        random(2, 3),
        random(3, 4),
        random(5),
        random(2, 3).d + 1,
        random(3, 4),
    )
    with nn.auto_forward(eager):
        results = nn.jvp([F.tanh(F.affine(x, w)), unrelated * 2, x], [x, w], [dx, dw])
    if not eager:
        nn.forward_all(results)
    assert_close(results[0].d, (dx @ w.d + x.d @ dw.d) / np.cosh(x.d @ w.d) ** 2)
    assert_close(results[1].d, np.zeros(5))
    assert_close(results[2].d, dx)


@pytest.mark.parametrize("width", [2, 5])
def test_jacobian_by_rows_and_by_columns(width):
    x, w = random(1, 3), random(3, width)
    (matrix,) = nn.jacobian(F.sin(F.affine(x, w)), x)
    matrix.forward()
    assert_close(matrix.d, (np.cos(x.d @ w.d) * w.d).T.reshape(1, width, 1, 3))


def test_hvp_agrees_with_the_jacobian_of_the_gradient():
    x, v = random(4), random(4).d[::-1]
    loss = F.sum(x**3) * F.sum(F.sin(x))
    results = [*nn.hvp(loss, x, v), *nn.jacobian(nn.grad(loss, x)[0], x)]
    nn.forward_all(results)
    cross = np.outer(3 * x.d**2, np.cos(x.d))
    diagonal = 6 * x.d * np.sin(x.d).sum() - np.sin(x.d) * (x.d**3).sum()
    hessian = cross + cross.T + np.diag(diagonal)
    assert_close(results[0].d, hessian @ v)
    assert_close(results[1].d, hessian)


def test_a_jvp_is_differentiable():
    def along(x, v):
        return nn.jvp(F.softmax(x * x), x, v)[0]

    assert nn.check_gradients(along, [random(2, 3).d, random(2, 3).d + 1], order=2).checked


def test_tangents_must_have_the_inputs_shapes():
    x = random(3)
    with pytest.raises(ValueError, match=r"tangents have shapes \[\(2,\)\]"):
        nn.jvp(x * x, x, np.ones(2))
