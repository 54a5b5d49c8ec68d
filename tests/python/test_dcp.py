"""The store, rdmactl and the client, against torch.distributed.checkpoint itself."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import rdmad
from tests.python.ranks import Ranks
from tests.system.helpers import fails


def whole():
    torch.manual_seed(0)
    embedding = torch.randn(301, 130).bfloat16()
    return {
        "embed": embedding,
        "head": embedding,
        "wide": torch.randn(3, 70_000),
        "one_row": torch.randn(1, 6),
        "fp8": torch.randn(8, 8).to(torch.float8_e4m3fn),
        "norm": torch.randn(7).half(),
        "step": torch.tensor(12),
    }


def untied():
    return {name: tensor.clone() for name, tensor in whole().items()}


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


def same(tensors, expected):
    return {k: bits(t) for k, t in tensors.items()} == {k: bits(t) for k, t in expected.items()}


def spread(tensors, dim):
    """Cuts the matrices, and keeps the tie."""
    mesh = init_device_mesh("cpu", (2,))
    cut = {
        name: distribute_tensor(
            t, mesh, [Shard(dim) if t.ndim == 2 else Replicate()], src_data_rank=None
        )
        for name, t in tensors.items()
    }
    return cut | {"head": cut["embed"]} if tensors["head"] is tensors["embed"] else cut


def holds_its_share(state, dim):
    expected = spread(whole(), dim)
    return same(*({k: t.to_local() for k, t in side.items()} for side in (state, expected)))


def blank(dim):
    return spread({name: torch.zeros_like(t) for name, t in whole().items()}, dim)


def push_rows(socket):
    with rdmad.connect(socket) as client:
        client.push("policy", spread(whole(), 0), version=1, rank=dist.get_rank(), world_size=2)


def load_columns_with_stock_reader(folder):
    state = blank(1)
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(folder))
    return holds_its_share(state, 1)


def save_columns_with_stock_writer(folder, names, options):
    state = {name: t for name, t in spread(untied(), 1).items() if name in names}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(folder, **options))


def save_classic(folder):
    dcp.save(
        {"model": spread(whole(), 0), "optimizer": {"lr": 0.1, "m": torch.ones(2)}},
        checkpoint_id=folder,
    )


def load_classic(folder):
    state = blank(1)
    dcp.load({"model": state}, checkpoint_id=folder)
    return holds_its_share(state, 1)


def alone(call, *arguments, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is")
        call(*arguments, no_dist=True, **options)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(2, tmp_path_factory.mktemp("ranks") / "store") as started:
        yield started


@pytest.fixture
def persisting(cluster):
    return cluster.alone("solo", "--store", cluster.folder / "store", "--persist")


def stored_folder(daemon):
    return daemon.ctl("ls", "policy")["versions"][-1]["folder"]


def test_stock_dcp_loads_the_store_into_another_sharding(ranks, persisting):
    ranks.run(push_rows, persisting.socket)
    assert ranks.run(load_columns_with_stock_reader, stored_folder(persisting)) == [True, True]


def test_several_boxes_on_a_rank_empty_tensors_and_metadata_survive_the_store(persisting):
    tensors = {"w": torch.arange(24.0).reshape(6, 4), "none": torch.zeros(0, 3)}
    boxes = [
        rdmad.Shard(tensors["w"][i : i + 2], global_shape=(6, 4), offset=(i, 0)) for i in (4, 0, 2)
    ]
    with rdmad.connect(persisting.socket) as client:
        client.push("policy", tensors | {"w": boxes}, metadata={"step": "3"})
    loaded = {name: torch.ones_like(t) for name, t in tensors.items()}
    alone(dcp.load, loaded, storage_reader=dcp.HuggingFaceStorageReader(stored_folder(persisting)))
    assert same(loaded, tensors)

    persisting.restart()
    with rdmad.connect(persisting.socket) as client:
        with pytest.warns(rdmad.FallbackWarning, match="has stopped or restarted"):
            assert same(client.pull("policy"), tensors)
        assert client.describe("policy").metadata == {"step": "3"}


@pytest.mark.parametrize(
    "options",
    [
        {"save_distributed": True},
        {
            "save_distributed": True,
            "fqn_to_index_mapping": {k: 1 + i % 3 for i, k in enumerate(whole())},
        },
        {"save_distributed": True, "enable_consolidation": True},
        None,
    ],
    ids=["sharded", "several_files_a_rank", "consolidated", "one_process"],
)
def test_rdmactl_pushes_what_the_stock_writer_wrote(ranks, daemon, client, tmp_path, options):
    expected = whole()
    if options and options.get("enable_consolidation"):
        del expected["step"]  # torch's consolidation refuses integers, and zeroes scalars.
    if options:
        ranks.run(save_columns_with_stock_writer, str(tmp_path), list(expected), options)
    else:
        alone(dcp.save, untied(), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))
    assert daemon.ctl("push", "policy", tmp_path)["tensors"] == len(expected)
    assert same(client.pull("policy"), expected)
    assert not [key for key in client.describe("policy").metadata if key.startswith("DCP")]
    daemon.ctl_ranks(3, "push", "policy", tmp_path, "--version=2")
    assert same(client.pull("policy", version=2), expected)


@pytest.mark.parametrize("lost", [1, 2])
def test_rdmactl_pushes_a_stores_folder_and_misses_no_lost_shard(ranks, persisting, tmp_path, lost):
    ranks.run(push_rows, persisting.socket)
    copy = Path(shutil.copytree(stored_folder(persisting), tmp_path / "copy"))
    persisting.ctl("push", "again", copy)
    with rdmad.connect(persisting.socket) as client:
        assert same(client.pull("again"), whole())
    next(copy.glob(f"shard-0000{lost}-*")).unlink()
    with fails("lack", "get every rank's files"):
        persisting.ctl("push", "again", copy)


def test_classic_checkpoints_come_in_and_go_out(ranks, client, tmp_path):
    ranks.run(save_classic, tmp_path / "in")
    options = {"prefix": "model.", "version": 5, "world_size": 2}
    for pushed in [client.import_dcp("policy", tmp_path / "in", rank=r, **options) for r in (0, 1)]:
        pushed.wait_committed()
    assert same(client.pull("policy"), whole())
    assert client.export_dcp("policy", tmp_path / "new/out", prefix="model.").version == 5
    assert ranks.run(load_classic, tmp_path / "new/out") == [True, True]
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]


def test_bad_checkpoints_and_destinations_are_errors_that_lose_nothing(ranks, client, tmp_path):
    ranks.run(save_classic, tmp_path / "in")
    client.import_dcp("policy", tmp_path / "in").wait_committed()
    with pytest.raises(rdmad.NotFoundError, match=r"no \.metadata"):
        client.import_dcp("policy", tmp_path)
    with pytest.raises(rdmad.NotFoundError, match=r"starts with 'net\.'.*model\.embed"):
        client.import_dcp("policy", tmp_path / "in", prefix="net.")
    with pytest.raises(rdmad.AlreadyExistsError, match="is not empty"):
        client.export_dcp("policy", tmp_path / "in")
    with pytest.raises(rdmad.FailedPreconditionError, match="cannot write"):
        client.export_dcp("policy", tmp_path / "in/.metadata/out")
    next((tmp_path / "in").glob("*.distcp")).write_bytes(b"cut short")
    with pytest.raises(rdmad.DataLossError, match="cannot read the checkpoint"):
        client.import_dcp("policy", tmp_path / "in")
    assert client.pull("policy").report.version == 1
