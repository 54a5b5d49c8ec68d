"""Mooncake's transfer engine, with its TCP transport and no metadata server."""

import os

from tests.bench.peers.tuning import Tuning


class Mooncake:
    NAME, PACKAGE = "Mooncake", "mooncake-transfer-engine-non-cuda"

    # The fastest that were found on two cores. Without the pool, or row by row, a step takes over
    # six times as long. Writing, smaller slices, more lanes and smaller blocks gained nothing.
    TUNING = Tuning(
        writes=False,
        nap_seconds=0.001,
        environment={
            "MC_TCP_ENABLE_CONNECTION_POOL": "1",
            "MC_TCP_LANES_PER_PEER": "1",
            "MC_TCP_SLICE_SIZE": str(16 * 2**20),
        },
    )

    def __init__(self, _name, tuning, arrays):
        os.environ.update(MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR")
        from mooncake.engine import TransferEngine

        self._tuning, self._started = tuning, []
        self._engine = engine = TransferEngine()
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        addresses = [array.ctypes.data for array in arrays]
        assert engine.batch_register_memory(addresses, [array.nbytes for array in arrays]) == 0
        self._submit = (
            engine.batch_transfer_async_write if tuning.writes else engine.batch_transfer_async_read
        )

    def address(self):
        return f"127.0.0.1:{self._engine.get_rpc_port()}"

    def connect(self, address):
        return address

    def prepare(self, peer, local, remote):
        """Waiting for a batch spins, on a core that the transfer needs. Only a single request can
        be polled, so the last block goes alone, and the spinning starts when that has arrived."""
        columns = [a for a, _ in local], [a for a, _ in remote], [size for _, size in local]
        return [(peer, *(c[part] for c in columns)) for part in (slice(-1), slice(-1, None))]

    def start(self, batch):
        self._started.append([self._submit(*part) for part in batch])
        assert all(self._started[-1]), "Mooncake refused a batch"

    def finish(self):
        for _, last in self._started:
            self._tuning.wait_until(lambda last=last: self._has_arrived(last))
        assert self._engine.get_batch_transfer_status([most for most, _ in self._started]) == 0
        self._started.clear()

    def serve_until(self, work):
        work.wait()  # It has a thread of its own.

    def _has_arrived(self, request):
        status = self._engine.transfer_check_status(request)
        assert status >= 0, "a Mooncake transfer failed"
        return status == 1
