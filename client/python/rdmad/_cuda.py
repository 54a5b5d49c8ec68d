"""torch's current CUDA streams, on which pushes and installs are ordered."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


class CurrentStreams(dict[int, int]):
    """Each device's current stream handle, by ordinal. Cached, as a look-up takes microseconds."""

    def __missing__(self, device: int) -> int:
        self[device] = sys.modules["torch"].cuda.current_stream(device).cuda_stream
        return self[device]


def are_current(streams: dict[int, int]) -> bool:
    current = CurrentStreams()
    return all(current[device] == stream for device, stream in streams.items())


def carry_streams() -> contextlib.AbstractContextManager[None]:
    """Returns a context manager that gives another thread this thread's current streams."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return contextlib.nullcontext()
    current = cuda.current_device()
    # Skip GPUs with no context, because setting a stream would create one.
    used = filter(sys.modules["torch"]._C._cuda_hasPrimaryContext, range(cuda.device_count()))
    current_last = sorted(used, key=lambda device: device == current)
    return _using(cuda, [cuda.current_stream(device) for device in current_last])


@contextlib.contextmanager
def _using(cuda: Any, streams: list[Any]) -> Iterator[None]:
    """Restores nothing, because the thread ends with its call."""
    for stream in streams:
        cuda.set_stream(stream)
    yield
