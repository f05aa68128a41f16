"""What a user is told when CuPy is installed and the GPU is missing."""

import sys
from types import SimpleNamespace

import pytest

from nnlayers.cuda.device import open_gpu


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
