import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F

X = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
MASK = np.array([[True, False, True], [False, False, True]])
KEYS = [
    np.s_[1],
    np.s_[-1, -2, 0, 4],
    np.s_[...],
    (),
    np.s_[None, 1, ..., None, ::-2],
    np.s_[:, 5:, 3:0:-1],
    np.s_[:, -9::-1],
    np.s_[np.int32(1), np.array(2)],
    np.s_[[1, 0, -1]],
    np.s_[[]],
    np.s_[:, [0, 2]],
    np.s_[:, [[0], [2]], [1, 3, -1]],
    np.s_[:, [0, 2], :, [1, 4]],
    np.s_[0, :, [1, 3]],
    np.s_[:, 1, [1, 3], ::2],
    np.s_[:, [0, 1], None, [1, 2]],
    np.s_[:, [0, 1], ..., [1, 2], :],
    np.s_[None, ..., [4, 0]],
    np.s_[MASK],
    np.s_[MASK, 1:, 0],
    np.s_[:, [True, False, True], [0, 1]],
    np.s_[X > 100],
    np.s_[:, True],
    np.s_[False],
]


def variable(array, **options):
    return nn.Variable.from_numpy_array(array, **options)


def with_variables(key):
    """`key`, with Variables in place of its lists and arrays."""
    if isinstance(key, tuple):
        return tuple(map(with_variables, key))
    return variable(np.array(key)) if np.iterable(key) else key


@pytest.mark.parametrize("convert", [lambda key: key, with_variables], ids=["numpy", "variables"])
@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_reads_and_writes_as_numpy_does(key, convert):
    x = variable(X, need_grad=True)
    y = x[convert(key)]
    y.forward()
    np.testing.assert_array_equal(y.d, X[key], strict=True)
    y.backward()
    counts = np.zeros_like(X)
    np.add.at(counts, key, 1)
    np.testing.assert_array_equal(x.g, counts)

    values = -1 - np.arange(X[key].size, dtype=np.float32).reshape(X[key].shape)
    expected = X.copy()
    expected[key] = values
    x[convert(key)] = variable(values)
    x.forward()
    np.testing.assert_array_equal(x.d, expected)


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_ndarrays_are_read_and_written_at_once(key):
    array, expected = nn.NdArray.from_numpy_array(X), X.copy()
    np.testing.assert_array_equal(array[key].data, X[key], strict=True)
    array[key] = expected[key] = -3
    np.testing.assert_array_equal(array.data, expected, strict=True)


def test_assignment_has_gradients_of_any_order():
    def assigned(x, row, scalar):
        y = x * x
        y[1:, ::2] = row * row
        y[[0, 0], [1, 1]] = scalar
        return y * y

    rng = np.random.default_rng(0)
    report = nn.check_gradients(assigned, [rng.random(s) for s in [(3, 4), (2,), ()]], order=2)
    assert report.checked


def test_earlier_readers_keep_the_values_from_before_an_assignment():
    x = variable(np.ones(3, np.float32))
    before = x * 2
    x[0] = 5
    total = before + x
    total.forward()
    assert total.d.tolist() == [7, 3, 3]


def test_a_comparison_is_a_mask_and_other_floats_are_indices():
    x = variable(np.array([5, -1, 7], np.float32))
    y, z = x[x > 0], x[variable(np.array([1, 0, 1], np.float32))]
    x[x < 0] = 0
    nn.forward_all([x, y, z])
    assert (x.d.tolist(), y.d.tolist(), z.d.tolist()) == ([5, 0, 7], [5, 7], [-1, 5, -1])


def test_integers_stay_exact():
    array = nn.NdArray.from_numpy_array(np.array([16_777_217, 3], np.int32))
    array[1] = 16_777_219
    assert array.dtype == np.int32
    assert array[[1, 0]].data.tolist() == [16_777_219, 16_777_217]


def test_an_index_variable_is_read_and_checked_at_each_run():
    index = variable(np.array([0, 1]))
    y = variable(X)[0, 0, index, 0]
    index.d = np.array([3, -1])
    y.forward()
    assert y.d.tolist() == [15, 15]
    index.d = np.array([4, 0])
    with pytest.raises(ValueError, match="index 4 is out of range: expected -4 to 3"):
        y.forward()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (np.s_[2], "index 2 is out of range for axis 0"),
        (np.s_[:, [0, -4]], "index -4 is out of range for axis 1"),
        (np.s_[0, 0, 0, 0, 0], "too many indices"),
        (np.s_[..., 0, ...], "only one"),
        (np.s_[0.5], "must be an integer"),
        ("a", "must be an integer"),
        (np.s_[[0, 1], [0, 1, 2]], "do not broadcast"),
        (np.s_[MASK.T], "does not fit"),
    ],
)
def test_bad_keys(key, message):
    with pytest.raises(IndexError, match=message):
        variable(X)[key]


def test_values_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"shape \(2,\) to shape \(5,\)"):
        variable(X)[0, 0, 0] = np.ones(2)


def test_filling_in_place():
    x, array = variable(np.ones((2, 2)), need_grad=True), nn.NdArray((2, 2))
    y = x * 3
    assert y.masked_fill_(variable(np.array([1, 0])), -np.inf) is y
    y.forward()
    y.backward()
    assert (y.d.tolist(), x.g.tolist()) == ([[-np.inf, 3]] * 2, [[0, 3]] * 2)
    array.bool_fill(nn.NdArray.from_numpy_array(np.eye(2)), 4)
    assert array.data.tolist() == [[4, 0], [0, 4]]


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((2, 3), (3,)), ((3,), (2, 3, 4)), ((2, 1, 3), (2, 3, 4))]
)
def test_at_is_matmul_and_dot_is_dot(a, b):
    a, b = (np.random.default_rng(0).random(shape) for shape in (a, b))
    results = [variable(a) @ variable(b), a @ variable(b), F.dot(variable(a), variable(b))]
    nn.forward_all(results)
    for y, expected in zip(results, [a @ b, a @ b, np.dot(a, b)], strict=True):
        np.testing.assert_allclose(y.d, expected.astype(np.float32), rtol=1e-5, strict=True)


def test_bool_scatter_passes_a_gradient_to_integers():
    x = nn.Variable.from_numpy_array(np.int32([4, 5]), need_grad=True)
    y = F.bool_scatter(x, nn.Variable.from_numpy_array(np.array([True, False, True])))
    nn.compile(F.sum(y * np.float32([1, 2, 3])), backward=True)()
    assert x.g.tolist() == [1, 3]
