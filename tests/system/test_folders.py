"""CURRENT: `rdmactl push FOLDER` pushes the folder's one whole model, or says why it cannot."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import rdmad
from tests.system.helpers import fails, pulled
from tools import weights
from tools.demo import MODEL


def tensors(seed, names="ab"):
    return {name: weights.random_tensor("F32", (2,), (seed, name)) for name in names}


NEW, OLD = tensors("new"), tensors("old")


def single(folder, model, stem="model"):
    return weights.save(folder / f"{stem}.safetensors", model)


def shards(folder, model, stem="model", index=True, first=1):
    """Saves each tensor in a file of its own. Returns the index's path."""
    files = {
        name: f"{stem}-{first + i:05}-of-{len(model):05}.safetensors"
        for i, name in enumerate(model)
    }
    for name, file in files.items():
        weights.save(folder / file, {name: model[name]})
    path = folder / f"{stem}.safetensors.index.json"
    if index:
        path.write_text(json.dumps({"weight_map": files}))
    return path


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "saved").mkdir()
    return tmp_path / "saved"


@pytest.mark.parametrize(
    ("save_old", "save_new"),
    [
        (lambda at: single(at, OLD), lambda at: shards(at, NEW)),
        (lambda at: shards(at, OLD), lambda at: single(at, NEW)),
        (lambda at: shards(at, OLD, index=False), lambda at: single(at, NEW)),
        (lambda at: shards(at, tensors("old", "abc")), lambda at: shards(at, NEW)),
        (lambda at: shards(at, OLD, "ema"), lambda at: shards(at, NEW)),
        (lambda at: single(at, tensors(0, "x"), "adapter_model"), lambda at: shards(at, NEW)),
        (lambda at: single(at, OLD), lambda at: single(at, NEW, "adapter_model")),
        (lambda at: (at / "adapter_model.bin").touch(), lambda at: single(at, NEW)),
        (
            lambda at: single(at, OLD, "shard-00001-model-00001-of-00001"),
            lambda at: single(at, NEW),
        ),
        (
            lambda at: shards(at, tensors(0, "xy"), index=False),
            lambda at: single(at, NEW, "consolidated"),
        ),
    ],
    ids=[
        "shards_over_a_file",
        "a_file_over_shards",
        "a_file_over_unindexed_shards",
        "another_count",
        "two_indexes",
        "shards_and_an_adapter",
        "a_file_and_an_adapter",
        "a_file_and_a_pickled_adapter",
        "a_file_over_ranks",
        "mistrals_and_unindexed_shards",
    ],
)
def test_two_candidates_are_refused_until_one_is_named(daemon, folder, save_old, save_new):
    save_old(folder)
    chosen = save_new(folder)
    with fails("two candidate models", "give the path of its file or of its index"):
        daemon.ctl("push", "policy", folder)
    assert daemon.ctl("ls")["versions"] == []
    daemon.ctl("push", "policy", chosen)
    assert pulled(daemon) == NEW


@pytest.mark.parametrize("prefix", ["", "shard-00001-"])
def test_two_counts_without_an_index_are_never_mixed(daemon, folder, prefix):
    shards(folder, tensors(0, "xyz"), prefix + "model", index=False)
    shards(folder, NEW, prefix + "model", index=False)
    with fails("two candidate models", "of-00002", "of-00003", "move the other away"):
        daemon.ctl("push", "policy", folder)


def a_file_beside_an_index_whose_shards_were_deleted(folder):
    shards(folder, OLD)
    for path in folder.glob("model-*"):
        path.unlink()
    single(folder, NEW)


def mistrals_repository(folder):
    shards(folder, NEW)
    shards(folder, tensors(0, "xy"), "consolidated")


def a_training_checkpoint(folder):
    single(folder, NEW)
    for stem in ("optimizer", "model.fp16"):
        single(folder, OLD, stem)
    single(folder / "checkpoint-1", OLD)


def shards_counted_from_zero(folder):
    shards(folder, NEW, index=False, first=0)


def an_adapter_alone(folder):
    single(folder, NEW, "adapter_model")


@pytest.mark.parametrize(
    "save",
    [
        a_file_beside_an_index_whose_shards_were_deleted,
        mistrals_repository,
        a_training_checkpoint,
        shards_counted_from_zero,
        an_adapter_alone,
    ],
)
def test_what_is_unambiguous_is_pushed(daemon, folder, save):
    save(folder)
    daemon.ctl("push", "policy", folder)
    assert pulled(daemon) == NEW


@pytest.mark.parametrize(
    ("stems", "phrase"),
    [
        (["model-00001-of-00003", "model-00003-of-00003"], "lacks number 2"),
        (["model-00000-of-00002", "model-00002-of-00002"], "lacks number 1"),
        (["model-rank-0-of-2"], "lacks number 1"),
        ([f"shard-0000{rank}-model-00001-of-00001" for rank in (1, 3)], "lacks shard-00002"),
        (["shard-00002-model-00001-of-00001"], "lacks shard-00001"),
        ([f"shard-0000{rank}-model-00001-of-00002" for rank in (1, 2)], "lacks number 2"),
    ],
)
def test_a_file_that_the_names_show_to_be_missing(daemon, folder, stems, phrase):
    for stem in stems:
        single(folder, tensors(0, [stem]), stem)
    with fails(phrase):
        daemon.ctl("push", "policy", folder)


@pytest.mark.parametrize("lost", ["shard-00003-*", "*-00003*"])
def test_a_stores_records_show_a_lost_pipeline_stage(cluster, tmp_path, lost):
    daemon = cluster.alone("keeper", "--store", tmp_path / "store", "--persist")
    stages = [{"a": torch.ones(2)}, {"a": torch.ones(2)}, {"b": torch.zeros(2)}]
    with rdmad.connect(daemon.socket) as client:
        for rank, stage in enumerate(stages):
            client.push("policy", stage, version=1, rank=rank, world_size=3)
    stored = daemon.ctl("ls")["versions"][0]["folder"]
    copy = Path(shutil.copytree(stored, tmp_path / "copy"))
    assert not list(copy.glob("shard-00002-*"))  # A replica is stored once.
    assert daemon.ctl("push", "again", copy)["tensors"] == 2
    for path in copy.glob(lost):
        path.unlink()
    with fails("lacks", "shard-00003-", "get every rank's files"):
        daemon.ctl("push", "again", copy)


@pytest.mark.timeout(900)
def test_smollm2_goes_from_its_folder_into_its_own_tied_model(daemon):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    served = transformers.AutoModelForCausalLM.from_config(loaded.config, dtype=torch.bfloat16)
    saved = Path(transformers.utils.cached_file(MODEL, "model.safetensors")).parent
    daemon.ctl("push", "policy", saved)
    with rdmad.connect(daemon.socket) as client:
        assert "lm_head.weight" not in client.describe("policy").tensors
        report = client.pull("policy", served.state_dict())
        assert (report.missing, report.unread) == ([], [])
        assert client.verify("policy", served.state_dict()) == []
    tokens = torch.arange(100, 108)[None]
    with torch.no_grad():
        assert torch.equal(served.eval()(tokens).logits, loaded(tokens).logits)
