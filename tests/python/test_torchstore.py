import asyncio
import os
import types

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import rdmad
import rdmad.torchstore as ts
from rdmad.torchstore._store import forget
from rdmad.torchstore.transport.buffers import rdma_available
from tests.python.helpers import raises, same
from tests.python.ranks import Ranks
from tests.system.helpers import eventually


def weights(step):
    generator = torch.Generator().manual_seed(step)
    return {f"layers.{i}.w": torch.randn(7, 6, generator=generator) for i in range(20)}


def sharded(state, placement):
    mesh = init_device_mesh("cpu", (2,))
    return {name: distribute_tensor(tensor, mesh, [placement]) for name, tensor in state.items()}


def use(socket):
    os.environ["RDMAD_SOCKET"] = str(socket)
    forget("TorchStore")


@pytest.fixture
def store(pair, monkeypatch):
    monkeypatch.setenv("RDMAD_SOCKET", str(pair[0].socket))
    asyncio.run(ts.initialize(strategy=ts.LocalRankStrategy(), mesh=object()))
    yield
    asyncio.run(ts.shutdown())
    for daemon in pair:  # BOUNDED
        eventually(lambda node=daemon: node.ctl("status")["memory"]["used_bytes"] == 0)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    with Ranks(2, tmp_path_factory.mktemp("ranks") / "store") as started:
        yield started


@pytest.fixture
def ranks(two_ranks, pair, store):
    two_ranks.run(use, pair[1].socket)
    return two_ranks


def forge_push(step, version):
    async def push():
        for name, value in (sharded(weights(step), Shard(0)) | {"buffer": torch.ones(3)}).items():
            await ts.put(f"policy_ver_{version:010d}.{name}", value)

    asyncio.run(push())


@pytest.mark.parametrize("reuse", [False, True], ids=["new-keys", "step-mod-2"])
def test_torchforges_sequence_of_calls(ranks, reuse):  # Cases 1 and 2
    async def update_generator(prefix):
        keys = await ts.keys(prefix)
        assert f"{prefix}.dcp_whole_state_dict" not in keys
        return {key.removeprefix(f"{prefix}."): await ts.get(key) for key in keys}

    async def drop(prefix):
        for key in await ts.keys(prefix):
            await ts.delete(key)
        assert await ts.keys(prefix) == []

    assert rdma_available()
    for step in range(1, 5):
        version = step % 2 if reuse else step
        ranks.run(forge_push, step, version)
        got = asyncio.run(update_generator(f"policy_ver_{version:010d}"))
        assert same(got, weights(step) | {"buffer": torch.ones(3)})
        if step >= 2 and not reuse:
            asyncio.run(drop(f"policy_ver_{step - 1:010d}"))


def titan_round_trip(step):
    state = {"model": sharded(weights(step), Shard(0)), "step": step}
    asyncio.run(ts.put_state_dict(state, "policy", transfer_dtype=torch.bfloat16))
    for placement, dtype in ((Shard(1), torch.bfloat16), (Replicate(), torch.float32)):
        zeros = {name: torch.zeros(7, 6, dtype=dtype) for name in weights(0)}
        into = {"model": sharded(zeros, placement), "step": None}
        got = asyncio.run(ts.get_state_dict("policy", into))
        assert got["step"] == step
        for name, tensor in weights(step).items():
            assert got["model"][name] is into["model"][name]
            assert same(got["model"][name].full_tensor(), tensor.bfloat16().to(dtype))


def test_one_key_for_every_steps_state_dict_with_dtensors_on_both_sides(ranks):
    for step in (1, 2, 3):
        ranks.run(titan_round_trip, step)
    got = asyncio.run(ts.get_state_dict("policy"))
    assert same(got["model"], {name: t.bfloat16() for name, t in weights(3).items()})
    with raises(rdmad.InvalidArgumentError, "differ in", "strict=False"):
        asyncio.run(ts.get_state_dict("policy", {"step": 0}))
    assert asyncio.run(ts.get_state_dict("policy", {"step": 0}, strict=False))["step"] == 3


def test_objects_slices_batches_and_odd_keys(store):
    async def run():
        odd = ["", "..", "a/b//c", "é\n%41", "v1.w", "v10.w"]
        await ts.put_batch({key: {"key": key} for key in odd})
        assert await ts.get_batch(odd) == {key: {"key": key} for key in odd}
        assert await ts.keys() == sorted(odd)
        assert await ts.keys("v1") == ["v1.w"]
        assert await ts.keys(store_name="another") == []

        table, into = torch.arange(12.0).reshape(3, 4), torch.zeros(3, 4)
        await ts.put("v1.w", table)
        box = types.SimpleNamespace(offsets=(1, 2), local_shape=(2, 2))
        assert same(await ts.get("v1.w", tensor_slice_spec=box), table[1:, 2:])
        with pytest.raises(KeyError):
            await ts.get_batch({"v1.w": into, "absent": None})
        assert not into.any()
        assert await ts.get("v1.w", into) is into
        assert same(into, table)

        await ts.delete_batch(["v1.w", "absent"])
        assert not await ts.exists("v1.w")
        for call in (ts.get, ts.delete):
            with pytest.raises(KeyError):
                await call("v1.w")

    asyncio.run(run())


@pytest.mark.parametrize("empty", [torch.empty(0), torch.empty(0, 4, dtype=torch.long)], ids=str)
def test_empty_tensors_are_not_taken_for_placeholders(store, empty):
    async def run():
        await ts.put("one", empty)
        assert same(await ts.get("one"), empty)
        assert await ts.get("one", empty) is empty
        box = types.SimpleNamespace(offsets=(0,) * empty.ndim, local_shape=empty.shape)
        assert same(await ts.get("one", tensor_slice_spec=box), empty)
        with raises(rdmad.InvalidArgumentError, "shape"):
            await ts.get("one", torch.ones(3))

        empties = {f"{i}.weight": empty.clone() for i in range(9)} | {"value": empty}
        for state in (empties, empties | {"w": torch.ones(2)}):
            await ts.put_state_dict(state, "many")
            assert same(await ts.get_state_dict("many"), state)
            await ts.put_state_dict(state, "many", transfer_dtype=torch.bfloat16)
            cast = {k: t.bfloat16() if t.is_floating_point() else t for k, t in state.items()}
            assert same(await ts.get_state_dict("many"), cast)
            assert same(await ts.get_state_dict("many", state), state)

    asyncio.run(run())


def put_empty_dtensor():
    state = sharded({"w": torch.empty(0, 2)}, Shard(0))
    asyncio.run(ts.put_state_dict(state, "empty"))
    assert asyncio.run(ts.get_state_dict("empty", state))["w"] is state["w"]


def test_an_empty_dtensor_is_put_by_all_of_its_ranks(ranks):
    ranks.run(put_empty_dtensor)
    assert same(asyncio.run(ts.get_state_dict("empty")), {"w": torch.empty(0, 2)})


def race(count):
    async def run():
        await asyncio.gather(*(ts.put("raced", torch.full((4,), i)) for i in range(count)))

    asyncio.run(run())


def test_puts_of_one_key_may_race_within_and_between_nodes(ranks):
    async def run():
        await asyncio.gather(asyncio.to_thread(ranks.run, race, 4), asyncio.to_thread(race, 4))
        return await ts.get("raced")

    assert len(set(asyncio.run(run()).tolist())) == 1
