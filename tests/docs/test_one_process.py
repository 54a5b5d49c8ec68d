"""The manual's blocks that one process can run. Each is given the names that its page assumes."""

import asyncio
import concurrent.futures
import contextlib
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import rdmad
import rdmad.torchstore
from tests.docs.examples import example
from tests.doubles.hosts import roce
from tests.python.fp8_reference import quantised, weight
from tests.python.helpers import same
from tests.python.models import Net
from tests.system.helpers import eventually

STEP = 7


def same_weights(one, other):
    return same(one.state_dict(), other.state_dict())


def publish(client, tensors, version=STEP):
    client.push("policy", tensors, version=version).wait_committed()


@pytest.fixture
def _dcp_without_ranks():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is")
        yield


# ---- README.md and serving.md


def test_the_readme(daemon):
    server = Net(2)
    sync = example("README.md", "client.pull(").replacing("into=model", "into=server")
    sync.run(rdmad=rdmad, model=Net(1), server=server, step=STEP)["client"].close()
    assert same_weights(server, Net(1))


def test_the_push_that_servers_follow(client):
    push = example("docs/serving.md", "client.push(")
    with push.run(rdmad=rdmad, torch=torch, model=Net(1), step=STEP)["client"]:
        assert same(client.pull("policy", version=STEP), Net(1).bfloat16().state_dict())


# ---- python.md


def test_pushing_and_pulling(daemon):
    server = Net(2)
    names = example("docs/python.md", "into=server").run(trainer=Net(1), server=server, step=STEP)
    assert same_weights(server, Net(1))
    assert names["report"].version == STEP


def test_waiting_for_the_commit(client):
    example("docs/python.md", "push.wait_committed()").run(client=client, model=Net(1), step=STEP)
    assert [each.version for each in client.versions("policy")] == [STEP]


def test_casts_by_pattern(client):
    names = ["w", "mlp.router.bias", "input_scale"]
    state = {name: torch.randn(4).half() for name in names}
    example("docs/python.md", "dtype=dtypes").run(client=client, torch=torch, state=state)
    dtypes = zip(names, [torch.bfloat16, torch.float16, torch.float32], strict=True)
    assert same(client.pull("policy"), {name: state[name].to(dtype) for name, dtype in dtypes})


def test_staging_while_generating(client):
    """The version is pushed only once the server is generating, so the loop's body must run."""
    server = Net(2)

    def generate():
        assert same_weights(server, Net(2))
        if not client.versions("policy"):
            publish(client, Net(1))

    staging = example("docs/python.md", "client.stage(")
    staging.run(client=client, model=server, step=STEP, generate=generate)
    assert same_weights(server, Net(1))


def test_following_a_trainer(client):
    server, served = Net(0), []

    def generate():
        if same_weights(server, Net(len(served))):
            served.append(len(served))
            publish(client, Net(len(served)), version=len(served))

    following = example("docs/python.md", "client.subscribe(")
    following.run(
        client=client,
        model=server,
        rank=0,
        tp=1,
        serving=lambda: len(served) < 3,
        generate=generate,
    )
    assert same_weights(server, Net(2))


def test_verifying(client):
    publish(client, Net(1))
    check = example("docs/python.md", "client.verify(")
    check.run(client=client, model=Net(1), step=STEP)
    with pytest.raises(AssertionError):
        check.run(client=client, model=Net(2), step=STEP)


@pytest.mark.usefixtures("_dcp_without_ranks")
def test_importing_and_exporting_dcp(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dcp.save({"model": Net(1).state_dict()}, checkpoint_id="checkpoints/step-100")
    example("docs/python.md", "import_dcp").run(client=client)
    exported = Net(2)
    dcp.load({"model": exported.state_dict()}, checkpoint_id="exported")
    assert same_weights(exported, Net(1))


def test_shards_of_columns(client):
    whole = torch.randn(1024, 2048)
    push = example("docs/python.md", "rdmad.Shard(")
    for rank, half in enumerate(whole.chunk(2, dim=1)):
        push.run(rdmad=rdmad, client=client, weight=half, rank=rank, step=STEP)
    assert same(client.pull("policy", version=STEP), {"o_proj.weight": whole})


def test_fused_tensors(client):
    """Rank 5 of 8 has four Q heads, the second of two KV heads, and experts 16 and 17."""
    rank, head, hidden, inner = 5, 2, 6, 24
    shapes = {"q.weight": (32 * head, hidden)}
    shapes |= {f"{name}.weight": (2 * head, hidden) for name in "kv"}
    shapes |= {f"{name}.weight": (inner, hidden) for name in ("gate", "up")}
    for expert in (16, 17):
        shapes |= {f"experts.{expert}.{name}": (inner, hidden) for name in ("gate", "up")}
        shapes[f"experts.{expert}.down"] = (hidden, inner)
    pushed = {name: torch.randn(shape) for name, shape in shapes.items()}
    publish(client, pushed)

    def share(*names, dim=0):
        return torch.cat([pushed[name].chunk(8, dim)[rank] for name in names])

    expected = {
        "qkv": torch.cat([share("q.weight"), pushed["k.weight"][head:], pushed["v.weight"][head:]]),
        "gate_up": share("gate.weight", "up.weight"),
        "w13": torch.stack([share(f"experts.{e}.gate", f"experts.{e}.up") for e in (16, 17)]),
        "w2": torch.stack([share(f"experts.{e}.down", dim=1) for e in (16, 17)]),
    }
    fused = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    pull = example("docs/python.md", "split_qkv")
    pull.run(rdmad=rdmad, client=client, rank=rank, step=STEP, **fused)
    assert same(fused, expected)


# ---- runs.md


def test_who_serves_what(client, capsys):
    servers = {"replica-0": Net(2), "replica-1": Net(3)}
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor())
        for group, server in servers.items():
            updates = stack.enter_context(rdmad.connect()).subscribe("policy", server, group=group)
            threads.submit(lambda updates=updates: updates.wait().install())
        example("docs/runs.md", "wait_installed").run(client=client, model=Net(1), step=STEP)
        assert all(same_weights(server, Net(1)) for server in servers.values())
    printed = sorted(line.split() for line in capsys.readouterr().out.splitlines())
    assert printed == [["solo", group, "0", str(STEP)] for group in servers]


def test_a_pin_keeps_a_version_through_later_steps_and_a_new_run(client):
    evaluated = Net(2)

    def evaluate(step, run):
        for later in range(step + 1, step + 4):
            publish(client, Net(later), later)
        with rdmad.connect() as other:
            other.push("policy", Net(3), version=step, run="next").wait_committed()
            other.pull("policy", into=evaluated, version=step, run=run)

    publish(client, Net(1))
    example("docs/runs.md", "client.pin(").run(client=client, step=STEP, evaluate=evaluate)
    assert same_weights(evaluated, Net(1))
    eventually(lambda: [each.run for each in client.versions("policy")] == ["next"])


# ---- fp8.md and deltas.md


def test_quantising_in_the_push(client):
    model = nn.ModuleDict({"up_proj": nn.Linear(200, 130), "head": nn.Linear(4, 4)})
    example("docs/fp8.md", "fp8=").run(client=client, torch=torch, model=model)
    expected = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    expected |= quantised("up_proj.weight", model["up_proj"].weight)
    assert same(client.pull("policy"), expected)


@pytest.mark.parametrize(
    "w", [weight(128, 128).bfloat16(), torch.zeros(5, 3)], ids=["any", "zeros"]
)
def test_the_arithmetic_is_that_of_a_push(client, w):
    names = example("docs/fp8.md", "448").run(torch=torch, w=w)
    client.push("policy", {"w": w}, fp8="block")
    expected = {"w": names["stored"], "w_scale_inv": names["scale"].reshape(1, 1)}
    assert same(client.pull("policy"), expected)


def test_seeing_what_deltas_save(pair, capsys):
    trained, served = {"w": torch.randn(2**20).bfloat16()}, {"w": torch.zeros(2**20).bfloat16()}
    pull = example("docs/deltas.md", "wire_bytes")
    with rdmad.connect(pair[0].socket) as reader, rdmad.connect(pair[1].socket) as trainer:
        for step in (1, 2):
            trained["w"][::100] += 1
            publish(trainer, trained, step)
            report = pull.run(client=reader, model=served, step=step)["report"]
            assert same(served, trained)
    assert 0 < report.wire_bytes < report.bytes / 10
    assert f"{report.wire_bytes} of {2**21} bytes" in capsys.readouterr().out


# ---- store.md, torchstore.md and contributing.md


@pytest.mark.usefixtures("_dcp_without_ranks")
def test_reading_the_store_with_torch(cluster):
    daemon = cluster.alone("solo", "--store", cluster.folder / "store", "--persist")
    with rdmad.connect(daemon.socket) as client:
        publish(client, Net(1))
    folder = eventually(lambda: daemon.ctl("ls")["versions"][0]["folder"])
    loaded = Net(2)
    read = example("docs/store.md", "HuggingFaceStorageReader")
    read.run(state_dict=loaded.state_dict(), folder=folder)
    assert same_weights(loaded, Net(1))


def test_torchstores_calls(daemon):
    other = Net(2)
    try:
        example("docs/torchstore.md", "other_model").run(
            torch=torch, model=Net(1), other_model=other
        )
    finally:
        asyncio.run(rdmad.torchstore.shutdown())
    assert same_weights(other, Net(1).bfloat16().float())


def test_cutting_a_modelled_nic(lab):
    """The block makes its own assertion."""
    example("docs/contributing.md", "lab.pair(").run(lab=lab, roce=roce)
