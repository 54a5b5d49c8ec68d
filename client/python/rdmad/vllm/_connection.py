"""A worker's one client, which lasts as long as the worker does.

So the daemon knows that a replica which has only loaded is still serving, and knows it for the same
reader when it is updated.
"""

import functools
import os

import rdmad


@functools.cache
def worker_client() -> rdmad.Client:
    return rdmad.connect()


os.register_at_fork(after_in_child=worker_client.cache_clear)
