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
        socket: By default RDMAD_SOCKET. Without that, it is the socket of this Ray job's own daemon
            (see `start_job`), or else where a daemon listens by default.
        namespace: Keeps this job's model names apart from others'. By default RDMAD_NAMESPACE.
    """
    if not isinstance(socket, str | os.PathLike | None):
        raise InvalidArgumentError(f"socket is of type {type(socket).__name__}; give a path")
    path = os.fsencode(socket or ray_lookup.find_socket() or "")
    return Client(_core.connect(path, optional_text("namespace", namespace) or ""))


class Client:
    """What `connect` returns. Threads may share it, and it reconnects if the daemon restarts."""

    def __init__(self, native: _core.Client) -> None:
        self._native = native
        self._fallbacks = FallbackWatch()
        self._casts = CastWatch()
        self._memos = Memos()
        self._subscriptions: weakref.WeakSet[Subscription] = weakref.WeakSet()
        self._pins: dict[object, _core.Pin] = {}
        # Leaving aborts what has not committed, so even a program that just ends must wait.
        weakref.finalize(self, _close_and_print, native)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            # Whoever interrupted the block does not want to wait for the other ranks.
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
        """Takes a snapshot of this rank's tensors. Once it returns, they may change.

        It waits for no other rank, unless they share FP8 blocks or adapters to merge: those must
        push at the same time. If an earlier push has failed and nobody waited for it, this one is
        still made, and then raises that error.

        Args:
            tensors: A torch module, `rdmad.megatron.shards(...)`, a state dict, or (name, tensor)
                pairs. A transformers model goes by its checkpoint's names, with its configuration.
                From a generator, each is copied before the next is asked for. A value may be a
                DTensor, a ShardedTensor, a Shard or a list of Shards.
            version: By default one more than the run's highest. With several ranks, give it.
            rank, world_size: By default 0 of 1, or for a sharded module those of its own mesh or
                process group. Of a DDP module, only the first rank pushes unless these are given.
            dtype: Casts fp32, bf16 and fp16 tensors to one of those. A dict gives one for each name
                pattern, or None for no cast: the first match counts, and "*" is tried last.
                That passes over what a transformers model keeps in fp32.
            fp8: Stores such tensors, if they have two dimensions or more, as e4m3, and adds their
                scales: one for each 128 x 128 "block", or for the "tensor". A dict is as for
                `dtype`, which then applies to the rest.
            lora: For a PEFT model. By default "merge", which pushes the base model with the
                adapters merged in, and changes neither. If they are sharded, the ranks share them
                in a collective. "adapter" pushes the active one alone.
            run: A label, by default RDMAD_RUN. A new one fences the last run. None is needed.
            keep: How many versions to keep. By default, the daemon's setting.
            aliases: Further names for pushed tensors. Tied weights are found without this.
            per_rank: Patterns for plain tensors that may differ by rank. Readers get the lowest's.
            metadata: Kept with the version, from rank 0.
            publication: It is no step of a loop, so others may push the model too, and readers get
                it after this process has gone.
            timeout: For memory, and then for each wait for the other ranks.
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
            into: A module, or values as for `push`. Without it, returns every tensor, new.
            version: Waits for that one. By default, takes the newest. A module that is sharded over
                several ranks needs one, the same on all.
            run: Only this run's versions. By default RDMAD_RUN. With neither, a job that is over
                is not read: this warns, and waits for the next.
            strict: If false, names that the version lacks are left alone and listed in the report.
                A wrong shape or dtype is an error either way, as is an FP8 weight without its
                scales, but those two may then be cut differently.
            timeout: For the version to commit and to arrive.
            framework: Of new tensors. By default torch if it has been imported, or else NumPy.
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
        """Starts to fetch what `pull` would, and returns at once, having written nothing.

        With `Wants` in place of memory, the result is for `Staged.read`, or `install(into)`.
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
        """Has the daemon stage each version as it commits. A slow reader skips to the newest.

        Args:
            group: Names one replica, whose `size` ranks are all offered the same versions. By
                default there is none, but the ranks of a sharded module form one by themselves.
            rank, size: By default 0 of 1, or for a sharded module those of its own mesh or
                process group.
            run: As for `pull`. Once another run has fenced it, every poll and wait raises.
            timeout: For each version to arrive, once it has committed.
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
        """Returns the names whose bytes differ from that version's, or which it lacks.

        Each side hashes its own, so no weights move. `tensors` is as `into` is for `pull`.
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
        """Waits for a version as `pull` does, and says what it holds."""
        return read_contents(
            self._native.describe(
                text("model", model),
                version_number(version),
                optional_text("run", run),
                seconds(timeout),
            )
        )

    def versions(self, model: str | None = None) -> list[VersionInfo]:
        """Lists those of one model, or of the whole namespace, by name and then oldest first."""
        return [read_info(v) for v in self._native.versions(optional_text("model", model) or "")]

    def pin(
        self,
        model: str,
        version: int | None = None,
        *,
        run: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Pin:
        """Waits for a version as `pull` does, and keeps it from retiring. Use it in a `with`."""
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
        """Waits until replicas serve that version, or a later one. A timeout names who is late.

        A replica is a whole group, or a reader that is in none. By default this waits for all that
        are connected, and for one at least.

        Args:
            count: How many will do: of `groups`, or else of any.
            run: By default RDMAD_RUN, or else the current one.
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
        """Removes one version, or else the model, whose numbers may then start again."""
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

        torch unpickles the checkpoint, so it must be one that you trust.

        Args:
            prefix: Takes only names that start so, such as "model.", and drops that from them.
            rank: With `world_size`, reads and pushes only a share of the tensors.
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
        """Writes a version to a new folder, which torch.distributed.checkpoint.load reads.

        Args:
            prefix: Goes before each name. With "model.", it loads into {"model": state_dict}.
        """
        folder, prefix = _dcp.check_destination(path), text("prefix", prefix)
        native = self._stage(model, None, version, run, True, timeout, observer=True)
        with Staged(native, None, self._on_arrival) as staged:
            del native  # A traceback that is kept must not keep the lease.
            tensors = staged.tensors("torch")
            _dcp.write(folder, tensors, prefix)
            return tensors.report

    def close(self, timeout: float | None = _CLOSE_TIMEOUT) -> None:
        """Waits for pending commits, and raises the first failure that nobody has been told of."""
        self._close(timeout, failed=_job.is_failure(sys.exc_info()[1]))  # As in a `finally`.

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
        # A caller that is blocked moves nothing meanwhile, so one look at the memory will do.
        write = into.prepare(strict=strict, during_call=True) if into and blocks else None
        shards = (
            write.prepared_shards() if write else into.describe(strict=strict) if into else None
        )
        native = self._stage(model, shards, version, run, strict, timeout)
        with Staged(native, into, self._on_arrival) as staged:
            del native  # A traceback that is kept must not keep the lease.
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
        """As a bound method, this also keeps the client open for whatever it has started."""
        self._fallbacks.check(report)


def _close_and_print(native: _core.Client) -> None:
    try:
        native.close(_CLOSE_TIMEOUT, _job.is_ending_in_failure())
    except Error as failure:
        _print(failure)


def _print(failure: Error) -> None:
    print(f"rdmad: {failure}", file=sys.stderr)
