"""Sending only what changed, between real daemons. tests/sim/delta_test.cc has the faults."""

from pathlib import Path

import numpy as np
import pytest

from tools import weights

SHAPE = (2048, 1536)
TENSOR_BYTES = 2 * SHAPE[0] * SHAPE[1]


def model_at(step):
    """One tensor is frozen. In the other, each step nudges 2% of the elements."""
    generator = np.random.default_rng(0)
    frozen, trained = generator.integers(0, 2**16, (2, *SHAPE), np.uint16)
    for _ in range(step):
        trained += generator.random(SHAPE) < 0.02
    return {
        "frozen": weights.Tensor("BF16", SHAPE, frozen.tobytes()),
        "trained": weights.Tensor("BF16", SHAPE, trained.tobytes()),
    }


def push(trainer, folder, step):
    trainer.ctl_ranks(2, "push", "policy", weights.save(folder / "in.safetensors", model_at(step)))


def pull(reader, folder, step):
    """Takes half of the columns. Returns the bytes on the wire, as both counts have them."""
    before = reader.ctl("status")["bytes_received"]
    report = reader.ctl("pull", "policy", folder / "out", "--shard=1/2", "--split=*=1")
    expected = {name: tensor.chunk(1, 1, 2) for name, tensor in model_at(step).items()}
    assert weights.load(Path(report["file"])) == expected
    assert report["bytes_by_transport"] == {"tcp": TENSOR_BYTES}
    assert report["wire_bytes"] == reader.ctl("status")["bytes_received"] - before
    return report["wire_bytes"]


@pytest.mark.parametrize(
    ("flags", "least", "most"),
    [
        (["--delta=always"], 0.009, 0.012),
        (["--rate-limit=1Gb/s"], 0.009, 0.012),
        (["--delta=never", "--rate-limit=1Gb/s"], 0.5, 0.85),  # One piece has some of each tensor.
    ],
    ids=["always", "auto_on_a_slow_link", "never"],
)
def test_only_what_changed_moves(cluster, tmp_path, flags, least, most):
    trainer, reader = cluster.node("trainer"), cluster.node("reader", *flags)
    moved = []
    for step in range(3):
        push(trainer, tmp_path, step)
        moved.append(pull(reader, tmp_path, step) / TENSOR_BYTES)
    assert moved[0] == 1
    assert all(least <= share <= most for share in moved[1:]), moved


def test_a_reader_that_lags_beyond_what_is_kept_gets_whole_pieces(cluster, tmp_path):
    trainer, reader = cluster.node("trainer"), cluster.node("reader", "--delta=always")
    push(trainer, tmp_path, 0)
    pull(reader, tmp_path, 0)
    for step in (1, 2):
        push(trainer, tmp_path, step)
    assert pull(reader, tmp_path, 2) >= TENSOR_BYTES / 2
