"""The binding of the C++ client. Calls release the GIL, and raise rdmad.Error."""

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any

RELEASE: str

class DType(enum.Enum):
    """The members have safetensors' names. Only those that the package uses are listed here."""

    F16 = ...
    BF16 = ...
    F32 = ...
    F4 = ...

class Fp8Scale(enum.Enum):
    PER_TENSOR = ...
    PER_BLOCK = ...

class Stop:
    """Once set, ends the waits of every thread that is inside a `with` block on it."""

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
        """Adds an object that has DLPack or the buffer protocol, or a DLPack capsule.

        Args:
            global_shape, offset: Empty for a whole tensor.
            allocation: The address and size of the memory that the array must lie in.
            dtype: The elements' real type, if they had to be exported as integers.
            cast_to: Ignored unless the array is fp32, bf16 or fp16.
            declare_only: Adds an empty box, which says only that the tensor exists.
            stream: The CUDA stream that the array is used on, or 0 for the default stream.
            fp8: Overrides `cast_to`. Ignored unless the array is fp32, bf16 or fp16, with at least
                two dimensions.
        """

    def address(self) -> int:
        """Returns the address of the first shard that has any bytes, or 0."""

class PreparedShards:
    """Shards that are validated once, and cache the copies that fill them. Keeps no array alive."""

    def __init__(self, shards: ShardList, /) -> None: ...
    @staticmethod
    def wanting(wants: Sequence[tuple[object, ...]], device: int | None) -> PreparedShards:
        """Makes shards with no memory, from (name, DType, shape, global shape, offset) tuples."""

    def installs_prepared(self) -> int:
        """Counts the installs that could not reuse an earlier step's copies."""

class Hold:
    """Keeps alive the subjects of a watch's questions."""

class Watch:
    """Tells quickly whether some objects are unchanged, without keeping them alive.

    A watch records *links*, which are references from a root to other objects, and *questions*,
    which are functions of those objects whose answers must not change. Each link or question must
    be about the root, a kept object, or the target of an earlier link. Otherwise ValueError is
    raised. A link also watches its object's type.

    Args:
        stand_ins: Maps an object's id to another object that it may replace as a dict's value,
            anywhere below the root. FSDP2's gathered copies replace their shards in this way.
    """

    def __init__(self, root: object, stand_ins: dict[int, Any], /) -> None: ...
    def keep(self, value: object) -> None:
        """Keeps `value` alive, so that no other object gets its address."""

    def instance(self, value: object, /) -> None:
        """Watches only the object's type."""

    def entries(self, table: dict[Any, Any], ignored: set[str] | None = None) -> None:
        """Links to the dict's values, except those of `ignored` keys. The keys are kept alive."""

    def entry(self, table: dict[str, Any], key: str, /) -> None: ...
    def attributes(self, value: object, names: tuple[str, ...], /) -> None:
        """Links to these entries of the object's `__dict__`, or to their absence."""

    def elements(self, sequence: list[Any] | tuple[Any, ...], /) -> None: ...
    def slot(self, value: object, descriptor: object, /) -> None: ...
    def referent(self, reference: weakref.ref[Any], /) -> None: ...
    def value(self, subject: object, question: Callable[[Any], object], /) -> None:
        """Requires `question(subject)` to stay equal. The answer is kept alive."""

    def identity(self, subject: object, question: Callable[[Any], object], /) -> None:
        """Requires `question(subject)` to keep its address. The answer is not kept alive."""

    def geometry(self, subject: object, export: Callable[[Any], object] | None) -> None:
        """Requires an array to keep its address, device, element size or type, shape and strides.

        Args:
            export: Returns a DLPack capsule of the array. Without it, the array must have DLPack's
                C exchange API or a writable buffer.
        """

    def seal(self, root: object, stand_ins: dict[int, Any], /) -> bool:
        """Records the answers.

        Returns False if a link has changed already, or a question raises.
        """

    def check(self, root: object, stand_ins: dict[int, Any], /) -> Hold | None:
        """Returns a Hold, or None if anything has changed or a question raises."""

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
    """Compares by identity of the underlying list, which all reports of one plan share."""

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
        """Returns a DLPack capsule of the bytes of a shard on a GPU."""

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
        """Counts the last `map` or `write` as an install. The daemon hears of it at the release."""

    def confirm_install(self, is_ending: bool, /) -> None:
        """Like `mark_installed`, but tells the daemon now, unless the release is about to."""

class Subscription:
    def poll(self) -> Staged | None: ...
    def wait(self, timeout: float, /) -> Staged: ...

class Client:
    def push(self, model: str, shards: ShardList, options: PushOptions, /) -> PushHandle:
        """Names that share their memory are sent once."""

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
