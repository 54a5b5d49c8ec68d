"""NIXL, with its UCX backend held to TCP."""

import os

import numpy as np

from tests.bench.peers.tuning import Tuning


def _descriptors(blocks):
    return np.array([(address, size, 0) for address, size in blocks], np.uint64)


class Nixl:
    NAME, PACKAGE = "NIXL", "nixl-cu13"

    # The fastest that were found on two cores. UCX writes in place, but copies what it reads.
    # NIXL's progress thread spins, which doubles a step, and going row by row triples it. Fixed
    # socket buffers, smaller blocks, a pool of threads and no error handling gained nothing.
    TUNING = Tuning(
        writes=True, environment={"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
    )

    def __init__(self, name, tuning, arrays):
        os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
        import nixl_cu13 as nixl

        self._tuning, self._started = tuning, []
        self._has_thread = tuning.options.get("progress_thread", False)
        config = nixl.nixl_agent_config(enable_prog_thread=self._has_thread, backends=[])
        self._agent = nixl.nixl_agent(name, config)
        self._agent.create_backend("UCX", tuning.options.get("backend", {}))
        self._agent.register_memory([(a.ctypes.data, a.nbytes, 0, "") for a in arrays], "DRAM")

    def address(self):
        return self._agent.get_agent_metadata()

    def connect(self, address):
        return self._agent.add_remote_agent(address)

    def prepare(self, peer, local, remote):
        """A request can be posted again and again."""
        sides = [self._agent.get_xfer_descs(_descriptors(b), "DRAM") for b in (local, remote)]
        return self._agent.initialize_xfer("WRITE" if self._tuning.writes else "READ", *sides, peer)

    def start(self, batch):
        assert self._agent.transfer(batch) != "ERR", "NIXL refused a batch"
        self._started.append(batch)

    def finish(self):
        while self._started:
            self._tuning.wait_until(lambda: self._has_arrived(self._started[-1]))
            self._started.pop()

    def serve_until(self, work):
        """Over TCP, the passive side must make progress too. Asking for notifications does that."""
        if not self._has_thread:
            self._tuning.wait_until(lambda: self._agent.get_new_notifs() or work.is_completed())
        work.wait()

    def _has_arrived(self, batch):
        state = self._agent.check_xfer_state(batch)
        assert state != "ERR", "a NIXL transfer failed"
        return state == "DONE"
