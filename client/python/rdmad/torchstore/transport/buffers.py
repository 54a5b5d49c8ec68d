"""As in TorchStore."""


def rdma_available() -> bool:
    """Always true. Callers would otherwise bypass the store, and rdmad falls back by itself."""
    return True
