"""As in TorchStore."""


def rdma_available() -> bool:
    """Always true. Callers bypass the store without it, and rdmad does its own falling back."""
    return True
