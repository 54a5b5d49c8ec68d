"""The exceptions, one for each of the daemon's error codes."""


class Error(Exception):
    """The base class of rdmad's exceptions. The message gives the cause and the fix."""


class InvalidArgumentError(Error, ValueError):
    """A tensor, name or option is invalid, or the ranks disagree."""


class NotFoundError(Error, LookupError):
    """The version is no longer kept or lacks a wanted tensor, or a newer run replaced its run."""


class FailedPreconditionError(Error):
    """The call is not allowed in the current state.

    Another trainer has replaced this one, another job owns the model, the version's number is not
    higher than the last, or the object is closed.
    """


class AlreadyExistsError(Error):
    """Another process is already pushing as this rank."""


class AbortedError(Error):
    """The version was aborted, because another rank died or gave up."""


class ResourceExhaustedError(Error):
    """The memory budget or another limit was reached. See docs/limits.md."""


class DeadlineExceededError(Error, TimeoutError):
    """A timeout expired. The message says what the call was waiting for."""


class UnavailableError(Error, ConnectionError):
    """The daemon, or a node that holds the version, has stopped or cannot be reached."""


class DataLossError(Error):
    """Fetched bytes kept failing their checksums, or the GPU failed during an install."""


class FallbackWarning(UserWarning):
    """Weights took a slower path than the first choice. The message says why."""


class NextRunWarning(UserWarning):
    """A reader is waiting for a job's next run, because the last run's trainer has gone."""


class UsageWarning(UserWarning):
    """A call may not do what you meant. The message says why, and what to change."""


_BY_CODE: dict[str, type[Error]] = {
    "INVALID_ARGUMENT": InvalidArgumentError,
    "NOT_FOUND": NotFoundError,
    "FAILED_PRECONDITION": FailedPreconditionError,
    "ALREADY_EXISTS": AlreadyExistsError,
    "ABORTED": AbortedError,
    "RESOURCE_EXHAUSTED": ResourceExhaustedError,
    "DEADLINE_EXCEEDED": DeadlineExceededError,
    "UNAVAILABLE": UnavailableError,
    "DATA_LOSS": DataLossError,
}


def error_for(code: str) -> type[Error]:
    """Returns the exception class for a gRPC status code's name. The extension calls this."""
    return _BY_CODE.get(code, Error)
