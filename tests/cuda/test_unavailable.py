"""What a user is told when CuPy is installed and the GPU is missing or cannot be used."""

import ctypes
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from nnlayers.cuda.device import Gpu, open_gpu
from tests.cpu import process


class DriverError(Exception):
    pass


def no_driver():
    raise DriverError("cudaErrorInsufficientDriver")


@pytest.mark.parametrize(
    ("count", "device_id", "message"),
    [
        (no_driver, "0", "cudaErrorInsufficientDriver.*install NVIDIA's driver"),
        (lambda: 2, "2", "device_id 2 does not exist: there are 2 GPUs"),
        (lambda: 2, "-1", "device_id -1 does not exist"),
    ],
)
def test_a_missing_driver_or_device_is_named(count, device_id, message, monkeypatch):
    runtime = SimpleNamespace(getDeviceCount=count, CUDARuntimeError=DriverError)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
    with pytest.raises(RuntimeError, match=message):
        open_gpu.__wrapped__(device_id)


def cupy_with(model, major, minor):
    cupy = mock.MagicMock()
    properties = {"name": model.encode(), "major": major, "minor": minor, "multiProcessorCount": 40}
    properties["sharedMemPerBlockOptin"] = 64 << 10
    cupy.cuda.runtime.getDeviceProperties.return_value = properties
    cupy.pinned = ctypes.create_string_buffer(4096)
    cupy.cuda.PinnedMemory.return_value.ptr = ctypes.addressof(cupy.pinned)
    return cupy


def test_a_gpu_before_turing_is_refused_in_one_line():
    assert Gpu(cupy_with("Tesla T4", 7, 5), 0).architecture == "sm_75"
    assert Gpu(cupy_with("GeForce RTX 5090", 12, 0), 0).architecture == "sm_120"
    with pytest.raises(RuntimeError, match=r"^GPU 1 \(Tesla V100, sm_70\) is too old.*sm_75.*$"):
        Gpu(cupy_with("Tesla V100", 7, 0), 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_is_told_that_the_gpu_is_its_parents():
    script = """
        import pytest
        from tests.cuda.test_unavailable import Gpu, cupy_with
        gpu = Gpu(cupy_with("H100", 9, 0), 0)
        if os.fork() == 0:
            for use in (gpu.synchronize, lambda: gpu.load("", "kernel")):
                with pytest.raises(RuntimeError, match="forked.*spawn"):
                    use()
            sys.exit()
        gpu.synchronize()
        print(os.wait()[1])
    """
    assert process.run(script)[0] == ["0"]
