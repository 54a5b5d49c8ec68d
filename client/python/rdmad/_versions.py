"""What the catalog knows of a version."""

from dataclasses import dataclass

from rdmad import _core


@dataclass(frozen=True, kw_only=True)
class VersionInfo:
    """A committed version, as `rdmactl ls` shows it.

    Attributes:
        fetching: The nodes that are staging some of it now.
    """

    model: str
    version: int
    run: str
    bytes: int
    fetching: list[str]


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a version holds.

    Attributes:
        tensors: Each one's dtype, as safetensors spells it, and its shape.
        aliases: From each further name to the tensor that it stands for.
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
    )


def read_contents(native: _core.Contents) -> Contents:
    return Contents(
        version=native.version,
        run=native.run,
        tensors={name: (dtype.name, tuple(shape)) for name, dtype, shape in native.tensors()},
        aliases=native.aliases,
        metadata=native.metadata,
    )
