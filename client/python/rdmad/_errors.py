"""The exceptions, one for each of the daemon's error codes."""


class Error(Exception):
    """The base of all that rdmad raises. The message gives the cause and the fix."""


class InvalidArgumentError(Error, ValueError):
    """Bad tensors, names or options, or ranks that disagree."""


class NotFoundError(Error, LookupError):
    """The version has retired or lacks a wanted tensor, or the wanted run is fenced."""


class FailedPreconditionError(Error):
    """A fence, another job, a version that does not go forwards, or an object that is closed."""


class AlreadyExistsError(Error):
    """Another process has that rank."""


class AbortedError(Error):
    """Another rank died or gave up."""


class ResourceExhaustedError(Error):
    """The memory budget, or another limit."""


class DeadlineExceededError(Error, TimeoutError):
    """A timeout. The message says what was being waited for."""


class UnavailableError(Error, ConnectionError):
    """The daemon, a holder, or every route to it is gone."""


class DataLossError(Error):
    """Pieces kept failing their checksums."""


class FallbackWarning(UserWarning):
    """Weights took a slower way than the first choice. The message says why."""


class NextRunWarning(UserWarning):
    """A reader waits for a job's next run, because the last one's trainer has gone."""


class UsageWarning(UserWarning):
    """A call may not do what was meant. The message says why, and what to change."""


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
    """The extension calls this with the name of a gRPC status code."""
    return _BY_CODE.get(code, Error)
