import numpy as np
import pytest

import nnlayers as nn
import nnlayers.functions as F
from nnlayers.cuda import Flow, Kernel
from nnlayers.ext_utils import get_extension_context
from tests.conftest import has_gpu

pytestmark = pytest.mark.gpu
DOUBLE = """extern "C" __global__ void twice(float* x, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) x[i] *= 2;
}"""


@pytest.fixture
def device(request):
    """The GPU's memory, or else the emulator's."""
    if not has_gpu():
        request.getfixturevalue("emulator")
    nn.set_default_context(get_extension_context("cuda"))
    return nn.get_current_context().memory


def on(device, values):
    array = device.allocate(values.size, values.dtype)
    device.upload(array, values.ravel())
    return array.reshape(values.shape)


@nn.elementwise
def saxpy(x, y, *, a):
    return a * x + y


def test_tasks_run_in_their_stated_order_and_see_new_values(device):
    host, result = np.arange(1001, dtype=np.float32), np.empty(1001, np.float32)
    x, y = on(device, host * 0), on(device, host + 5)
    flow = Flow()
    # Added backwards, so that only the stated order can make them right.
    download = flow.copy(result, y)
    double = flow.kernel(
        Kernel(nn.get_current_context(), DOUBLE, "twice", 4, 256), y, np.int32(1001)
    )
    add = flow.transform(saxpy, x, y, out=y, a=3).precede(double)
    add.succeed(flow.copy(x, host), flow.memset(y))
    download.succeed(double)
    flow.run()
    np.testing.assert_array_equal(result, 6 * host)
    host[:] = 1
    flow.run()
    np.testing.assert_array_equal(result, 6)


def test_repeats_and_edits(device):
    x = on(device, np.zeros(7))
    flow = Flow()
    first = flow.for_each(lambda value: value + 1e-12, x[1:4])
    flow.run(times=5)
    flow.for_each(lambda value: -value, x).succeed(first)
    flow.run()
    np.testing.assert_allclose(device.to_host(x), [0, -6e-12, -6e-12, -6e-12, 0, 0, 0], rtol=1e-12)


def test_strided_broadcast_and_empty_ranges(device):
    table, row = np.arange(24, dtype=np.float32).reshape(4, 6), np.array([1, -20, 3])
    x, sums = on(device, table), on(device, np.zeros((4, 3), np.float16))
    flow = Flow()
    flow.transform(
        lambda a, b: (F.relu(a + b), a * b), x[:, ::2], on(device, row), out=(sums, x[:, 1::2])
    )
    flow.for_each(F.tanh, x[:0])
    flow.copy(x[:0], table[:0])
    flow.run()
    np.testing.assert_array_equal(device.to_host(sums), np.maximum(table[:, ::2] + row, 0))
    np.testing.assert_array_equal(device.to_host(x)[:, 1::2], table[:, ::2] * row)


def test_mistakes_are_named(device):
    x, flow = on(device, np.zeros(8, np.float32)), Flow()
    with pytest.raises(ValueError, match="overlap"):
        flow.transform(F.tanh, x[1:], out=x[:-1])
    with pytest.raises(ValueError, match="does not broadcast"):
        flow.transform(F.tanh, x[:3], out=x[4:])
    with pytest.raises(ValueError, match="8 float64 elements do not fit"):
        flow.copy(x, np.zeros(8))
    with pytest.raises(ValueError, match="contiguous"):
        flow.memset(x[::2])
    with pytest.raises(TypeError, match="expected a CuPy array"):
        flow.for_each(F.tanh, [1.0])
    with pytest.raises(ValueError, match="same Flow"):
        flow.memset(x).precede(Flow().memset(x))
    first, second = flow.memset(x), flow.for_each(F.tanh, x)
    first.precede(second).succeed(second)
    with pytest.raises(ValueError, match=r"wait for each other.*transform"):
        flow.run()


@pytest.mark.parametrize("count", [0, 1, 1000, 300001])
def test_a_raw_kernel_is_sized_by_its_elements(count, gpu):
    import cupy

    x, flow = cupy.ones(count, np.float32), Flow()
    flow.kernel(cupy.RawKernel(DOUBLE, "twice"), x, np.int32(count), elements=count)
    flow.run(3)
    np.testing.assert_array_equal(x.get(), np.full(count, 8))
