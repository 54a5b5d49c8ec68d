"""TRL's GRPOTrainer, on two ranks, trains against a real vLLM server by the recipe."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.docs.examples import example
from tests.frameworks import vllm_on_cpu
from tests.frameworks.reference import PROMPT
from tests.python.ranks import Ranks

STEPS = 2


def train(socket, url, checkpoint, folder, has_adapter):
    """Returns the trainer's log-probabilities, and the server's, of a token after each sync."""
    rank = str(dist.get_rank())
    os.environ.update(RDMAD_SOCKET=str(socket), RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2")
    vllm_on_cpu.activate()
    import datasets
    import peft
    import requests
    import trl
    from trl.generation.vllm_client import VLLMClient

    arguments = trl.GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=2,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
    )
    seen = []

    def reward(completions, **_):
        body = {"prompt": PROMPT[:8], "max_tokens": 1, "temperature": 0, "logprobs": 0}
        body |= {"model": "policy", "return_token_ids": True}
        (choice,) = requests.post(f"{url}/v1/completions", json=body).json()["choices"]
        with torch.no_grad():
            own = trainer.model(torch.tensor([PROMPT[:8]])).logits[0, -1].float().log_softmax(-1)
        seen.append((own, choice["token_ids"][0], choice["logprobs"]["token_logprobs"][0]))
        return [float(index % 2) for index in range(len(completions))]

    check = VLLMClient._check_weight_transfer  # It insists on a GPU.
    with mock.patch.object(VLLMClient, "_check_weight_transfer", lambda self, _: check(self, 0)):
        trainer = trl.GRPOTrainer(
            str(checkpoint),
            reward,
            arguments,
            datasets.Dataset.from_dict({"prompt": ["one", "two", "three", "four"]}),
            peft_config=peft.LoraConfig(target_modules="all-linear", lora_alpha=128)
            if has_adapter
            else None,
        )
    example("docs/trainers.md", "sync_weights").run(trainer=trainer, torch=torch)
    return [(own.tolist(), token, served) for own, token, served in seen]


@pytest.mark.parametrize("has_adapter", [False, True])
def test_each_step_generates_with_the_trainers_weights(
    daemon, vllm_serve, checkpoints, tmp_path, has_adapter
):
    server = vllm_serve(daemon, '--weight-transfer-config={"backend": "rdmad"}', step=0)
    with Ranks(2, tmp_path / "store") as ranks:
        arguments = daemon.socket, server.url, checkpoints("qwen3", 1), tmp_path, has_adapter
        steps, _ = ranks.run(train, *arguments)
    assert len(steps) == STEPS
    for own, token, served in steps:
        assert served == pytest.approx(own[token], abs=0.12)
        assert served == pytest.approx(max(own), abs=0.12)
    (before, *_), (_, token, served) = steps
    assert served != pytest.approx(before[token], abs=0.3)  # So stale weights would have shown.
