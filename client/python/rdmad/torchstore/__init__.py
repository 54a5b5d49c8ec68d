"""TorchStore's API on rdmad: `import rdmad.torchstore as ts`. See docs/torchstore.md."""

import asyncio
import enum
import functools
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from rdmad._threads import in_thread
from rdmad.torchstore._roles import RankRole
from rdmad.torchstore._store import Store, forget, store_named

__all__ = [
    "ClientType",
    "ControllerStorageVolumes",
    "HostStrategy",
    "LocalRankStrategy",
    "RankRole",
    "SingletonStrategy",
    "TorchStoreStrategy",
    "client",
    "delete",
    "delete_batch",
    "exists",
    "get",
    "get_batch",
    "get_state_dict",
    "initialize",
    "keys",
    "put",
    "put_batch",
    "put_state_dict",
    "shutdown",
]

_DEFAULT = "TorchStore"


class TorchStoreStrategy:
    """Accepted and ignored: a value lives with the daemon of the node that put it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


LocalRankStrategy = HostStrategy = SingletonStrategy = ControllerStorageVolumes = TorchStoreStrategy


class ClientType(str, enum.Enum):
    """Accepted and ignored: each process's role decides how it puts and gets."""

    STANDARD = "standard"
    ROUTING = "routing"


async def initialize(
    num_storage_volumes: int = 1,
    strategy: Any = None,
    store_name: str = _DEFAULT,
    mesh: Any = None,
    client_type: ClientType = ClientType.STANDARD,
) -> None:
    """Checks that this node's daemon answers. Other processes need not call it."""
    await _call(store_name, Store.keys, None)


async def client(
    store_name: str = _DEFAULT, *, role: RankRole | str | None = None, group: int | None = None
) -> Any:
    """Sets this process's role until `shutdown`, and returns the store's calls for single keys.

    Args:
        role: As a publisher, every rank of torch.distributed puts its part of each state dict. A
            requester gets only the entries of the state dict that it passes in.
        group: Accepted and ignored.
    """
    store = await in_thread(lambda: store_named(store_name))
    if role is not None:
        store.role = RankRole(role)
    calls = (put, put_batch, get, get_batch, keys, exists, delete, delete_batch)
    return types.SimpleNamespace(
        **{call.__name__: functools.partial(call, store_name=store_name) for call in calls}
    )


async def shutdown(store_name: str = _DEFAULT) -> None:
    """Deletes every key of the store."""
    await delete_batch(await keys(store_name=store_name), store_name=store_name)
    forget(store_name)


async def put(key: str, value: Any, store_name: str = _DEFAULT) -> None:
    """Stores a value. Returns once it is readable: for a DTensor, once all ranks have put it."""
    await _call(store_name, Store.put, key, value)


async def put_batch(entries: Mapping[str, Any], store_name: str = _DEFAULT) -> None:
    for key in sorted(entries):  # Ranks wait for each other, so they must agree on the order.
        await put(key, entries[key], store_name)


async def get(
    key: str, inplace_tensor: Any = None, tensor_slice_spec: Any = None, store_name: str = _DEFAULT
) -> Any:
    return await _call(store_name, Store.get, key, inplace_tensor, tensor_slice_spec)


async def get_batch(keys: Iterable[str], store_name: str = _DEFAULT) -> dict[str, Any]:
    """Gets several keys. `keys` may map each to a tensor to fill.

    If any key is missing, no tensor is filled.
    """
    wanted = dict(keys) if isinstance(keys, Mapping) else dict.fromkeys(keys)
    await asyncio.gather(*(_call(store_name, Store.require, key) for key in wanted))
    values = await asyncio.gather(*(get(k, into, None, store_name) for k, into in wanted.items()))
    return dict(zip(wanted, values, strict=True))


async def put_state_dict(
    state_dict: Mapping[str, Any],
    key: str,
    store_name: str = _DEFAULT,
    direct_rdma: bool = False,
    transfer_dtype: Any = None,
    preserve_dtype_keys: Collection[str] = frozenset(),
) -> None:
    """Stores a state dict atomically, so that no reader gets tensors of two steps.

    A publisher's put returns once every publisher has put its part, such as its pipeline stage.
    """
    await _call(
        store_name, Store.put_state_dict, key, state_dict, transfer_dtype, preserve_dtype_keys
    )


async def get_state_dict(
    key: str,
    user_state_dict: Mapping[str, Any] | None = None,
    strict: bool = True,
    store_name: str = _DEFAULT,
    direct_rdma: bool = False,
) -> Any:
    """Fills the given tensors in place. Entries that nobody put are untouched and not returned."""
    return await _call(store_name, Store.get_state_dict, key, user_state_dict, strict)


async def keys(prefix: str | None = None, *, store_name: str = _DEFAULT) -> list[str]:
    """Lists keys. A prefix matches whole dotted parts: "v1" finds "v1.w", but not "v10.w"."""
    return list(await _call(store_name, Store.keys, prefix))


async def exists(key: str, store_name: str = _DEFAULT) -> bool:
    return bool(await _call(store_name, Store.exists, key))


async def delete(key: str, *, store_name: str = _DEFAULT) -> None:
    if not await _call(store_name, Store.delete, key):
        raise KeyError(key)


async def delete_batch(keys: Iterable[str], *, store_name: str = _DEFAULT) -> None:
    """Deletes the keys, and ignores those that are missing."""
    for key in keys:
        await _call(store_name, Store.delete, key)


async def _call(store_name: str, method: Any, *arguments: Any) -> Any:
    return await in_thread(lambda: method(store_named(store_name), *arguments))
