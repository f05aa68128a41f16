"""CUDA's events and streams as `nnabla_ext.cuda` offers them."""

from __future__ import annotations

from typing import Any

from nnlayers.cuda import device
from nnlayers.graph.context import CONTEXT
from nnlayers.services import services


def _gpu(device_id: str | int) -> device.Gpu:
    """-1 stands for the device of the current context."""
    return device.open_gpu(CONTEXT.get().device_id if int(device_id) < 0 else str(device_id))


class Event:
    """A point in the work that nnlayers has queued on a GPU."""

    def __init__(self, device_id: str | int = -1) -> None:
        self._gpu = _gpu(device_id)
        from cupy import cuda

        with self._gpu.current():
            self._event = cuda.Event()

    def record(self) -> None:
        """Move it behind all that is queued by now."""
        services.executor.flush()
        with self._gpu.current():
            self._event.record()

    def synchronize(self) -> None:
        """Wait until the GPU has reached it."""
        self._event.synchronize()

    def elapsed(self, start_event: Event) -> float:
        """The milliseconds since `start_event`. The GPU must have reached both."""
        from cupy import cuda

        return float(cuda.get_elapsed_time(start_event._event, self._event))


class StreamEventHandler:
    """A side stream, such as a data loader's, and an event that orders it with nnlayers' work.

    `value` is the stream's `cudaStream_t`.
    """

    def __init__(self, device_id: str | int = -1) -> None:
        self._event = Event(device_id)
        self.stream_create(device_id)
        self.add_default_stream_event()

    def add_default_stream_event(self) -> None:
        """Move the event behind all that nnlayers has queued by now."""
        self._event.record()

    def event_synchronize(self) -> None:
        """Wait until the GPU has reached the event."""
        self._event.synchronize()

    def default_stream_synchronize(self) -> None:
        """Wait for all that nnlayers has queued."""
        services.executor.flush()
        self._event._gpu.synchronize()

    def stream_create(self, device_id: str | int) -> None:
        """Replace the side stream by a new one."""
        from cupy import cuda

        with _gpu(device_id).current():
            self._stream: Any = cuda.Stream(non_blocking=True)
        self.device_id, self.value = int(device_id), int(self._stream.ptr)

    def stream_destroy(self) -> None:
        self._stream = None  # CuPy destroys a stream with its last reference.

    def stream_wait_event(self) -> None:
        """Make later work on the side stream wait for the event. The host goes on."""
        if self._stream is not None:
            self._stream.wait_event(self._event._event)

    def stream_synchronize(self) -> None:
        """Wait for the work on the side stream."""
        if self._stream is not None:
            self._stream.synchronize()
