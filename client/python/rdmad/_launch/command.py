"""`rdmad-job`, which runs any command inside `start_job()`."""

import argparse
import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

from rdmad._arguments import DEFAULT_TIMEOUT
from rdmad._errors import Error, InvalidArgumentError, UnavailableError
from rdmad._launch import boards, job, ray_lookup

_EXIT_FAILURE, _EXIT_USAGE = 1, 2
_EXIT_CANNOT_RUN, _EXIT_NOT_FOUND, _EXIT_SIGNAL_BASE = 126, 127, 128  # As a shell's.
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1

# How `ray job submit` gives a runtime environment to the driver's ray.init().
_RAY_CONFIGURATION = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def main() -> None:
    arguments = _parse()
    try:
        with _ray_connection(), job.start_job(timeout=arguments.timeout):
            boards.hosted_stores.clear()  # The command may want to serve that port itself.
            status = _run(arguments.command)
            for ends_the_wait_for_others in (signal.SIGTERM, signal.SIGINT):
                signal.signal(ends_the_wait_for_others, signal.SIG_DFL)
            sys.exit(status)
    except Error as error:
        print(f"rdmad-job: {error}", file=sys.stderr)
        sys.exit(_EXIT_USAGE if isinstance(error, InvalidArgumentError) else _EXIT_FAILURE)
    except KeyboardInterrupt:
        sys.exit(_EXIT_SIGNAL_BASE + signal.SIGINT)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rdmad-job",
        usage="%(prog)s [--timeout SECONDS] COMMAND [ARGUMENT...]",
        description="Runs a command with an rdmad daemon on each node of its torchrun, Slurm or "
        "Ray job, and stops the daemons afterwards.",
        epilog="Configure the daemons with variables, such as RDMAD_HOST_MEMORY=200GiB.",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="how long to wait for the other nodes to start (default: %(default)g)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.command[:1] == ["--"]:
        del arguments.command[0]
    if not arguments.command:
        parser.error("give a command to run")
    return arguments


@contextlib.contextmanager
def _ray_connection() -> Iterator[None]:
    """Makes this process a Ray job of its own, and points the command's Ray job at that one."""
    if job.is_inside_job() or not job.is_meant_for_ray():
        yield
        return
    try:
        import ray

        connection = ray.init()
    except (ImportError, ConnectionError, ValueError) as error:
        raise UnavailableError(f"RAY_ADDRESS is set, but Ray cannot be used: {error}") from error
    with connection:
        configuration = json.loads(os.environ.get(_RAY_CONFIGURATION, "{}"))
        variables = configuration.setdefault("runtime_env", {}).setdefault("env_vars", {})
        variables[ray_lookup.JOB_VARIABLE] = ray.get_runtime_context().get_job_id()
        os.environ[_RAY_CONFIGURATION] = json.dumps(configuration)
        yield


def _run(command: list[str]) -> int:
    """Returns the command's exit status. The command is killed if this process is."""
    prctl = ctypes.CDLL(None).prctl
    # The command is running before Popen returns, so signals are kept for it from now on.
    early: list[int] = []
    for number in (*_PASSED_ON, signal.SIGINT):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup. The command inherits that.
            signal.signal(number, lambda received, _: early.append(received))
    try:
        child = subprocess.Popen(
            command,
            close_fds=False,  # srun gives MPI programs a descriptor. Our own close by themselves.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL)),
        )
    except OSError as error:
        print(f"rdmad-job: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return _EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else _EXIT_CANNOT_RUN
    for number in _PASSED_ON:
        signal.signal(number, lambda received, _: child.send_signal(received))
    # A terminal or a launcher sends SIGINT to the command too, and a second one would hurry it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for received in early:
        child.send_signal(received)
    status = child.wait()
    return status if status >= 0 else _EXIT_SIGNAL_BASE - status
