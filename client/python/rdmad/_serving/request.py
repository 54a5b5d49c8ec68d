"""What an engine is asked to load, and how it should switch."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar

from rdmad._arguments import optional_text, seconds, text, version_number
from rdmad._errors import InvalidArgumentError

IN_FLIGHT = ("continue", "finish", "abort")


class Served(NamedTuple):
    """Identifies one version. The number alone does not, since another run may use it again."""

    run: str
    version: int


def name_version(model: str, version: int) -> str:
    return f"version {version} of model {model!r}"


@dataclass(frozen=True, kw_only=True)
class Request:
    """docs/serving.md describes the fields."""

    model: str = "policy"
    version: int | None = None
    run: str | None = None
    strict: bool = True
    timeout: float = 300
    verify: bool | None = None
    draft: bool = False
    in_flight: str = "continue"
    keep_caches: bool = False

    def __post_init__(self) -> None:
        text("model", self.model)
        version_number(self.version)
        optional_text("run", self.run)
        seconds(self.timeout)
        for name in ("strict", "draft", "keep_caches"):
            _check_flag(name, getattr(self, name))
        if self.verify is not None:
            _check_flag("verify", self.verify)
        if self.in_flight not in IN_FLIGHT:
            raise InvalidArgumentError(f"in_flight is {self.in_flight!r}; give one of {IN_FLIGHT}")

    def at(self, served: Served) -> "Request":
        """Returns a plain Request for exactly that version, with these options."""
        options = {field.name: getattr(self, field.name) for field in fields(Request)}
        return Request(**options | served._asdict())


@dataclass(frozen=True, kw_only=True)
class StartUp(Request):
    """The options of a server that starts from rdmad."""

    follow: bool = False
    replica: str | None = None
    draft_model: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_flag("follow", self.follow)
        optional_text("replica", self.replica)
        optional_text("draft_model", self.draft_model)
        if not self.strict:
            raise InvalidArgumentError(
                "strict is false, but nothing else would fill what a version lacks; leave it out"
            )
        if self.draft:
            raise InvalidArgumentError("draft is for updates; name the draft's with draft_model")
        if self.follow and self.version is not None:
            raise InvalidArgumentError(
                f"a server cannot both follow and stay on version {self.version}; give only one"
            )


R = TypeVar("R", bound=Request)


def parse(kind: type[R], options: Mapping[str, Any]) -> R:
    """Builds a request from options that a user typed, and refuses unknown ones."""
    known = {field.name for field in fields(kind)}
    if unknown := set(options) - known:
        raise InvalidArgumentError(
            f"rdmad has no option {sorted(unknown)}; give some of {sorted(known)}"
        )
    return kind(**options)


def _check_flag(name: str, value: Any) -> None:
    """Refuses non-booleans, because the text "false" would count as true."""
    if value not in (True, False):
        raise InvalidArgumentError(f"{name} is {value!r}; give true or false, with no quotes")
