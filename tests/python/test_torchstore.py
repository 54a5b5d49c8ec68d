import asyncio
import dataclasses
import os
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import rdmad
import rdmad.torchstore as ts
from rdmad.torchstore._store import forget, store_named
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


def become(role):
    asyncio.run(ts.client(role=role, group=0 if role is ts.RankRole.REQUESTER else None))


@pytest.fixture
def publishers(ranks):
    ranks.run(become, ts.RankRole.PUBLISHER)
    become(ts.RankRole.REQUESTER)
    return ranks


def stage_of(step, rank):
    return dict(list(weights(step).items())[10 * rank : 10 * rank + 10])


def put_stage(step):
    asyncio.run(ts.put_state_dict(stage_of(step, dist.get_rank()), "policy"))


def get_policy(*arguments, **options):
    return asyncio.run(ts.get_state_dict("policy", *arguments, **options))


def test_every_stages_put_is_kept_through_a_restart_and_a_delete(publishers, pair):
    for step in range(1, 7):
        if step == 3:
            publishers.run(use, pair[1].socket)
            publishers.run(become, ts.RankRole.PUBLISHER)
        if step == 5:
            asyncio.run(ts.delete("policy"))
        publishers.run(put_stage, step)
        assert same(get_policy(weights(0)), weights(step))
    assert len(pair[0].ctl("ls")["versions"]) == 1


def put_after_a_failure_on_rank_1():
    """Rank 1 fails at step 2 and goes on to step 3, while rank 0 is still at step 2."""
    if dist.get_rank() == 1:
        with pytest.raises(rdmad.InvalidArgumentError):
            asyncio.run(ts.put_state_dict({"w": torch.ones(2, device="meta")}, "policy"))
    put = ts.put_state_dict(stage_of(2 + dist.get_rank(), dist.get_rank()), "policy")
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(put, 0.5))


def test_stages_of_different_steps_are_never_read_together(publishers):  # WHOLE
    publishers.run(put_stage, 1)
    publishers.run(put_after_a_failure_on_rank_1)
    assert same(get_policy(), weights(1))
    publishers.run(die)


def die():
    """Closing would wait a minute for the puts that cannot commit."""
    with raises(rdmad.DeadlineExceededError, f"waiting for rank {1 - dist.get_rank()}"):
        store_named("TorchStore")._client._close(0, failed=True)


def test_another_job_cannot_put_a_live_trainers_key(publishers):  # CURRENT
    for step, role in enumerate([ts.RankRole.PUBLISHER, None, ts.RankRole.PUBLISHER]):
        forget("TorchStore")
        become(role)
        publishers.run(put_stage, step)
        with raises(rdmad.FailedPreconditionError, "RDMAD_NAMESPACE"):
            asyncio.run(ts.put_state_dict(weights(9), "policy"))
        assert same(get_policy(), weights(step))


def test_publishers_take_over_a_key_that_an_earlier_job_put_without_a_role(publishers):
    asyncio.run(ts.put_state_dict(weights(9), "policy"))
    forget("TorchStore")
    publishers.run(put_stage, 1)
    assert same(get_policy(), weights(1))


def put_one_name_from_both_stages():
    with raises(rdmad.InvalidArgumentError, "'layers.0.w'", "different values"):
        state = {"layers.0.w": torch.full((2,), dist.get_rank())}
        asyncio.run(ts.put_state_dict(state, "policy"))


def test_stages_that_give_one_name_to_two_tensors_are_refused(publishers):
    publishers.run(put_one_name_from_both_stages)
    assert not asyncio.run(ts.exists("policy"))


def put_nested_stages():
    rank = dist.get_rank()
    own = {"w": torch.full((2,), rank), "none": torch.empty(0, dtype=torch.long), "tag": str(rank)}
    asyncio.run(ts.put_state_dict({"stages": {f"s{rank}": own}, "first": rank}, "policy"))
    asyncio.run(ts.put_state_dict({"w": torch.ones(2)} if rank else {}, "adapters"))


def test_a_later_stage_keeps_its_nesting_and_objects_and_a_stage_may_have_nothing(publishers):
    publishers.run(put_nested_stages)
    got = get_policy()
    assert (list(got), got["first"]) == (["stages", "first"], 0)
    for rank in (0, 1):
        stage = got["stages"][f"s{rank}"]
        assert stage.pop("tag") == str(rank)
        assert same(stage, {"w": torch.full((2,), rank), "none": torch.empty(0, dtype=torch.long)})
    assert same(asyncio.run(ts.get_state_dict("adapters")), {"w": torch.ones(2)})


def test_a_requester_gets_only_what_it_asks_for_and_was_put(publishers, pair):
    publishers.run(put_stage, 1)
    into = {"layers.19.w": torch.nn.Parameter(torch.zeros(7, 6)), "frozen": torch.ones(3)}
    got = get_policy(into, strict=False)
    assert list(got) == ["layers.19.w"]
    assert got["layers.19.w"] is into["layers.19.w"]
    assert torch.equal(into["layers.19.w"], weights(1)["layers.19.w"])
    assert same(into["frozen"], torch.ones(3))
    assert pair[0].ctl("status")["bytes_received"] == into["layers.19.w"].nbytes
    assert get_policy({"frozen": torch.ones(3)}, strict=False) == {}
    with raises(rdmad.InvalidArgumentError, "differ in ['frozen']"):
        get_policy(into)


def put_staged_on_the_cpu():
    """As torchtitan stages them: the mesh is the GPUs', and the local tensors are the host's."""
    mesh = DeviceMesh("cuda", [0, 1], _init_backend=False, _rank=dist.get_rank())
    state = {}
    for name, tensor in sharded(weights(1), Shard(0)).items():
        spec = dataclasses.replace(tensor._spec, mesh=mesh)
        state[name] = DTensor(tensor.to_local(), spec, requires_grad=False)
    asyncio.run(ts.put_state_dict(state, "policy"))


def test_dtensors_of_a_cuda_mesh_may_lie_on_the_cpu(publishers):
    publishers.run(put_staged_on_the_cpu)
    assert same(get_policy(), weights(1))


def test_preserved_keys_are_not_cast(store):
    state = {name: torch.rand(2) for name in ("w", "bias[0]", "bias0")} | {"e": torch.empty(0)}
    options = {"transfer_dtype": torch.bfloat16, "preserve_dtype_keys": {"bias[0]", "e", "absent"}}
    asyncio.run(ts.put_state_dict(state, "policy", **options))
    assert same(get_policy(), state | {name: state[name].bfloat16() for name in ("w", "bias0")})


def put_stage_without_a_role():
    try:
        asyncio.run(ts.put_state_dict(stage_of(1, dist.get_rank()), "stages"))
    except rdmad.FailedPreconditionError as error:
        return str(error)
    return None


def put_whole_without_a_role():
    asyncio.run(ts.put_state_dict(weights(1), "whole"))


def test_stages_without_a_role_are_refused_and_replicas_are_not(ranks):  # CURRENT
    [refusal] = filter(None, ranks.run(put_stage_without_a_role))
    assert "client(role=RankRole.PUBLISHER)" in refusal
    ranks.run(put_whole_without_a_role)
    assert same(asyncio.run(ts.get_state_dict("whole")), weights(1))


def test_a_client_has_the_calls_of_its_store(store):
    async def run():
        other = await ts.client("own")
        await other.put("key", 7)
        assert (await other.get("key"), await ts.keys()) == (7, [])
        await ts.shutdown("own")

    asyncio.run(run())
