"""The C++ client. Calls release the GIL, and raise rdmad.Error."""

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any

RELEASE: str

class DType(enum.Enum):
    """The members have safetensors' names. These are the ones that the package spells out."""

    F16 = ...
    BF16 = ...
    F32 = ...
    F4 = ...

class Fp8Scale(enum.Enum):
    PER_TENSOR = ...
    PER_BLOCK = ...

class Stop:
    """Once set, ends the waits of each thread that is inside `with` it."""

    def set(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...

class ShardList:
    def __init__(self, writable: bool) -> None: ...
    def add(
        self,
        name: str,
        array: object,
        global_shape: tuple[int, ...],
        offset: tuple[int, ...],
        allocation: tuple[int, int] | None,
        dtype: DType | None,
        cast_to: DType | None,
        per_rank: bool,
        declare_only: bool,
        stream: int,
        fp8: Fp8Scale | None,
    ) -> None:
        """Adds whatever has DLPack or the buffer protocol, or a DLPack capsule.

        Args:
            global_shape, offset: Empty for a whole tensor.
            allocation: The address and size of the memory that the array must lie in.
            dtype: What the elements really are, if they had to be exported as integers.
            cast_to: Ignored unless the array is fp32, bf16 or fp16.
            declare_only: Name the tensor, but hold none of it.
            stream: The CUDA stream that the array is used on, or 0 for the default one.
            fp8: As `cast_to`, which it overrides, but also ignored below two dimensions.
        """

    def address(self) -> int:
        """Where the first shard that has any bytes starts, or 0."""

class PreparedShards:
    """Checked once, and with the copies that fill them kept. It keeps no array alive."""

    def __init__(self, shards: ShardList, /) -> None: ...
    @staticmethod
    def wanting(wants: Sequence[tuple[object, ...]], device: int | None) -> PreparedShards:
        """From a list of each one's name, DType, shape, global shape and offset."""

    def installs_prepared(self) -> int:
        """How often no earlier step's copies could be reused."""

class Hold:
    """Keeps alive the subjects of a watch's questions."""

class Watch:
    """Tells quickly whether some objects are as they were, and keeps none of them alive.

    It has links from a root to other objects, and questions about those. Each must be about the
    root, what is kept, or what an earlier link leads to, or else ValueError is raised. A link also
    watches its object's type.

    Args:
        stand_ins: By id, objects that may take the place of others as a dict's values, below
            the root.
    """

    def __init__(self, root: object, stand_ins: dict[int, Any], /) -> None: ...
    def keep(self, value: object) -> None:
        """Keeps it alive, so that no other object gets its address."""

    def instance(self, value: object, /) -> None:
        """A link that leads nowhere."""

    def entries(self, table: dict[Any, Any], ignored: set[str] | None = None) -> None:
        """Links to all the values, but for those of the `ignored` keys. The keys are kept."""

    def entry(self, table: dict[str, Any], key: str, /) -> None: ...
    def attributes(self, value: object, names: tuple[str, ...], /) -> None:
        """Links to these entries of its `__dict__`, or to their absence."""

    def elements(self, sequence: list[Any] | tuple[Any, ...], /) -> None: ...
    def slot(self, value: object, descriptor: object, /) -> None: ...
    def referent(self, reference: weakref.ref[Any], /) -> None: ...
    def value(self, subject: object, question: Callable[[Any], object], /) -> None:
        """The answer must stay equal. It is kept."""

    def identity(self, subject: object, question: Callable[[Any], object], /) -> None:
        """The answer must keep its address. It is not kept."""

    def geometry(self, subject: object, export: Callable[[Any], object] | None) -> None:
        """An array must keep its address, device, element size or type, shape and strides.

        Args:
            export: Gives a DLPack capsule. Without it, the array must have DLPack's C exchange API
                or a writable buffer.
        """

    def seal(self, root: object, stand_ins: dict[int, Any], /) -> bool:
        """Learns the answers. False if a link has changed already, or a question raises."""

    def check(self, root: object, stand_ins: dict[int, Any], /) -> Hold | None:
        """None if anything has changed, or a question raises."""

class PushOptions:
    def __init__(
        self,
        version: int | None,
        rank: int,
        world_size: int,
        run: str,
        keep: int,
        aliases: dict[str, str],
        metadata: dict[str, str],
        timeout: float,
        job: str,
        publication: bool,
        expect_fp8: bool,
    ) -> None: ...

class PushHandle:
    def version(self) -> int: ...
    def run(self) -> str: ...
    def gpu_bytes(self) -> int: ...
    def host_staging(self) -> str: ...
    def host_staging_is_planned(self) -> bool: ...
    def wait_committed(self, timeout: float, /) -> None: ...

class PushStream:
    def add(self, shards: ShardList, /) -> None: ...
    def add_as_alias(self, shards: ShardList, target: str, /) -> bool: ...
    def finish(self) -> PushHandle: ...
    def abort(self, reason: str, /) -> None: ...

class Route:
    node: str
    transport: str
    reason: str
    fallback_cause: str

class NameList:
    """Equal to those that share its memory, as the reports of one plan do."""

    def read(self) -> list[str]: ...

class Report:
    version: int
    run: str
    bytes: int
    bytes_by_transport: dict[str, int]
    routes: list[Route]
    seconds: float
    wire_bytes: int
    transfer_seconds: float
    install_seconds: float
    missing: list[str]
    unread: NameList
    passed_over: list[int]
    gpu_bytes: int
    host_staging: str
    host_staging_is_planned: bool

class VersionInfo:
    model: str
    version: int
    run: str
    bytes: int
    fetching: list[str]
    age_seconds: float
    pinned: bool

class Reader:
    node: str
    client: str
    group: str
    rank: int
    run: str
    version: int | None
    age_seconds: float

class Pin:
    def version(self) -> int: ...
    def run(self) -> str: ...

class Contents:
    version: int
    run: str
    aliases: dict[str, str]
    metadata: dict[str, str]
    def tensors(self) -> list[tuple[str, DType, list[int]]]: ...

class StagedTensors:
    def shards(self) -> list[tuple[str, DType, list[int]]]: ...
    def aliases(self) -> dict[str, str]: ...
    def view(self, index: int, /) -> memoryview: ...
    def export(self, index: int, /) -> object:
        """For a shard on a GPU: a DLPack capsule of its bytes."""

class Window:
    def next(self) -> StagedTensors | None: ...

class Staged:
    def ready(self) -> bool: ...
    def report(self) -> Report: ...
    def list(self) -> StagedTensors: ...
    def map(self) -> StagedTensors: ...
    def read(self, size_bytes: int, /) -> Window: ...
    def write(self, into: ShardList | PreparedShards, /) -> Report: ...
    def mark_installed(self) -> None:
        """Counts the last `map` or `write`. The daemon hears of it when the lease ends."""

    def confirm_install(self, is_ending: bool, /) -> None:
        """The same, but it hears at once. If this is ending, the release may see to that."""

class Subscription:
    def poll(self) -> Staged | None: ...
    def wait(self, timeout: float, /) -> Staged: ...

class Client:
    def push(self, model: str, shards: ShardList, options: PushOptions, /) -> PushHandle:
        """Names that are the same memory are sent once."""

    def begin_push(self, model: str, options: PushOptions, /) -> PushStream: ...
    def stage(
        self,
        model: str,
        into: PreparedShards | None,
        version: int | None,
        run: str | None,
        strict: bool,
        timeout: float,
        observer: bool,
    ) -> Staged: ...
    def subscribe(
        self,
        model: str,
        into: PreparedShards | None,
        group: str,
        rank: int,
        size: int,
        run: str | None,
        strict: bool,
        timeout: float,
    ) -> Subscription: ...
    def describe(
        self, model: str, version: int | None, run: str | None, timeout: float
    ) -> Contents: ...
    def verify(
        self, model: str, shards: ShardList, version: int | None, run: str | None, timeout: float
    ) -> list[str]: ...
    def versions(self, model: str, /) -> list[VersionInfo]: ...
    def pin(self, model: str, version: int | None, run: str | None, timeout: float) -> Pin: ...
    def readers(self, model: str, /) -> list[Reader]: ...
    def wait_installed(
        self,
        model: str,
        version: int,
        groups: list[str],
        count: int,
        run: str | None,
        timeout: float,
    ) -> None: ...
    def remove(self, model: str, version: int | None) -> None: ...
    def close(self, timeout: float, failed: bool, /) -> None: ...

def has_adapter_mark(name: str, /) -> bool: ...
def dismiss_keepers(failed: bool, /) -> None: ...
def connect(socket: bytes, namespace: str, /) -> Client: ...
