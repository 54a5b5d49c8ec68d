"""What the caller of start_job asks of the daemons."""

import dataclasses
import os
from collections.abc import Mapping

from rdmad._arguments import seconds
from rdmad._daemon import spell
from rdmad._errors import InvalidArgumentError

_SET_BY_THE_JOB = ("socket", "socket_access", "node_name", "join", "tls_dir", "exit_with")
_NETWORK = ("listen", "advertise")  # Supervisors use these too, so they must know of them.


@dataclasses.dataclass(frozen=True)
class Options:
    """`messages.Spec` describes the fields."""

    timeout: float
    settings: dict[str, str]
    variables: dict[str, str]

    @staticmethod
    def read(timeout: float | None, settings: Mapping[str, object]) -> "Options":
        """Adds the daemon's settings that this process has in its environment."""
        given = spell(settings)
        if taken := [name for name in _SET_BY_THE_JOB if name in given]:
            raise InvalidArgumentError(
                f"start_job() chooses {' and '.join(taken)} itself; leave that out, or use "
                "rdmad.start() for a daemon that you set up yourself"
            )
        variables = {k: v for k, v in os.environ.items() if k.startswith("RDMAD_") and v}
        for name in _SET_BY_THE_JOB:
            variables.pop(f"RDMAD_{name.upper()}", None)
        for name in _NETWORK:
            if value := variables.pop(f"RDMAD_{name.upper()}", None):
                given.setdefault(name, value)
        return Options(seconds(timeout), given, variables)
