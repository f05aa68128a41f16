"""Reading, writing and sharing the values of Variables and NdArrays."""

import copy
import ctypes
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
from tests.support.variables import computed, leaf, run


def test_views_are_writable():
    x = nn.Variable((2,))
    x.d[0] = 5
    x.d += 1
    x.g[1] = 3
    assert_array_equal(x.d, [6, 1])
    assert_array_equal(x.g, [0, 3])


def test_forward_overwrites_a_held_view():
    x = leaf([1, 2])
    y = x * 2
    view, source = computed(y), x.d
    for value in range(5):
        source[...] = value
        y.forward()
        assert_array_equal(view, [2 * value] * 2)


def test_assigning_an_array_copies_broadcasts_and_adopts_its_dtype():
    x, values = nn.Variable((2, 2)), np.array([1, 2], np.int16)
    x.d = values
    values[0] = 9
    assert x.d.dtype == np.int16
    assert_array_equal(x.d, [[1, 2], [1, 2]])


def test_assigning_a_number_or_into_the_view_keeps_the_dtype():
    x = nn.Variable((2,))
    x.d = np.float64(3)
    x.d[...] = np.array([1, 2])
    assert x.d.dtype == np.float32
    x.d = np.array([4, 5], np.int32)
    x.d = 1.7
    assert x.d.dtype == np.int32
    assert_array_equal(x.d, [1, 1])


@pytest.mark.parametrize("values", [np.zeros(3), np.zeros((2, 2))])
def test_assigning_another_shape_changes_nothing(values):
    x = leaf([1, 2])
    with pytest.raises(ValueError, match=r"shape \(.*\) to shape \(2,\)"):
        x.d = values
    assert_array_equal(x.d, [1, 2])


@pytest.mark.parametrize("values", ["text", None, np.array([1j])])
def test_values_must_be_real(values):
    with pytest.raises(TypeError, match="real numbers"):
        nn.Variable((1,)).d = values


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int64, np.float16, np.float64, ">f4"])
def test_functions_compute_float32_and_leave_the_input(dtype, context):
    values = np.array([1, 0], dtype)
    x = nn.Variable.from_numpy_array(values)
    values[1] = 1
    y = computed(x * 0.5)
    assert y.dtype == np.float32
    assert x.d.dtype == values.dtype.newbyteorder("=")
    assert_array_equal(y, [0.5, 0])


def test_a_leaf_may_change_its_dtype_between_runs(context):
    x = nn.Variable((2,))
    y = x * 0.5
    for dtype in (np.float32, np.uint8, np.float32, np.float32, np.float64):
        x.d = np.array([2, 3], dtype)
        assert_array_equal(computed(y), [1, 1.5])


def test_assigning_data_shares_it_even_after_a_run():
    a, b = leaf([1, 2]), leaf([0, 0])
    y = b + 1
    y.forward()
    b.data = a.data
    a.d[0] = 7
    assert_array_equal(computed(y), [8, 3])
    with pytest.raises(ValueError, match="shape"):
        b.data = nn.NdArray((3,))
    with pytest.raises(TypeError, match=r"assign to \.d"):
        b.data = np.zeros(2)


@pytest.mark.parametrize("unlink", [False, True])
def test_reshape_shares_before_forward(unlink):
    x = leaf([1, 2, 3, 4])
    y = x.reshape((2, -1), unlink=unlink)
    x.d[3] = 9
    assert_array_equal(y.d, [[1, 2], [3, 9]])
    assert (y.parent is None) == unlink


def test_inplace_is_ignored():
    x = leaf([-1, 2])
    assert_array_equal(computed(F.add2(F.relu(x, inplace=True), x, inplace=True)), [-1, 4])
    assert_array_equal(x.d, [-1, 2])


def test_float_sizes_truncate():
    x = nn.Variable((2.9, 6 / 2))
    assert x.shape == (2, 3)
    assert x.reshape((6 / 1, 1.0)).shape == (6, 1)
    assert PF.affine(x, 5 / 2).shape == (2, 2)


def test_augmented_assignment_rebinds_a_variable_and_mutates_an_array():
    image = original = leaf([255.0])
    image /= 255.0
    image.d = 9
    assert_allclose(computed(image), [1])
    assert original.d == 255
    array = same = nn.NdArray.from_numpy_array(np.array([8.0]))
    array /= 2
    array -= 1
    array **= 2
    array *= array
    array += 1
    assert array is same
    assert same.data == 82


@pytest.mark.parametrize(
    "expression",
    [
        "x+2",
        "2+x",
        "x-2",
        "2-x",
        "x*2",
        "2*x",
        "x/2",
        "2/x",
        "x**2",
        "2**x",
        "-x",
        "+x",
        "abs(-x)",
        "x+w",
        "x-w",
        "x*w",
        "x/w",
        "x**w",
        "a+x",
        "a-x",
        "a*x",
        "a/x",
        "x-a",
        "np.float32(2)*x",
        "np.int64(2)-x",
        "x<2",
        "x>=w",
        "a<x",
        "2<=x",
    ],
)
def test_operators_follow_numpy(expression):
    x, w = np.array([[1, 2], [3, 4]], np.float32), np.array([2, 3], np.float32)
    expected = eval(expression, {"x": x, "w": w, "a": w, "np": np})
    y = eval(expression, {"x": leaf(x), "w": leaf(w), "a": w, "np": np})
    assert_allclose(computed(y), expected, rtol=1e-6)


def test_variables_hash_by_identity_and_have_no_length():
    x, y = leaf([1]), leaf([1])
    assert len({x, y, x}) == 2
    with pytest.raises(TypeError):
        len(x)


def test_arrays_are_computed_at_once():
    y = F.relu(nn.NdArray.from_numpy_array(np.array([-1.0, 2.0])) * 2)
    assert isinstance(y, nn.NdArray)
    assert_array_equal(y.data, [0, 4])


def test_a_large_index_stays_exact(context):
    size = 2**24 + 2
    table, index = nn.Variable((size, 1)), nn.Variable((1,))
    table.d[-1] = 7
    index.d = np.array([size - 1])
    assert computed(F.embed(index, table)) == 7


@pytest.mark.parametrize("view", [np.transpose, np.flip, lambda a: np.broadcast_to(a[0], (3, 3))])
def test_strided_arrays_act_as_their_copies(view, context):
    values = view(np.arange(9, dtype=np.float32).reshape(3, 3))
    x = nn.Variable.from_numpy_array(values)
    assert_array_equal(computed(F.affine(x, x)), values @ values)


def test_host_writes_reach_every_replay(context):
    x = leaf([0, 0])
    y = x + 1
    for step in range(4):
        x.d[0] = step
        assert_array_equal(computed(y), [step + 1, 1])
    x.data.fill(5)
    x.d[0] = 1
    assert_array_equal(computed(y), [2, 6])
    x.data.zero()
    x.d = 3
    assert_array_equal(computed(y), [4, 4])
    x.data.fill(2)
    assert_array_equal(computed(y), [3, 3])


@pytest.mark.parametrize("value", [0, 5])
def test_a_gradient_written_after_a_fill_is_added_to(value, context):
    x = leaf([0, 0])
    y = x * 3
    for step in range(4):
        x.grad.fill(value)
        x.g[0] = step
        y.forward(clear_no_need_grad=True)
        y.backward(clear_buffer=True)
        assert_array_equal(x.g, [step + 3, value + 3])


def test_array_basics():
    array = nn.NdArray(2, 3)
    assert (array.shape, array.strides, array.size_from_axis(1)) == ((2, 3), [3, 1], 3)
    array.fill(2.5)
    assert array.cast(np.int32).dtype == array.dtype == np.int32
    array.view((6,)).data[5] = 1
    assert_array_equal(array.data, [[2, 2, 2], [2, 2, 1]])
    assert not array.get_data("r").flags.writeable
    assert array.get_data("r", np.float64).dtype == np.float64
    assert array.dtype == np.int32


def test_zeroing_and_clearing_are_reported():
    array = nn.NdArray((2,))
    array.fill(1)
    assert not array.clear_called
    before = array.modification_count
    array.zero()
    assert array.zeroing
    assert array.modification_count > before
    array.clear()
    assert array.clear_called
    assert_array_equal(array.data, [0, 0])
    assert not (array.zeroing or array.clear_called)


def test_copy_from_copies(context):
    source = nn.NdArray.from_numpy_array(np.array([1.0, 2.0])) + 1
    target = nn.NdArray((2,)).copy_from(source)
    source.zero()
    assert_array_equal(target.data, [2, 3])


def test_narrow_shares_rows(context):
    whole = nn.NdArray.from_numpy_array(np.arange(6, dtype=np.float32).reshape(3, 2))
    part, x = whole.narrow(0, 1, 2), nn.Variable((2, 2))
    x.data = part
    y = x * 2
    for step in range(3):
        whole.data[2] = step
        assert_array_equal(computed(y), [[4, 6], [2 * step] * 2])
    part.data[0] = 9
    part += 1
    assert_array_equal(whole.data, [[0, 1], [10, 10], [3, 3]])
    part.zero()
    assert_array_equal((whole + 1).data, [[1, 2], [1, 1], [1, 1]])
    with pytest.raises(ValueError, match="narrow"):
        F.assign(part, part + 1)
    assert_array_equal(part.data, np.zeros((2, 2)))


@pytest.mark.parametrize("arguments", [(1, 0, 1), (0, 2, 2), (0, -4, 1), (0, 1, -1)])
def test_narrow_checks_its_range(arguments):
    with pytest.raises(ValueError, match="narrow"):
        nn.NdArray((3, 2)).narrow(*arguments)


@pytest.mark.parametrize("write_only", [False, True])
def test_data_ptr_points_at_the_values(write_only):
    array = nn.NdArray.from_numpy_array(np.array([1.5]))
    cell = ctypes.c_float.from_address(array.data_ptr(np.float32, write_only=write_only))
    assert write_only or cell.value == 1.5
    cell.value = 4
    assert array.data == 4


def test_reset_shape():
    x = leaf([1, 2, 3, 4])
    run(x * 3)
    x.reset_shape((2, 2))
    assert_array_equal(x.d + x.g, [[4, 5], [6, 7]])
    with pytest.raises(ValueError, match="force"):
        x.reset_shape((3,))
    x.reset_shape((3,), force=True)
    assert x.d.shape == x.g.shape == (3,)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_leaves_are_copied_without_their_graphs(duplicate, context):
    w = leaf([1, 2])
    loss = F.sum(w * F.sin(w))
    nn.compile(loss, backward=True)()
    other, twin = duplicate([w, w.get_unlinked_variable()])
    assert_array_equal([other.d, other.g], [w.d, w.g])
    assert other.need_grad and not other.function_references
    twin.d = 5
    assert_array_equal([computed(other * 2), w.d], [[10, 10], [1, 2]])
    with pytest.raises(TypeError, match="only a leaf"):
        duplicate(loss)
