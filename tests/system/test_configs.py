"""A model's configuration goes with its version, from `rdmactl push` to `rdmactl pull`."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open

import rdmad
from tests.system.helpers import fails, run
from tests.system.test_folders import NEW, OLD, shards, single
from tools import weights

CONFIG = '{\r\n  "name": "模型",\r\n  "time_step_limit": [0.0, Infinity]\r\n}'
MODEL_CONFIGS = {"config.json": CONFIG, "generation_config.json": '{"top_k": 3}'}
ADAPTER_CONFIGS = {"adapter_config.json": '{"r": 8}'}


def write(folder, texts):
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
    return folder


def texts_in(folder):
    return {
        path.name: path.read_bytes().decode()
        for path in folder.iterdir()
        if path.suffix != ".safetensors"
    }


@pytest.fixture
def saved(tmp_path):
    return write(tmp_path / "saved", MODEL_CONFIGS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def publish(daemon, metadata):
    with rdmad.connect(daemon.socket) as client:
        client.push("policy", {"w": torch.ones(4)}, metadata=metadata).wait_committed()


def warnings_of_pull(daemon, out, *flags):
    status, _, errors = run("rdmactl", "pull", "policy", out, *flags, "--socket", daemon.socket)
    assert status == 0, errors
    return errors


def test_what_is_pulled_opens_with_from_pretrained(daemon, tmp_path, out):
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=8, num_hidden_layers=2,
        num_attention_heads=2, tie_word_embeddings=True,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "saved", max_shard_size="4KB")
    daemon.ctl("push", "policy", tmp_path / "saved")
    assert warnings_of_pull(daemon, out) == ""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    tokens = torch.arange(8)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert loaded.generation_config.max_new_tokens == 7


def a_folder(save, *arguments):
    return lambda at: save(at, NEW, *arguments).parent


@pytest.mark.parametrize(
    ("save", "configs", "stem"),
    [
        (a_folder(single), MODEL_CONFIGS, "model"),
        (lambda at: single(at, NEW), MODEL_CONFIGS, "model"),
        (lambda at: shards(at, NEW), MODEL_CONFIGS, "model"),
        (a_folder(single, "adapter_model"), ADAPTER_CONFIGS, "adapter_model"),
        (lambda at: single(at, NEW, "adapter_model"), ADAPTER_CONFIGS, "adapter_model"),
        (lambda at: single(at, NEW, "optimizer"), {}, "model"),
        (a_folder(shards, "consolidated"), {}, "model"),
    ],
    ids=["folder", "file", "index", "adapter_folder", "adapter_file", "another_file", "mistrals"],
)
def test_weights_take_the_configuration_that_describes_them(
    daemon, saved, out, save, configs, stem
):
    write(saved, ADAPTER_CONFIGS)
    daemon.ctl("push", "policy", save(saved))
    report = daemon.ctl("pull", "policy", out)
    assert texts_in(out) == configs
    assert report["config_files"] == [str(out / name) for name in configs]
    assert report["file"] == str(out / f"{stem}.safetensors")
    assert weights.load(Path(report["file"])) == NEW


def test_a_link_is_followed_and_a_byte_order_mark_is_dropped(daemon, tmp_path, saved):
    (tmp_path / "blob").write_bytes(CONFIG.encode("utf-8-sig"))
    (saved / "config.json").unlink()
    (saved / "config.json").symlink_to("../blob")
    daemon.ctl("push", "policy", single(saved, NEW))
    assert daemon.ctl("describe", "policy")["metadata"]["config.json"] == CONFIG


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda path: path.write_text("{}", "utf-16"), "not text in UTF-8"),
        (lambda path: path.write_text("{}", "utf-16-le"), "not text in UTF-8"),
        (lambda path: path.write_text('{"é": 1}', "cp1252"), "not text in UTF-8"),
        (lambda path: path.write_text(" " * (2**24 + 1)), "at most 16"),
        (lambda path: path.symlink_to("missing"), "link to a missing file"),
        (os.mkfifo, "not a regular file"),
    ],
    ids=["utf16", "utf16_unmarked", "cp1252", "huge", "dangling", "fifo"],
)
def test_a_configuration_that_cannot_travel_is_refused(daemon, saved, make, phrase):
    single(saved, NEW)
    (saved / "config.json").unlink()
    make(saved / "config.json")
    with fails("config.json", phrase, "move it away"):
        daemon.ctl("push", "policy", saved)
    assert daemon.ctl("ls")["versions"] == []


def test_other_metadata_stays_in_the_header_and_names_no_file(daemon, tmp_path, out):
    others = {"../escaped.json": "1", "tokenizer.json": "2", "sub/config.json": "3"}
    publish(daemon, {"config.json": "", **others})
    with safe_open(daemon.ctl("pull", "policy", out)["file"], "pt") as file:
        assert file.metadata() == {"format": "pt", **others}
    assert texts_in(out) == {"config.json": ""}
    assert list(tmp_path.iterdir()) == [out]


def test_an_adapter_is_not_given_its_base_models_configuration(daemon, out):
    publish(daemon, MODEL_CONFIGS | ADAPTER_CONFIGS)
    daemon.ctl("pull", "policy", out)
    assert texts_in(out) == ADAPTER_CONFIGS


def test_ranks_replace_a_configuration_and_keep_the_old_one_once(daemon, tmp_path, out):
    (tmp_path / "blob").write_text("the user's own")
    write(out, {"tokenizer.json": "theirs too"})
    (out / "config.json").symlink_to("../blob")
    publish(daemon, MODEL_CONFIGS)
    daemon.ctl_ranks(4, "pull", "policy", out)
    [backup] = out.glob("config.json.old-*")
    kept = {backup.name: "the user's own", "tokenizer.json": "theirs too"}
    assert texts_in(out) == MODEL_CONFIGS | kept
    assert (tmp_path / "blob").read_text() == "the user's own"


def test_only_a_configuration_that_differs_draws_a_warning(daemon, out):
    publish(daemon, MODEL_CONFIGS)
    write(out, {"config.json": "edited"})
    said = warnings_of_pull(daemon, out)
    assert f"is kept as '{next(out.glob('config.json.old-*')).name}'" in said
    assert warnings_of_pull(daemon, out) == ""


@pytest.mark.parametrize(
    ("metadata", "flags", "stale"),
    [
        ({}, [], "config.json"),
        ({"config.json": CONFIG}, [], "generation_config.json"),
        (MODEL_CONFIGS, [], "model.safetensors.index.json"),
        (MODEL_CONFIGS, [], "adapter_config.json"),
        (MODEL_CONFIGS, ["--shard=0/2"], "model.safetensors"),
        (MODEL_CONFIGS, ["--shard=0/2"], "pytorch_model.bin"),
        (ADAPTER_CONFIGS, [], "model.safetensors"),
    ],
)
def test_a_file_that_would_mislead_a_loader_is_named_and_left(daemon, out, metadata, flags, stale):
    publish(daemon, metadata)
    write(out, {stale: "older"})
    assert f"also holds {stale}, which did not come" in warnings_of_pull(daemon, out, *flags)
    assert (out / stale).read_text() == "older"


def test_a_configuration_that_names_other_weights_draws_a_warning(daemon, out):
    publish(daemon, {"config.json": json.dumps({"transformers_weights": "own.safetensors"})})
    assert "Remove that entry to load model.safetensors" in warnings_of_pull(daemon, out)


def test_a_configuration_that_cannot_be_written_leaves_the_folder_as_it_was(daemon, out):  # WHOLE
    publish(daemon, MODEL_CONFIGS)
    old = single(write(out, {"config.json": "older"}), OLD)
    (out / "generation_config.json").mkdir()
    with fails("generation_config.json", "Move it away"):
        daemon.ctl("pull", "policy", out)
    (out / "generation_config.json").rmdir()
    assert (texts_in(out), weights.load(old)) == ({"config.json": "older"}, OLD)


def test_describe_names_a_configuration_without_printing_it(daemon):
    publish(daemon, {"config.json": CONFIG, "step": "7"})
    text = run("rdmactl", "describe", "policy", "--socket", daemon.socket)[1]
    assert f"It comes with config.json ({len(CONFIG.encode())} B)." in text
    assert "Metadata 'step' is '7'." in text
    assert "Infinity" not in text
