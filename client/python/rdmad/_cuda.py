"""torch's current CUDA streams, on which pushes and installs are ordered."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


class CurrentStreams(dict[int, int]):
    """The handle of each device's, by ordinal. Each is looked up once, which takes microseconds."""

    def __missing__(self, device: int) -> int:
        self[device] = sys.modules["torch"].cuda.current_stream(device).cuda_stream
        return self[device]


def carry_streams() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which another thread has this thread's streams."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return contextlib.nullcontext()
    streams = [cuda.current_stream(device) for device in range(cuda.device_count())]
    # Setting a stream also selects its GPU, and makes a context there.
    return _using(cuda, [s for s in streams if s.cuda_stream != 0], cuda.current_device())


@contextlib.contextmanager
def _using(cuda: Any, streams: list[Any], device: int) -> Iterator[None]:
    """The thread ends with its call, so nothing is put back."""
    for stream in streams:
        cuda.set_stream(stream)
    cuda.set_device(device)
    yield
