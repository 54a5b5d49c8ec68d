"""What the catalog knows of versions, and of their readers."""

from dataclasses import dataclass, fields

from rdmad import _core


@dataclass(frozen=True, kw_only=True)
class VersionInfo:
    """A committed version, as `rdmactl ls` shows it.

    Attributes:
        fetching: The nodes that are fetching part of the version now.
        age_seconds: The time since the version committed.
    """

    model: str
    version: int
    run: str
    bytes: int
    fetching: list[str]
    age_seconds: float
    pinned: bool


@dataclass(frozen=True, kw_only=True)
class Reader:
    """A connected reader (a client, or one rank of a group), and the version that it serves.

    Attributes:
        client: For display, such as "pid 4242".
        version: None for a subscriber that has installed nothing yet.
        age_seconds: The time since the reader installed `version`.
    """

    node: str
    client: str
    group: str
    rank: int
    run: str
    version: int | None
    age_seconds: float


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a version holds.

    Attributes:
        tensors: Maps each name to its dtype, as safetensors spells it, and its shape.
        aliases: Maps each alias to the name of its tensor.
    """

    version: int
    run: str
    tensors: dict[str, tuple[str, tuple[int, ...]]]
    aliases: dict[str, str]
    metadata: dict[str, str]


def read_info(native: _core.VersionInfo) -> VersionInfo:
    return VersionInfo(
        model=native.model,
        version=native.version,
        run=native.run,
        bytes=native.bytes,
        fetching=native.fetching,
        age_seconds=native.age_seconds,
        pinned=native.pinned,
    )


def read_reader(native: _core.Reader) -> Reader:
    return Reader(**{field.name: getattr(native, field.name) for field in fields(Reader)})


def read_contents(native: _core.Contents) -> Contents:
    return Contents(
        version=native.version,
        run=native.run,
        tensors={name: (dtype.name, tuple(shape)) for name, dtype, shape in native.tensors()},
        aliases=native.aliases,
        metadata=native.metadata,
    )
