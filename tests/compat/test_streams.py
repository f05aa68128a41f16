import numpy as np
import pytest
from nnabla_ext import cuda

from nnlayers.cuda.device import GpuUnavailableError

_SPIN = """extern "C" __global__ void spin_then_set(int* flag, long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
  *flag = 1;
}"""


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


@pytest.fixture
def set_late(cupy):
    """Queues a kernel on the current stream, which sets a flag after about 0.1 s."""
    kernel = cupy.RawKernel(_SPIN, "spin_then_set")
    kernel.compile()
    return lambda flag: kernel((1,), (1,), (flag, np.int64(200_000_000)))


@pytest.mark.parametrize("wait", ["event_synchronize", "default_stream_synchronize"])
def test_the_host_waits_for_queued_work(cupy, set_late, wait):
    handler, flag = cuda.StreamEventHandler(0), cupy.zeros(1, np.int32)
    set_late(flag)
    finished = cupy.cuda.get_current_stream().record()
    handler.add_default_stream_event()
    getattr(handler, wait)()
    assert finished.done


def test_the_side_stream_waits_for_the_event(cupy, set_late):
    handler, flag = cuda.StreamEventHandler(), cupy.zeros(1, np.int32)
    seen, runtime = cupy.zeros(1, np.int32), cupy.cuda.runtime
    handler.default_stream_synchronize()
    set_late(flag)
    handler.add_default_stream_event()
    handler.stream_wait_event()
    runtime.memcpyAsync(seen.data.ptr, flag.data.ptr, 4, runtime.memcpyDefault, handler.value)
    handler.stream_synchronize()
    assert runtime.streamQuery(handler.value) == 0
    assert seen.item() == 1
    handler.stream_destroy()
    handler.stream_synchronize()


def test_events_measure_the_work_between_them(cupy, set_late):
    start, end = cuda.Event(0), cuda.Event(0)
    start.record()
    set_late(cupy.zeros(1, np.int32))
    end.record()
    end.synchronize()
    assert end.elapsed(start) > 0


def test_memory_size(gpu):
    free, total = cuda.get_device_memory_size()
    assert 0 < free <= total


def test_a_missing_gpu_is_named():
    with pytest.raises(GpuUnavailableError):
        cuda.StreamEventHandler(cuda.get_device_count())
