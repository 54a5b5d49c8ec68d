"""rdmactl push and pull, checked against plain Python and against the safetensors library."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import deserialize, safe_open
from safetensors.numpy import save_file

from tests.system.helpers import eventually, fails, pulled, run
from tools import weights
from tools.cluster import BIN, ROOT, clean_environment, finish


def test_two_ranks_become_three_across_nodes(pair, tmp_path):
    reader, trainer = pair
    model = weights.random_transformer(layers=1, hidden=1000)
    model["scalar"] = weights.random_tensor("F32", (), 1)
    model["short"] = weights.random_tensor("I64", (1, 3), 2)  # Empty on most ranks.
    model["empty"] = weights.random_tensor("F16", (0, 4), 3)
    path = weights.save(tmp_path / "model.safetensors", model)
    trainer.ctl_ranks(2, "push", "policy", path, "--split=*up_proj*=-1", "--split=*norm*=none")

    splits = ["--split=*_proj.weight=1", "--split=*q_proj*=0", "--split=*norm*=none"]
    reports = reader.ctl_ranks(3, "pull", "policy", tmp_path / "out", *splits)

    def dim(name):
        return None if "norm" in name else int("_proj" in name and "q_proj" not in name)

    for rank, report in enumerate(reports):
        expected = {name: tensor.chunk(dim(name), rank, 3) for name, tensor in model.items()}
        assert weights.load(Path(report["file"])) == expected
        assert report["bytes_by_transport"] == {"tcp": weights.total_bytes(expected)}
        assert (report["version"], report["bytes"]) == (1, weights.total_bytes(expected))
    sent = trainer.bytes_sent()
    assert sent == reader.ctl("status")["bytes_received"]
    assert sent == pytest.approx(weights.total_bytes(model), rel=0.001)


def test_ranks_on_two_nodes_use_each_its_own_path(pair, tmp_path, model, model_file):
    pushes = [
        d.start_ctl("push", "policy", model_file, f"--shard={r}/2") for r, d in enumerate(pair)
    ]
    assert [finish(push)["version"] for push in pushes] == [1, 1]
    report = pair[0].ctl("pull", "policy", tmp_path)
    assert weights.load(tmp_path / "model.safetensors") == model
    assert {(r["node"], r["transport"]) for r in report["routes"]} == {
        ("reader", "shm"),
        ("trainer", "tcp"),
    }


def test_every_dtype_is_resharded(pair, tmp_path):
    model = {dtype: weights.random_tensor(dtype, (5, 8), dtype) for dtype in weights.DTYPE_BITS}
    pair[1].ctl_ranks(2, "push", "policy", weights.save(tmp_path / "all.safetensors", model))
    assert pulled(pair[0], "--shard=1/2", "--split=*=1") == {
        n: t.chunk(1, 1, 2) for n, t in model.items()
    }
    with fails("through a byte"):
        pulled(pair[0], "--shard=1/3", "--split=*=1")


def test_the_safetensors_library_and_rdmactl_read_each_other(daemon, tmp_path):
    arrays = {"odd": np.arange(3, dtype=np.uint8), "wide": np.linspace(0, 1, 6).reshape(2, 3)}
    save_file(arrays, tmp_path / "in.safetensors", metadata={"format": "pt", "note": "é"})
    daemon.ctl("push", "policy", tmp_path / "in.safetensors")
    path = daemon.ctl("pull", "policy", tmp_path / "out")["file"]
    assert len(deserialize(Path(path).read_bytes())) == 2
    with safe_open(path, "numpy") as file:
        assert file.metadata() == {"format": "pt", "note": "é"}
        for name, array in arrays.items():
            np.testing.assert_array_equal(file.get_tensor(name), array, strict=True)


def test_a_manifest_may_be_far_larger_than_a_grpc_message(pair, tmp_path):
    model = {
        f"{'layer.' * 30}{i}": weights.Tensor("U8", (2,), bytes([i % 251, 7]))
        for i in range(70_000)
    }
    pair[1].ctl_ranks(
        2, "push", "policy", weights.save(tmp_path / "many.safetensors", model), "--split=*0=none"
    )
    assert sum(map(len, model)) > 3 * 4 * 2**20
    assert pulled(pair[0]) == model


def test_any_unicode_is_a_name(pair, tmp_path):
    names = ["层.权重", "e\u0301", "\u00e9", '🙂 "q" \\', "../x", "", "line\nbreak\x1b[2J", "nul\0"]
    model = {name: weights.random_tensor("U8", (4,), name) for name in names}
    pair[1].ctl(
        "push", "组织/模型 1", weights.save(tmp_path / "权 重%.safetensors", model), "--run=运行"
    )
    assert pulled(pair[0], name="组织/模型 1") == model
    assert "组织/模型 1" in run("rdmactl", "ls", "--socket", pair[0].socket)[1]
    errors = run(
        "rdmactl", "pull", "组织/模型 1", tmp_path, "--split=line*=5", "--socket", pair[0].socket
    )[2]
    assert "'line\\u000abreak\\u001b[2J'" in errors


def test_a_hub_cache_snapshot_just_works(daemon, tmp_path, model):
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    files = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(model)}
    for number, file in enumerate(set(files.values())):
        weights.save(
            tmp_path / "blobs" / str(number), {n: t for n, t in model.items() if files[n] == file}
        )
        (snapshot / file).symlink_to(f"../../blobs/{number}")
    del files["model.embed_tokens.weight"]  # Loaders take it all the same.
    index = json.dumps({"metadata": {"total_size": 1}, "weight_map": files}, indent=2)
    (snapshot / "model.safetensors.index.json").write_text(
        index, encoding="utf-8-sig", newline="\r\n"
    )
    for stray in [
        "config.json",
        "pytorch_model.bin",
        "._model.safetensors",
        "consolidated.safetensors",
    ]:
        (snapshot / stray).write_text("stray")
    (snapshot / "onnx").mkdir()
    (snapshot / "README.md").symlink_to("missing")

    daemon.ctl("push", "policy", snapshot)
    assert pulled(daemon) == model


def test_folders_without_an_index(daemon, tmp_path, model):
    for number, (name, tensor) in enumerate(model.items()):
        weights.save(tmp_path / f"part{number}.safetensors", {name: tensor})
    daemon.ctl("push", "policy", tmp_path)
    assert pulled(daemon) == model

    single = {"w": weights.random_tensor("F32", (2,), 0)}
    weights.save(tmp_path / "model.safetensors", single)
    status, _, errors = run("rdmactl", "push", "policy", tmp_path, "--socket", daemon.socket)
    assert (status, "leaving out 'part0.safetensors'" in errors) == (0, True)
    assert pulled(daemon) == single


def test_a_pull_waits_for_its_version(pair, tmp_path, model, model_file):
    waiting = pair[0].start_ctl("pull", "policy", tmp_path / "out", "--version=5")
    for version in (4, 5):
        assert waiting.poll() is None
        pair[1].ctl("push", "policy", model_file, "--version", version)
    assert finish(waiting)["version"] == 5


def test_ls_rm_keep_and_namespaces(daemon, model, model_file):
    for _ in range(4):
        daemon.ctl("push", "policy", model_file, "--keep=3")
    daemon.ctl("push", "policy", model_file, RDMAD_NAMESPACE="other")
    listed = daemon.ctl("ls")["versions"]
    assert [entry["version"] for entry in listed] == [2, 3, 4]
    assert listed[0].pop("age_seconds") > 0
    assert listed[0] == {
        **{"namespace": "default", "pinned": False, "over": False},
        **{"model": "policy", "version": 2, "run": "", "world_size": 1, "nodes": ["solo"]},
        **{"folder": "", "relays": [], "fetching": [], "readers": []},
        **{"tensors": len(model), "bytes": weights.total_bytes(model)},
    }
    assert daemon.ctl("rm", "policy", "--version=3")["removed"] == [3]
    assert daemon.ctl("rm", "policy")["removed"] == [2, 4]
    with fails("no model 'policy'"):
        daemon.ctl("rm", "policy")
    assert pulled(daemon, "--namespace=other") == model
    daemon.ctl("rm", "policy", "--namespace=other")
    eventually(lambda: daemon.ctl("status")["memory"]["segments"] == 0)


def test_many_steps_leave_descriptors_and_mappings_flat(pair, puppet):  # BOUNDED
    trainer, reader = puppet(pair[1], rows=300), puppet(pair[0], 1, 2, cut=1, rows=300)

    def usage_after(versions):
        for version in versions:
            trainer.publish(version)
            reader.pull(version)
        pids = [x.process.pid for x in (trainer, reader, *pair)]
        return [len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids] + [
            Path(f"/proc/{pid}/maps").read_text().count("rdmad-segment") for pid in pids
        ]

    assert usage_after(range(1, 20)) == pytest.approx(usage_after(range(20, 300)), abs=2)


def test_progress_shows_only_on_a_terminal(daemon, tmp_path, model_file):
    assert run("rdmactl", "push", "policy", model_file, "--socket", daemon.socket)[2] == ""
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs) as terminal:
        command = [BIN / "rdmactl", "pull", "policy", tmp_path, "--socket", daemon.socket]
        subprocess.run(command, stderr=terminal, env=clean_environment(TERM="xterm"), check=True)
        shown = b""
        while b"writing to disk" not in shown:
            shown += screen.read(4096)
    assert b"[####################] 100%" in shown


def test_the_cpp_example(daemon):
    assert run("rdmad-example", RDMAD_SOCKET=str(daemon.socket))[:2] == (0, "version 1: 3 4 7 8\n")


def test_the_demo_says_when_it_is_offline(tmp_path):
    command = [sys.executable, "-m", "tools.demo", "--cache", tmp_path]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    for phrase in [
        "Using generated weights",
        "Path: ",
        "Why: ",
        "MB/s",
        "every byte of all 3 ranks",
    ]:
        assert phrase in output
