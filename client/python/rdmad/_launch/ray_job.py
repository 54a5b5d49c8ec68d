"""start_job under Ray: the driver starts the daemons, through one actor and a task for each node.

The actor is the leader's only rank, and Ray ends it with the driver. Followers end with the leader.
So no worker stays on their nodes, where it would keep the autoscaler from removing an idle node.
"""

import contextlib
import dataclasses
import itertools
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rdmad._errors import DeadlineExceededError, Error, FailedPreconditionError, UnavailableError
from rdmad._launch import folders, messages, ray_lookup
from rdmad._launch.folders import SOCKET_VARIABLE
from rdmad._launch.member import Member
from rdmad._launch.messages import LEADER, Message, Spec
from rdmad._launch.options import Options

_NEW_NODES_INTERVAL_SECONDS = 1
_MOST_CALLS_AT_ONCE = 1000  # Each worker on a new node may wait in `cover`.
_LONGEST_TIMEOUT_SECONDS = 86400  # Ray and threads take no infinite one.


@contextlib.contextmanager
def run(options: Options) -> Iterator[Path]:
    """Yields the folder on the driver's node once every node's daemon is ready."""
    context = ray.get_runtime_context()
    job = context.get_job_id()
    coordinator = (
        ray.remote(_Coordinator)
        .options(
            name=job,
            namespace=ray_lookup.NAMESPACE,
            max_concurrency=_MOST_CALLS_AT_ONCE,
            **_reserving_nothing_on(context.get_node_id()),
        )
        .remote(job, options)
    )
    owner = os.getpid()
    try:
        yield call(coordinator.start.remote())
    finally:
        # After ray.shutdown() the actor has gone already, and a call would start Ray again.
        if os.getpid() == owner and ray.is_initialized():
            with contextlib.suppress(UnavailableError):
                call(coordinator.stop.remote())
            ray.kill(coordinator)


def call(reference: Any) -> Any:
    """As `ray.get`, but it raises only rdmad's own errors."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        raise _explain(error) from None


def _explain(error: Any) -> Error:
    if isinstance(cause := getattr(error, "cause", None), Error):
        return cause
    return UnavailableError(
        f"Ray could not start the job's daemons; check that every node has rdmad: {error}"
    )


def _reserving_nothing_on(node_id: str) -> dict[str, Any]:
    on_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": on_node}


class _Coordinator:
    """The actor. It runs on the driver's node, and is the board on which the cards are posted."""

    def __init__(self, job: str, options: Options) -> None:
        self._job = job
        self._options = options
        self._lock = threading.Lock()
        self._leader: Member | None = None
        self._leader_card: Message = {}
        self._leader_started = threading.Event()
        self._stopping = threading.Event()
        self._numbers = itertools.count(LEADER + 1)
        self._own_node = ray.get_runtime_context().get_node_id()
        self._starts: dict[str, Any] = {}  # The latest task for each other node.

    def start(self) -> Path:
        spec = _spec(self._job, LEADER, self._options)
        self._leader = Member(spec, Path(spec.folder).name, launcher=None)
        while messages.OUTCOME not in (message := self._leader.receive()):
            self._leader_card = message[messages.CARD]
        self._leader_started.set()
        deadline = time.monotonic() + self._options.timeout
        for node_id, task in self._cover_new_nodes().items():
            try:
                _await_start(task, node_id, deadline)
            except Error:
                if node_id in _live_nodes():
                    raise
        threading.Thread(target=self._watch, name="rdmad-nodes", daemon=True).start()
        return Path(spec.folder)

    def cover(self, node_id: str) -> None:
        """A worker calls this if it finds no daemon on its node. It returns once there is one."""
        deadline = time.monotonic() + self._options.timeout
        self._leader_started.wait(min(self._options.timeout, _LONGEST_TIMEOUT_SECONDS))
        with self._lock:
            if node_id == self._own_node or self._stopping.is_set():
                return
            task = self._starts.get(node_id)
            if task is None or ray.wait([task], timeout=0)[0]:  # An earlier start may have failed.
                task = self._start_on(node_id)
        _await_start(task, node_id, deadline)

    def exchange_cards(self, node: int, card: Message) -> Message:
        assert self._leader is not None
        with self._lock:
            self._leader.send({messages.NODE: node, messages.CARD: card})
        return self._leader_card

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
            if self._leader:
                self._leader.leave()

    def _watch(self) -> None:
        while not self._stopping.wait(_NEW_NODES_INTERVAL_SECONDS):
            self._cover_new_nodes()

    def _cover_new_nodes(self) -> dict[str, Any]:
        live = _live_nodes()
        with self._lock:
            new = live - {self._own_node, *self._starts}
            return {node_id: self._start_on(node_id) for node_id in new}

    def _start_on(self, node_id: str) -> Any:
        task = ray.remote(_start_follower).options(max_retries=0, **_reserving_nothing_on(node_id))
        self._starts[node_id] = task.remote(self._job, next(self._numbers), self._options)
        return self._starts[node_id]


def _live_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def _await_start(task: Any, node_id: str, deadline: float) -> None:
    left = max(0, deadline - time.monotonic())
    if not ray.wait([task], timeout=min(left, _LONGEST_TIMEOUT_SECONDS))[0]:
        raise DeadlineExceededError(
            f"the daemon on Ray node {node_id} did not start in time; check that the node can run "
            "tasks and reach the driver's node on any TCP port, or raise timeout="
        )
    call(task)


def _start_follower(job: str, node: int, options: Options) -> None:
    """The task. The supervisor that it starts outlives it, but not the node's raylet."""
    spec = _spec(job, node, options)
    if folders.is_ready(folder := Path(spec.folder)):
        return
    with contextlib.closing(Member(spec, folder.name, ray_lookup.raylet_pid())) as member:
        coordinator = ray.get_actor(job, namespace=ray_lookup.NAMESPACE)
        card = call(coordinator.exchange_cards.remote(node, member.receive()[messages.CARD]))
        member.send({messages.NODE: LEADER, messages.CARD: card})
        member.receive()


def _spec(job: str, node: int, options: Options) -> Spec:
    name = f"{socket.gethostname()}-{node}"
    if named := os.environ.get(SOCKET_VARIABLE):
        raise FailedPreconditionError(
            f"node {name}: Ray's workers have {SOCKET_VARIABLE}={named!r}, so they would not use "
            "the job's daemons; leave out start_job() to use that daemon, or unset the variable"
        )
    return Spec(
        node=node,
        name=name,
        nodes=None,
        ranks=1,
        host=ray.util.get_node_ip_address(),
        folder=str(ray_lookup.folder_here(job)),
        **dataclasses.asdict(options),
    )
