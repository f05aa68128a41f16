import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F

VALUES = np.random.default_rng(0).normal(size=(2, 1, 3, 4)).astype(np.float32)
both = pytest.mark.parametrize("kind", [nn.Variable, nn.NdArray])


def computed(y):
    if isinstance(y, nn.Variable):
        y.forward()
    return np.asarray(y)


@both
def test_methods_agree_with_numpy(kind):
    def calls(x):
        yield from (x.sum(), x.sum((0, -1), keepdims=True), x.mean(2), x.max(), x.min(-1))
        yield from (x.argmax(), x.argmax(2), x.argmin(-1, keepdims=True), x.astype(np.int32))
        yield from (x.T, x.transpose(), x.transpose(2, 0, 1, 3), x.transpose((3, 0, 1, 2)))
        yield from (x.reshape(6, 4), x.reshape(-1), x.reshape((4, -1)), x.reshape(2, 3, 4))
        yield from (x.swapaxes(0, -1), x.squeeze(), x.squeeze(1), x.flatten(), x.sum().flatten())

    for have, want in zip(calls(kind.from_numpy_array(VALUES)), calls(VALUES), strict=True):
        assert (type(have), have.shape, have.dtype) == (kind, want.shape, want.dtype)
        np.testing.assert_allclose(computed(have), want, rtol=1e-5)


@both
def test_methods_from_pytorch(kind):
    x = kind.from_numpy_array(VALUES)
    assert (x.unsqueeze(0).shape, x.unsqueeze(-1).shape) == ((1, 2, 1, 3, 4), (2, 1, 3, 4, 1))
    assert (x.flatten(1).shape, x.flatten(0, 2).shape) == ((2, 12), (6, 4))
    np.testing.assert_array_equal(computed(x.detach()), VALUES)


def test_detach_and_argmax_pass_no_gradient():
    x = nn.Variable.from_numpy_array(np.float32([1, 3]), need_grad=True)
    assert not x.detach().need_grad and x.need_grad
    y = (x * x.detach()).sum() + x.argmax()
    y.forward()
    y.backward()
    assert x.g.tolist() == [1, 3]


@both
def test_numpys_functions_give_numpys_arrays(kind):
    def calls(x):
        yield from (f(x) for f in (np.sum, np.mean, np.max, np.amax, np.min, np.amin, np.ptp))
        yield from (f(x) for f in (np.argmax, np.argmin, np.transpose, np.squeeze, np.std))
        yield from (np.sum(a=x, axis=0, dtype=float), np.reshape(x, (6, 4)), np.nanmean(x))
        yield from (np.swapaxes(x, 0, 2), np.moveaxis(x, 0, 2), np.rollaxis(x, 2))
        yield from (np.concatenate([x, VALUES]), np.where(VALUES > 0, x, 0), np.average(x))

    for have, want in zip(calls(kind.from_numpy_array(VALUES)), calls(VALUES), strict=True):
        assert type(have) is type(want)
        np.testing.assert_array_equal(have, want)


def test_numpy_reads_a_shape_without_values():
    x = nn.Variable((2, 3))
    x.data._storage.clear("no values")
    assert (np.shape(x), np.ndim(x), np.size(x)) == ((2, 3), 2, 6)


def test_reshape_keeps_nnablas_unlink():
    x = nn.Variable((2, 6)) + 1
    unlinked = x.reshape((3, 4), True), x.reshape([3, 4], 1), x.reshape(shape=(3, 4), unlink=True)
    linked = x.reshape((3, 4), False), x.reshape(3, 4), x.reshape(12, 1).reshape(3, 4)
    assert all(y.shape == (3, 4) and y.parent is None for y in unlinked)
    assert all(y.shape == (3, 4) and y.parent is not None for y in linked)


@both
def test_numbers(kind):
    x = kind.from_numpy_array(np.float32([[2.5]]))
    assert (x.item(), float(x), int(x)) == (2.5, 2.5, 2)
    assert kind.from_numpy_array(np.int64(2**60 + 1)).item() == 2**60 + 1
    with pytest.raises(ValueError, match=r"one element .* shape \(2,\)"):
        float(kind((2,)))
    with pytest.raises(TypeError):  # It would be frozen at its present value.
        F.leaky_relu(kind((2,)), x)


def test_a_result_is_a_number_once_it_has_run():
    y = (nn.Variable((2,)) + 1).sum()
    with pytest.raises(RuntimeError, match="no value yet"):
        float(y)
    y.forward()
    assert float(y) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.transpose(1, 2), r"swapaxes\(1, 2\)"),
        (lambda x: x.squeeze(0), "does not have size 1"),
        (lambda x: x.unsqueeze(5), "axis 5 does not exist"),
        (lambda x: x.flatten(2, 1), "comes after"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(nn.Variable(VALUES.shape))


def test_einsum_takes_its_equation_first():
    a, b = VALUES[0, 0], VALUES[1, 0].T
    np.testing.assert_allclose(computed(F.einsum("ij,jk", a, b)), a @ b, rtol=1e-5)
    with pytest.raises(TypeError, match="two equations"):
        F.einsum("ij,jk", a, b, equation="ij,jk")
