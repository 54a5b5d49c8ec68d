"""A rank's connection to its daemon."""

import threading

from rdmad._client import Client, connect


class Connection:
    """A client that connects when it is first needed. Any thread may use it."""

    def __init__(self) -> None:
        self._client: Client | None = None
        self._lock = threading.Lock()

    def client(self) -> Client:
        with self._lock:
            self._client = self._client or connect()
            return self._client

    def close(self) -> None:
        """Disconnects, which removes this rank from `readers`. A later call connects again."""
        with self._lock:
            client, self._client = self._client, None
        if client is not None:
            client.close()
