"""One of two FSDP ranks: URL CHECKPOINT RENDEZVOUS RANK [FP8]

It stages, prints "staged", and sends when standard input ends. With no URL there is no server.
"""

import os
import sys
from unittest import mock

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

import rdmad.vllm

url, checkpoint, rendezvous, rank = *sys.argv[1:4], int(sys.argv[4])
fp8 = {"*_proj.weight": sys.argv[5]} if sys.argv[5:] else None
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=rank)
model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
if not url:  # As a running statistic does, this differs by rank.
    model.model.register_buffer("tokens_seen", torch.tensor([rank]))
fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

engine = WeightTransferTrainerFactory.trainer_init(
    rdmad.vllm.TrainerInitInfo(rank=rank, world_size=2, dtype=torch.bfloat16, fp8=fp8),
    client=HTTPVLLMWeightSyncClient(url) if url else mock.Mock(),
    source=ModuleSource(model),
)
engine.stage_weights()
print("staged", flush=True)
sys.stdin.readline()
engine.send_weights()
engine.shutdown()
torch.distributed.destroy_process_group()
