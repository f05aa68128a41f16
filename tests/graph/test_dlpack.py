"""Sharing memory with NumPy, CuPy, PyTorch and JAX. Tests skip where their library is missing."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.solvers as S
from nnlayers.graph import dlpack


def host_address(array):
    return array.get_data("r").ctypes.data


def trained_once(w):
    """Takes 1 from every element of `w`, in place."""
    solver = S.Sgd(1.0)
    solver.set_parameters({"w": w})
    nn.compile(F.sum(w), solver=solver)()


@pytest.mark.parametrize("convert", [np.asarray, np.from_dlpack])
def test_numpy_sees_later_results(convert):
    x = nn.Variable.from_numpy_array(np.float32([[1, 2]]))
    y = x * 2
    y.forward()
    seen = convert(y)
    x.d += 1
    y.forward()
    assert seen.tolist() == convert(y.data).tolist() == [[4, 6]]


def test_numpy_copies_only_when_asked():
    a = nn.NdArray.from_numpy_array(np.float32([1, 2]))
    assert not np.shares_memory(np.array(a), a.data)
    assert np.asarray(a, np.float64).dtype == np.float64 and a.dtype == np.float32
    with pytest.raises(ValueError, match="avoid copy"):
        np.asarray(a, np.float64, copy=False)
    assert isinstance(np.ones(2) + nn.Variable((2,)), nn.Variable)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int64, bool])
def test_round_trip(dtype, shape):
    first = nn.NdArray.from_numpy_array(np.ones(shape, dtype))
    second = nn.from_dlpack(first)
    assert (second.shape, second.dtype) == (shape, dtype) and (second.data == 1).all()
    assert host_address(second) == host_address(first) or not first.size
    assert not np.shares_memory(nn.from_dlpack(first, copy=True).data, first.data)


def test_kernels_follow_the_owners_writes_at_any_alignment(context):
    values = np.zeros(1030, np.float32)[1:1025]
    y = F.sum(nn.Variable.from_dlpack(values) * 2)
    step = nn.compile(y)
    for value in (1, 2, 3):
        values[...] = value
        step()
        assert y.d == 2048 * value


def test_an_update_reaches_the_owner_unless_its_array_is_read_only():
    values = np.float32([1, 2])
    trained_once(nn.Variable.from_dlpack(values, need_grad=True))
    assert values.tolist() == [0, 1]
    values.flags.writeable = False
    w = nn.Variable.from_dlpack(values, need_grad=True)
    assert host_address(w.data) == values.ctypes.data
    trained_once(w)
    assert values.tolist() == [0, 1] and w.d.tolist() == [-1, 0]


def run(y, compiled):
    nn.compile(y)() if compiled else y.forward()
    return y.d.tolist()


def twice_from_numpy(values):
    return nn.Variable.from_dlpack(values), nn.Variable.from_dlpack(values)


def from_a_variable(values):
    x = nn.Variable.from_numpy_array(values)
    return x, nn.Variable.from_dlpack(x)


def from_a_view(values):
    y = nn.Variable.from_numpy_array(values)
    return nn.Variable.from_dlpack(y.d), y


def narrowed(values):
    x = nn.Variable.from_numpy_array(values)
    return x, nn.Variable(x.shape).apply(data=x.data.narrow(0, 0, len(values)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("pair", [twice_from_numpy, from_a_variable, from_a_view, narrowed])
def test_two_variables_on_one_memory_act_as_one(pair, compiled, context):
    expected = np.arange(9, dtype=np.float32).reshape(3, 3)
    x, y = pair(expected.copy())
    result = F.assign(x, F.transpose(y, (1, 0)) * 2) + y
    for _ in range(3):
        expected = expected.T * 2
        assert run(result, compiled) == (2 * expected).tolist()
        assert y.data.get_data("r").tolist() == expected.tolist()


@pytest.mark.parametrize("compiled", [False, True])
def test_arrays_that_overlap_in_part_are_written_in_turn(compiled, context):
    values = np.arange(6, dtype=np.float32)
    a, b = nn.Variable.from_dlpack(values[:4]), nn.Variable.from_dlpack(values[2:])
    y, expected = F.assign(a, b * 2) + F.assign(b, a + 1), values.copy()
    for _ in range(3):
        run(y, compiled)
        expected[:4] = expected[2:] * 2
        expected[2:] = expected[:4] + 1
        assert values.tolist() == expected.tolist()


def test_a_gradient_sees_shared_memory_as_it_was_before_a_write():
    x, y = twice_from_numpy(np.float32([2]))
    w = nn.Variable.from_numpy_array(np.float32([1]), need_grad=True)
    loss = y * w + F.assign(x, x * 15) + y * w
    for _ in range(3):
        x.d = 2
        w.grad.zero()
        loss.forward(clear_no_need_grad=True)
        loss.backward(clear_buffer=True)
        assert w.g == 2 + 30


def test_memory_that_is_written_cannot_also_be_read_as_another_type():
    values = np.zeros(4, np.float32)
    x, bits = nn.Variable.from_dlpack(values), nn.Variable.from_dlpack(values.view(np.int32))
    assert run(x + bits, False) == [0] * 4
    with pytest.raises(ValueError, match=r"other elements, of int32.*copy=True"):
        F.assign(x, bits + 1).forward()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_an_update_reaches_the_owner_in_its_own_type(dtype, context):
    values = np.array([1, 2], dtype)
    w = nn.Variable.from_dlpack(values, need_grad=True)
    for _ in range(2):
        trained_once(w)
    assert values.tolist() == w.d.tolist() == [-1, 0]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_view_of_a_float64_weight_stays_live(compiled):
    w = nn.Variable((1,), need_grad=True)
    solver, loss = S.Sgd(1.0), F.sum(w)
    solver.set_parameters({"w": w})
    step = nn.compile(loss, solver=solver)
    for holds_view in (False, True, False):
        w.d = np.float64([1])
        view = w.d[:1] if holds_view else None
        for _ in range(2):
            w.g = 1
            step() if compiled else solver.update()
        assert w.d == -1 and w.dtype == (np.float64 if holds_view else np.float32)
        assert view is None or view[0] == -1
        del view


def test_fill_and_zero_reach_views_and_owners():
    values = np.float32([1, 2])
    own = nn.NdArray.from_numpy_array(values)
    for array, view in ((own, own.data), (nn.from_dlpack(values), values)):
        array.fill(3)
        assert view.tolist() == [3, 3]
        array.zero()
        assert view.tolist() == [0, 0] and array.zeroing
        view[0] = 5
        assert not array.zeroing and (array + 1).data.tolist() == [6, 1]


def test_a_write_through_an_old_view_of_a_zeroed_gradient_is_added_to():
    w = nn.Variable((1,), need_grad=True)
    view, y = w.g, w * 2
    y.forward()
    w.grad.zero()
    view[0] = 5
    y.backward()
    assert view[0] == 7


@pytest.mark.parametrize("copy", [None, False, True])
def test_a_capsule_says_whether_it_is_a_copy(copy):
    capsule = nn.NdArray((2,)).__dlpack__(max_version=(1, 0), copy=copy)
    assert dlpack._header(capsule)[1].flags == (2 if copy else 0)


def test_other_layouts_are_copied_or_refused():
    values = np.arange(6.0).reshape(2, 3).T[::-1]
    assert (nn.from_dlpack(values).data == values).all()
    with pytest.raises(BufferError, match="copy=False needs an array in C order"):
        nn.from_dlpack(values, copy=False)
    with pytest.raises(TypeError, match="list has no __dlpack__"):
        nn.from_dlpack([1.0])
    with pytest.raises(TypeError, match="must be real numbers"):
        nn.from_dlpack(np.zeros(2, complex))


def test_the_owner_lives_as_long_as_the_borrower():
    values = np.ones(3)
    owner, borrowed = weakref.ref(values), nn.from_dlpack(values)
    del values
    gc.collect()
    assert owner() is not None and borrowed.data.sum() == 3
    del borrowed
    assert owner() is None


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch(device, dtype):
    torch = pytest.importorskip("torch")
    theirs = torch.ones((2, 3), dtype=getattr(torch, dtype), device=device)
    x = nn.Variable.from_dlpack(theirs)
    assert x.dtype.name == dtype and torch.from_dlpack(x).data_ptr() == theirs.data_ptr()
    y = x * 2
    for value in (2, 3):
        theirs.fill_(value)
        y.forward()
        result = torch.from_dlpack(y)
        assert result.device == theirs.device and result.tolist() == [[2 * value] * 3] * 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(device, dtype, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    theirs = jax.numpy.ones((2, 3), dtype, device=jax.devices(device)[0])
    w = nn.Variable.from_dlpack(theirs, need_grad=True, copy=False)
    trained_once(w)
    result = jax.numpy.from_dlpack(w)
    assert result.device == theirs.device
    assert result.unsafe_buffer_pointer() == w.data.data_ptr(w.dtype)
    assert theirs.tolist() == [[1] * 3] * 2 and result.tolist() == [[0] * 3] * 2


def test_cupy(gpu):
    cupy = pytest.importorskip("cupy")
    theirs = cupy.arange(1024, dtype=np.float32)
    x = nn.Variable.from_dlpack(theirs)
    assert cupy.from_dlpack(x).data.ptr == theirs.data.ptr
    assert x.data.get_data("r")[1] == 1
    theirs += 1
    assert x.data.get_data("r")[1] == 2
    assert (nn.from_dlpack(theirs[1:]) * 2).data.tolist() == list(range(4, 2050, 2))
    with pytest.raises(BufferError, match="multiple of 256 bytes"):
        nn.from_dlpack(theirs[1:], copy=False)


#: Enough work that the host runs well ahead of the GPU, and reads too early unless it waits.
LARGE, REPEATS = 1 << 26, 100


def slow_counter():
    """A Variable, and a function that queues work which slowly adds `REPEATS` to it."""
    w = nn.Variable((LARGE,), need_grad=True)
    solver = S.Sgd(1.0)
    solver.set_parameters({"w": w})
    step = nn.compile(-F.sum(w), solver=solver)
    step()
    w.data.zero()

    def count():
        for _ in range(REPEATS):
            step()

    return w, count


def reader(theirs):
    """A function that reads `theirs`, with nothing left to compile."""
    y = nn.Variable.from_dlpack(theirs)[-4:] + 1
    step = nn.compile(y)
    step()
    assert y.d.tolist() == [1] * 4

    def read():
        nn.from_dlpack(theirs)  # Each exchange orders the streams once.
        step()
        return y.d.tolist()

    return read


def test_cupys_streams_wait_in_both_directions(gpu):
    cupy = pytest.importorskip("cupy")
    theirs, other = cupy.zeros(LARGE, np.float32), cupy.cuda.Stream(non_blocking=True)
    theirs += 0  # Compiles the kernel.
    read = reader(theirs)
    with other:
        for _ in range(REPEATS):
            theirs += 1
        nn.from_dlpack(theirs)
    assert read() == [REPEATS + 1] * 4

    w, count = slow_counter()
    count()
    with other:
        assert cupy.from_dlpack(w)[-4:].get(stream=other).tolist() == [REPEATS] * 4


def test_pytorchs_streams_wait_in_both_directions(gpu):
    torch = pytest.importorskip("torch")
    theirs, other = torch.zeros(LARGE, device="cuda").add_(0), torch.cuda.Stream()
    read = reader(theirs)
    with torch.cuda.stream(other):
        for _ in range(REPEATS):
            theirs.add_(1)
        assert read() == [REPEATS + 1] * 4

    w, count = slow_counter()
    count()
    with torch.cuda.stream(other):
        assert torch.from_dlpack(w)[-4:].tolist() == [REPEATS] * 4


def test_jaxs_streams_wait_in_both_directions(gpu, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    add, last = jax.jit(lambda a: a + 1), jax.jit(lambda a: a[-4:])
    theirs = add(jax.numpy.full(LARGE, -1, "float32", device=jax.devices("cuda")[0]))
    assert last(theirs).tolist() == [0] * 4
    for turn in (1, 2):  # The first compiles.
        for _ in range(REPEATS):
            theirs = add(theirs)
        y = nn.Variable.from_dlpack(theirs)[-4:] + 1
        y.forward()
        assert y.d.tolist() == [turn * REPEATS + 1] * 4

    w, count = slow_counter()
    count()
    assert last(jax.numpy.from_dlpack(w)).tolist() == [REPEATS] * 4
