"""The trainer's side of vLLM's weight-transfer API."""

import glob
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from vllm.distributed.weight_transfer import WeightTransferTrainerFactory, base

import rdmad
from rdmad._module import Weights

_POLL_SECONDS = 0.05
_UPDATE_OPTIONS = ("model", "run", "strict", "timeout", "verify", "in_flight", "keep_caches")


@dataclass(kw_only=True)
class TrainerInitInfo(base.TrainerInitInfo):
    """The `init_info` for vLLM's `WeightTransferTrainerFactory.trainer_init`. Give `rank` too.

    `world_size`, `model`, `run`, `dtype`, `fp8` and `timeout` are as for `Client.push`.
    docs/serving.md describes the other fields, which are options of an update.
    """

    backend: ClassVar[str] = "rdmad"

    world_size: int = 1
    model: str = "policy"
    run: str | None = None
    dtype: Any = None
    fp8: Any = None
    strict: bool = True
    timeout: float = 300
    verify: bool | None = None
    in_flight: str = "continue"
    keep_caches: bool = False


class _TrainerEngine(base.TrainerWeightTransferEngine):
    init_info_cls = TrainerInitInfo

    def __init__(self, info: Any, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._info = info
        self._daemon = rdmad.connect()
        self._staged: dict[str, Any] | None = None

    @classmethod
    def trainer_init(cls, init_info: Any, *, client: Any, source: Any = None) -> "_TrainerEngine":
        if source is None:
            raise rdmad.InvalidArgumentError("give a source, such as ModuleSource(model)")
        return cls(init_info, client, source)

    def stage_weights(self, version: int | None = None) -> None:
        """Pushes, and returns once the servers have their slices. They go on generating."""
        info, self._staged = self._info, None
        tensors, per_rank = self._choose_tensors()
        pushed = self._daemon.push(
            info.model,
            tensors,
            version=version,
            rank=info.rank,
            world_size=info.world_size,
            run=info.run,
            dtype=info.dtype,
            fp8=info.fp8,
            per_rank=per_rank,
            timeout=info.timeout,
        )
        pushed.wait_committed()  # So every rank's next default version is the same.
        request = {name: getattr(info, name) for name in _UPDATE_OPTIONS}
        request["version"] = pushed.version
        if self.is_sender:
            # A waiting worker does not generate, so do most of the waiting here.
            self.client.init_weight_transfer_engine(request | {"wait": False})
            self._await_fetches(pushed.version)
            self.client.init_weight_transfer_engine(request)
        self._staged = request

    def send_weights(self) -> None:
        """Makes the servers load what `stage_weights` staged, and calls that first if needed."""
        if self._staged is None:
            self.stage_weights()
        request, self._staged = self._staged, None
        if self.is_sender and request is not None:
            self.client.start_weight_update()
            self.client.update_weights(request)
            self.client.finish_weight_update(str(request["version"]))

    def shutdown(self) -> None:
        self._daemon.close()

    def _await_fetches(self, version: int) -> None:
        deadline = time.monotonic() + self._info.timeout
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            listed = self._daemon.versions(self._info.model)
            if not any(entry.fetching for entry in listed if entry.version == version):
                return

    def _choose_tensors(self) -> tuple[Any, list[str]]:
        """Returns the tensors to push, and patterns of the buffers that may differ by rank.

        A ModuleSource is replaced by its module, because the source leaves out buffers and does not
        use a checkpoint's names.
        """
        if type(self.source) is not base.ModuleSource:
            return self._list_tensors(), []
        module = self.source._module
        keys = _last_words(module.named_buffers()) - _last_words(module.named_parameters())
        is_needed = self.rank == 0 or Weights(module).ranks()
        return module if is_needed else {}, [f"*.{glob.escape(key)}" for key in sorted(keys)]

    def _list_tensors(self) -> Iterator[tuple[str, Any]]:
        """Yields this rank's share.

        If several ranks hold the same data, only the first pushes it.
        """
        declared = {meta.name: meta for meta in self.source.metadata}
        is_local = self.source.implements_iter_local()
        for name, tensor in self.source.iter_local() if is_local else self.source.iter_full():
            meta = declared[name]
            if is_local and meta.placements is not None:
                if (offset := _find_offset(meta, self.rank)) is not None:
                    yield name, rdmad.Shard(tensor, meta.shape, offset)
            elif self.rank == (meta.owners or (0,))[0]:
                yield name, tensor


def _last_words(named: Iterator[tuple[str, Any]]) -> set[str]:
    return {name.rpartition(".")[2] for name, _ in named}


def _find_offset(meta: Any, rank: int) -> list[int] | None:
    """Returns the offset of a rank's piece, or None if an earlier rank holds the same piece."""
    offset, extent = [0] * len(meta.shape), list(meta.shape)
    position, ranks_below = meta.owners.index(rank), len(meta.owners)
    for size, placement in zip(meta.mesh_shape, meta.placements, strict=True):
        ranks_below //= size
        index, position = divmod(position, ranks_below)
        if isinstance(placement, base.Shard):
            chunk = -(-extent[placement.dim] // size)
            start = min(index * chunk, extent[placement.dim])
            offset[placement.dim] += start
            extent[placement.dim] = min(chunk, extent[placement.dim] - start)
        elif index > 0:
            return None
    return offset


WeightTransferTrainerFactory.register_engine(TrainerInitInfo.backend, _TrainerEngine)
