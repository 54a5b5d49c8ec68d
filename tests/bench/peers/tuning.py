"""How a route uses its engine."""

import dataclasses
import os
import time


@dataclasses.dataclass(frozen=True)
class Tuning:
    writes: bool  # The trainers write. Otherwise the servers read.
    block_bytes: int = 2**30  # Longer runs are cut.
    by_rows: bool = False  # Strided views go row by row. Otherwise the trainer packs them first.
    nap_seconds: float = 0  # Between polls. With none, the core is only offered to others.
    options: dict = dataclasses.field(default_factory=dict)  # The engine's own.
    environment: dict = dataclasses.field(default_factory=dict)

    def wait_until(self, done):
        while not done():
            time.sleep(self.nap_seconds) if self.nap_seconds else os.sched_yield()
