"""The connection to this node's daemon."""

import asyncio
import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Literal, overload

from rdmad import _core, _dcp, _frameworks, _job, _push, _replica
from rdmad._arguments import (
    DEFAULT_TIMEOUT,
    group_names,
    optional_text,
    seconds,
    text,
    texts,
    version_number,
    whole_number,
)
from rdmad._checkpoint import Source
from rdmad._destination import Destination, destination_of, forget_casts
from rdmad._errors import Error, InvalidArgumentError
from rdmad._frameworks import Framework
from rdmad._intake import Module, NamedTensors, take_in
from rdmad._launch import ray_lookup
from rdmad._memo import Memos
from rdmad._name_rules import name_rules
from rdmad._pin import Pin
from rdmad._push import PushHandle
from rdmad._report import FallbackWatch, PullReport, Tensors
from rdmad._staged import Staged
from rdmad._subscription import Subscription
from rdmad._threads import awaitable, in_thread
from rdmad._unmatched import CastWatch
from rdmad._versions import Contents, Reader, VersionInfo, read_contents, read_info, read_reader
from rdmad._wants import Wants

_CLOSE_TIMEOUT = 60.0


def connect(
    socket: str | os.PathLike[str] | None = None, *, namespace: str | None = None
) -> "Client":
    """Connects to this node's daemon.

    Args:
        socket: The daemon's Unix socket. Defaults to RDMAD_SOCKET, or else the socket of this Ray
            job's own daemon (see `start_job`), or else the daemon's default path.
        namespace: Keeps this job's model names apart from other jobs'. Defaults to RDMAD_NAMESPACE.
    """
    if not isinstance(socket, str | os.PathLike | None):
        raise InvalidArgumentError(f"socket is of type {type(socket).__name__}; give a path")
    path = os.fsencode(socket or ray_lookup.find_socket() or "")
    return Client(_core.connect(path, optional_text("namespace", namespace) or ""))


class Client:
    """A connection to this node's daemon, from `connect`.

    Threads may share a client, and it reconnects if the daemon restarts. Timeouts are in seconds,
    and None leaves only the daemon's limit. docs/python.md is the guide.
    """

    def __init__(self, native: _core.Client) -> None:
        self._native = native
        self._fallbacks = FallbackWatch()
        self._casts = CastWatch()
        self._memos = Memos()
        self._subscriptions: weakref.WeakSet[Subscription] = weakref.WeakSet()
        self._pins: dict[object, _core.Pin] = {}
        # Disconnecting aborts uncommitted pushes, so wait for them even if nobody calls close().
        weakref.finalize(self, _close_and_print, native)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            # After Ctrl-C or a cancellation, do not wait for the other ranks.
            interrupted = isinstance(error, KeyboardInterrupt | asyncio.CancelledError)
            self._close(0 if interrupted else _CLOSE_TIMEOUT, failed=_job.is_failure(error))
        except Error as failure:
            if error is None:
                raise
            _print(failure)

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await in_thread(lambda: self.__exit__(kind, error, traceback))

    def push(
        self,
        model: str,
        tensors: Module | Source | NamedTensors,
        *,
        version: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        dtype: Any = None,
        fp8: str | Mapping[str, str | None] | None = None,
        lora: Literal["merge", "adapter"] | None = None,
        run: str | None = None,
        keep: int | None = None,
        aliases: Mapping[str, str] | None = None,
        per_rank: str | Iterable[str] = (),
        metadata: Mapping[str, str] | None = None,
        publication: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> PushHandle:
        """Takes a snapshot of this rank's tensors. You may change them once this returns.

        The call does not wait for other ranks, unless they share FP8 blocks or adapters to merge.
        Such ranks must push at the same time. If an earlier push failed and nobody waited for its
        commit, this push is still made, and then raises the earlier push's error.

        Args:
            model: The name that readers ask for, such as "policy".
            tensors: A torch module, `rdmad.megatron.shards(...)`, a state dict, or (name, tensor)
                pairs. A transformers model is pushed under its checkpoint's names, with its
                configuration. Each tensor from a generator is copied before the next is requested.
                A value may also be a DTensor, a ShardedTensor, a Shard or a list of Shards.
            version: The version's number, usually the step. Defaults to the run's highest number
                plus one. Give it when there are several ranks.
            rank, world_size: Default to rank 0 of 1. A sharded module takes them from its own mesh
                or process group. For a DDP module, only the first rank pushes unless you give
                these.
            dtype: Casts fp32, bf16 and fp16 tensors to one of those three types. A dict maps name
                patterns to types, or to None for no cast. The first matching pattern wins, and "*"
                is tried last. "*" skips the tensors that a transformers model keeps in fp32.
            fp8: Quantises fp32, bf16 and fp16 tensors of two or more dimensions to e4m3, and adds
                their scales. "block" gives a scale to each 128 x 128 block, and "tensor" to the
                whole tensor. A dict maps name patterns, as for `dtype`. `dtype` applies only to the
                tensors that are not quantised.
            lora: For a PEFT model. "merge", the default, pushes the base weights with the adapters
                merged in, and does not change the model. Sharded adapters are exchanged in a
                collective. "adapter" pushes only the active adapter.
            run: An optional label for the series of versions. Defaults to RDMAD_RUN. A new label
                starts a new run, and the previous run's trainer can then no longer push.
            keep: How many versions to keep. Defaults to the daemon's --keep.
            aliases: Extra names, from alias to pushed tensor. Tied weights are found without this.
            per_rank: Name patterns of plain tensors that may differ between ranks. Readers get the
                lowest rank's values.
            metadata: Strings to keep with the version. Only rank 0's are kept.
            publication: Marks the push as not being a step of a training loop. Other jobs may then
                push the model too, and readers still get the version after this process has exited.
            timeout: Limits the wait for memory, and then, separately, each wait for the other
                ranks.

        Returns:
            A handle whose `wait_committed` waits until every rank has pushed.
        """
        rules = name_rules(dtype, per_rank, fp8)
        part = _push.resolve(tensors, rank, world_size, lora)
        rules = part.outline.adjust(rules)
        options = _core.PushOptions(
            version=version_number(version),
            rank=part.rank,
            world_size=part.world_size,
            run=optional_text("run", run) or "",
            keep=0 if keep is None else whole_number("keep", keep, least=1),
            aliases=texts("aliases", aliases),
            metadata=part.outline.metadata(rules) | texts("metadata", metadata),
            timeout=seconds(timeout),
            job=_job.job_id(part.world_size),
            publication=bool(publication),
            expect_fp8=bool(rules.fp8_patterns()),
        )
        pushed = _push.push(self._native, text("model", model), part, options, rules, self._casts)
        self._fallbacks.check_staging(
            pushed.host_staging(), is_planned=pushed.host_staging_is_planned()
        )
        return PushHandle(pushed, self)

    @overload
    def pull(
        self,
        model: str,
        into: Module | NamedTensors,
        *,
        version: int | None = ...,
        run: str | None = ...,
        strict: bool = ...,
        timeout: float | None = ...,
    ) -> PullReport: ...

    @overload
    def pull(
        self,
        model: str,
        *,
        version: int | None = ...,
        run: str | None = ...,
        timeout: float | None = ...,
        framework: Framework | None = ...,
    ) -> Tensors: ...

    def pull(
        self,
        model: str,
        into: Module | NamedTensors | None = None,
        *,
        version: int | None = None,
        run: str | None = None,
        strict: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
        framework: Framework | None = None,
    ) -> PullReport | Tensors:
        """Writes one version to all of `into`, or raises an Error and has written nothing.

        Args:
            model: The name that the trainer pushed.
            into: A torch module, or tensors by name as for `push`.
            version: The version to wait for. Defaults to the newest. A module that is sharded over
                several ranks needs a version, the same on every rank.
            run: Reads only this run's versions. Defaults to RDMAD_RUN. With neither, if the last
                job is over, the call warns and waits for the next job. See docs/runs.md.
            strict: If false, names that the version lacks are left untouched and listed in
                `report.missing`, and an FP8 weight and its scales may be sharded differently. A
                wrong shape or dtype, or an FP8 weight without its scales, is always an error.
            timeout: Limits the wait for the version to commit and to arrive.
            framework: The type of the new tensors, without `into`. Defaults to torch if it has been
                imported, and otherwise to NumPy.

        Returns:
            A PullReport. Without `into`, a dict of every tensor, newly allocated, with the report
                in its `report` attribute.
        """
        destination = destination_of(into, self._memos)
        del into
        return self._pull(
            model,
            destination,
            version=version,
            run=run,
            strict=strict,
            timeout=timeout,
            framework=framework,
            blocks=True,
        )

    def stage(
        self,
        model: str,
        into: Module | NamedTensors | Wants | None = None,
        *,
        version: int | None = None,
        run: str | None = None,
        strict: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Staged:
        """Starts to fetch a version in the background, and returns at once without writing `into`.

        The arguments are those of `pull`. Call `install` on the result to write the tensors. If
        `into` is a `Wants`, call `read` or `install(into)` instead.
        """
        destination = destination_of(into, self._memos)
        del into
        return self._stage_into(model, destination, version, run, strict, timeout)

    def subscribe(
        self,
        model: str,
        into: Module | NamedTensors | Wants | None = None,
        *,
        group: str | None = None,
        rank: int | None = None,
        size: int | None = None,
        run: str | None = None,
        strict: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Subscription:
        """Makes the daemon stage each version as it commits. A slow reader skips to the newest.

        `model`, `into` and `strict` are as for `stage`.

        Args:
            group: Names one inference replica, whose `size` ranks are all offered the same
                versions. By default there is no group, except that the ranks of a sharded module
                form one automatically.
            rank, size: Default to rank 0 of 1. A sharded module takes them from its own mesh or
                process group.
            run: As for `pull`. Once another run has replaced this run, every `poll` and `wait`
                raises.
            timeout: Limits the wait for each version to arrive, once it has committed.
        """
        destination = destination_of(into, self._memos)
        del into
        shards = destination.describe(strict=strict) if destination else None
        membership = _replica.membership(destination, group, rank, size)
        native = self._native.subscribe(
            text("model", model),
            shards,
            membership.group,
            membership.rank,
            membership.size,
            optional_text("run", run),
            bool(strict),
            seconds(timeout),
        )
        subscription = Subscription(native, destination, membership, self._on_arrival)
        self._subscriptions.add(subscription)
        return subscription

    def verify(
        self,
        model: str,
        tensors: Module | Source | NamedTensors,
        version: int | None = None,
        *,
        run: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> list[str]:
        """Returns the names whose bytes differ from the version's, or which the version lacks.

        `tensors` takes the same values as `into` does in `pull`. This process and the nodes that
        hold the version each hash their own copy, so no weights move.
        """
        if isinstance(tensors, Source):
            shards, stale = take_in(dict(tensors.look().tensors), writing=False).shards, list[str]()
        else:
            shards, stale = Destination(tensors).inspect()
        differing = self._native.verify(
            text("model", model),
            shards,
            version_number(version),
            optional_text("run", run),
            seconds(timeout),
        )
        return differing + sorted(set(stale).difference(differing))

    def describe(
        self,
        model: str,
        *,
        version: int | None = None,
        run: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Contents:
        """Waits for a version as `pull` does, and returns its tensors, aliases and metadata."""
        return read_contents(
            self._native.describe(
                text("model", model),
                version_number(version),
                optional_text("run", run),
                seconds(timeout),
            )
        )

    def versions(self, model: str | None = None) -> list[VersionInfo]:
        """Lists the versions of `model`, or of the whole namespace, by name, then oldest first."""
        return [read_info(v) for v in self._native.versions(optional_text("model", model) or "")]

    def pin(
        self,
        model: str,
        version: int | None = None,
        *,
        run: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Pin:
        """Waits for a version as `pull` does, and keeps it available until the Pin is closed.

        Use the result in a `with` block.
        """
        key = object()
        self._pins[key] = self._native.pin(
            text("model", model),
            version_number(version),
            optional_text("run", run),
            seconds(timeout),
        )
        return Pin(self._pins[key], lambda: self._pins.pop(key, None))

    def readers(self, model: str) -> list[Reader]:
        """Lists the connected readers on every node, with the run and version that each serves."""
        return [read_reader(reader) for reader in self._native.readers(text("model", model))]

    def wait_installed(
        self,
        model: str,
        version: int,
        *,
        groups: str | Iterable[str] | None = None,
        count: int | None = None,
        run: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        """Waits until replicas serve `version`, or a later version of the same run.

        A replica is a whole subscription group, or a reader that is in no group. By default this
        waits for every connected replica, and for at least one. On a timeout, the error names the
        replicas that are late.

        Args:
            groups: The names of the groups to wait for.
            count: How many replicas are enough: among `groups` if given, and otherwise among all.
            run: Defaults to RDMAD_RUN, or else the run that this client pushed in, or else the
                current run.
        """
        self._native.wait_installed(
            text("model", model),
            whole_number("version", version, bits=64),
            group_names(groups),
            0 if count is None else whole_number("count", count, least=1),
            optional_text("run", run),
            seconds(timeout),
        )

    def remove(self, model: str, *, version: int | None = None) -> None:
        """Removes one version or, without `version`, the whole model and its numbering."""
        self._native.remove(text("model", model), version_number(version))

    def import_dcp(
        self,
        model: str,
        path: _dcp.StrPath,
        *,
        prefix: str = "",
        rank: int = 0,
        world_size: int = 1,
        **options: Any,
    ) -> PushHandle:
        """Pushes the tensors of a checkpoint that torch.distributed.checkpoint.save wrote.

        torch unpickles the checkpoint, so import only checkpoints that you trust.

        Args:
            prefix: Takes only the names that start with this prefix, such as "model.", and strips
                it from them.
            rank, world_size: Make each process read and push only its share of the tensors.
            options: As for `push`.
        """
        rank, world_size = (
            whole_number("rank", rank),
            whole_number("world_size", world_size, least=1),
        )
        tensors = _dcp.read(path, text("prefix", prefix), rank, world_size)
        return self.push(model, tensors, rank=rank, world_size=world_size, **options)

    def export_dcp(
        self,
        model: str,
        path: _dcp.StrPath,
        *,
        prefix: str = "",
        version: int | None = None,
        run: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> PullReport:
        """Writes a version to a new folder, which torch.distributed.checkpoint.load can read.

        Args:
            prefix: Added before each name. With "model.", the checkpoint loads into {"model":
                state_dict}.
        """
        folder, prefix = _dcp.check_destination(path), text("prefix", prefix)
        native = self._stage(model, None, version, run, True, timeout, observer=True)
        with Staged(native, None, self._on_arrival) as staged:
            del native  # A saved traceback would otherwise keep the version's lease.
            tensors = staged.tensors("torch")
            _dcp.write(folder, tensors, prefix)
            return tensors.report

    def close(self, timeout: float | None = _CLOSE_TIMEOUT) -> None:
        """Waits for pending commits, then disconnects. Raises the first unreported push failure."""
        # Called from a `finally` block during an exception, this counts as a failure.
        self._close(timeout, failed=_job.is_failure(sys.exc_info()[1]))

    async def close_async(self, timeout: float | None = _CLOSE_TIMEOUT) -> None:
        """The awaitable form of `close`."""
        failed = _job.is_failure(sys.exc_info()[1])
        await in_thread(lambda: self._close(timeout, failed=failed))

    push_async = awaitable(push)
    verify_async = awaitable(verify)
    describe_async = awaitable(describe)
    pin_async = awaitable(pin)
    wait_installed_async = awaitable(wait_installed)

    @overload
    async def pull_async(
        self, model: str, into: Module | NamedTensors, **options: Any
    ) -> PullReport: ...

    @overload
    async def pull_async(self, model: str, **options: Any) -> Tensors: ...

    async def pull_async(self, model: str, into: Any = None, **options: Any) -> Any:
        """The awaitable form of `pull`, with the same options."""
        destination = destination_of(into, self._memos)
        del into
        try:
            return await in_thread(lambda: self._pull(model, destination, **options, blocks=False))
        finally:
            forget_casts()

    def _close(self, timeout: float | None, *, failed: bool) -> None:
        for subscription in list(self._subscriptions):
            subscription.close()
        self._pins.clear()
        self._memos.clear()
        self._native.close(seconds(timeout), failed)

    def _pull(
        self,
        model: str,
        into: Destination | None,
        *,
        version: int | None = None,
        run: str | None = None,
        strict: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
        framework: Framework | None = None,
        blocks: bool,
    ) -> PullReport | Tensors:
        chosen = _frameworks.choose(framework)
        _replica.require_version(into, version)
        # A blocked caller cannot move its tensors during the pull, so look them up only once.
        write = into.prepare(strict=strict, during_call=True) if into and blocks else None
        shards = (
            write.prepared_shards() if write else into.describe(strict=strict) if into else None
        )
        native = self._stage(model, shards, version, run, strict, timeout)
        with Staged(native, into, self._on_arrival) as staged:
            del native  # A saved traceback would otherwise keep the version's lease.
            if write:
                return staged._apply(write, is_ending=True)
            if into:
                return staged._apply(staged._prepare(None, during_call=False), is_ending=True)
            return staged._copy(chosen)

    def _stage_into(
        self,
        model: str,
        into: Destination | None,
        version: int | None,
        run: str | None,
        strict: bool,
        timeout: float | None,
        *,
        observer: bool = False,
    ) -> Staged:
        _replica.require_version(into, version)
        shards = into.describe(strict=strict) if into else None
        native = self._stage(model, shards, version, run, strict, timeout, observer=observer)
        return Staged(native, into, self._on_arrival)

    def _stage(
        self,
        model: str,
        shards: _core.PreparedShards | None,
        version: int | None,
        run: str | None,
        strict: bool,
        timeout: float | None,
        *,
        observer: bool = False,
    ) -> _core.Staged:
        return self._native.stage(
            text("model", model),
            shards,
            version_number(version),
            optional_text("run", run),
            bool(strict),
            seconds(timeout),
            observer,
        )

    def _on_arrival(self, report: PullReport) -> None:
        """Warns of slow routes. Holding this bound method also keeps the client open."""
        self._fallbacks.check(report)


def _close_and_print(native: _core.Client) -> None:
    try:
        native.close(_CLOSE_TIMEOUT, _job.is_ending_in_failure())
    except Error as failure:
        _print(failure)


def _print(failure: Error) -> None:
    print(f"rdmad: {failure}", file=sys.stderr)
