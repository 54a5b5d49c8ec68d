"""Builds and runs real Megatron-Core models. Import it only in a rank, since it patches torch.

Their weights are random, and made in Megatron's own layout. So nothing here knows a mapping.
"""

import zlib
from unittest import mock

import torch
import torch.distributed as dist

from tests.frameworks.trainers import megatron_on_cpu  # noqa: F401

# isort: split
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import Float16Module

from tests.frameworks.trainers import megatron_engine_layers as engine
from tests.frameworks.trainers.megatron_models import TOKENS, VOCABULARY

_EMBEDDING = "embedding.word_embeddings.weight"
_UNFUSED = type("ColumnParallelLinear", (ColumnParallelLinear,), {})

_layout = None


def build(model, step=0):
    """This rank's chunks."""
    ours = model.ours
    config = (MLATransformerConfig if "q_lora_rank" in ours else TransformerConfig)(**ours)
    vars(config).update(model.unchecked)
    _lay_out_ranks(config)
    count = config.virtual_pipeline_model_parallel_size
    chunks = [_chunk(model, config, stage) for stage in (range(count) if count else [None])]
    randomise(chunks, step)
    return chunks


def wrap(chunks, **options):
    """As a training script does. The options are those of its DistributedDataParallel."""
    config = chunks[0].config
    halves = [Float16Module(config, chunk) if config.bf16 else chunk for chunk in chunks]
    options = DistributedDataParallelConfig(**options)
    return [DistributedDataParallel(config, options, chunk) for chunk in halves]


def _lay_out_ranks(config):
    global _layout
    kinds = ("tensor_model", "pipeline_model", "virtual_pipeline_model", "context")
    kinds += ("expert_model", "expert_tensor")
    layout = {f"{kind}_parallel_size": getattr(config, f"{kind}_parallel_size") for kind in kinds}
    if layout != _layout:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            **layout, distributed_timeout_minutes=1, create_gloo_process_groups=False
        )
        _layout = layout


def _chunk(model, config, stage):
    block = get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=stage)
    for layer in block.layer_specs:
        _adapt_attention(layer.submodules.self_attention.submodules, model, config)
    if model.has_engine_layers:
        engine.use_in(block, config)
    mtp = config.mtp_num_layers and get_gpt_mtp_block_spec(config, block, False, stage)
    # MLA asks the backend which layer has a norm in it, even where it is to have no norm.
    fused = engine.TELayerNormColumnParallelLinear if model.has_engine_layers else _UNFUSED
    where = {"ignore_virtual": False, "vp_stage": stage}
    with mock.patch.object(
        LocalSpecProvider, "column_parallel_layer_norm_linear", return_value=fused
    ):
        return GPTModel(
            config,
            block,
            model.padded_vocabulary,
            max_sequence_length=64,
            pre_process=parallel_state.is_pipeline_first_stage(**where),
            post_process=parallel_state.is_pipeline_last_stage(**where),
            parallel_output=False,
            share_embeddings_and_output_weights=model.theirs["tie_word_embeddings"],
            position_embedding_type="rope",
            mtp_block_spec=mtp,
            vp_stage=stage,
        ).eval()


def _adapt_attention(attention, model, config):
    is_cut_finely = config.num_query_groups < config.tensor_model_parallel_size
    if config.multi_latent_attention or config.context_parallel_size > 1 or is_cut_finely:
        attention.core_attention = engine.TEDotProductAttention
    if config.multi_latent_attention and not config.q_lora_rank:
        attention.q_layernorm = IdentityOp
    if model.theirs["model_type"] == "minimax_m2":  # Its norms span the heads of all ranks.
        from megatron.bridge.models.minimax_m2 import minimax_m2_provider as own

        attention.q_layernorm, attention.k_layernorm = own.FullDimQNorm, own.FullDimKNorm


def randomise(chunks, step):
    """Replicas get equal values, and all else differs. Norms and biases are not left at 1 and 0."""
    for index, chunk in enumerate(chunks):
        for name, tensor in chunk.state_dict(keep_vars=True).items():
            if tensor is None:
                continue
            module = chunk.get_submodule(name.rpartition(".")[0])
            where = [parallel_state.get_pipeline_model_parallel_rank(), index]
            if name == "output_layer.weight" and chunk.share_embeddings_and_output_weights:
                name = _EMBEDDING
            if name == _EMBEDDING:
                where = []
            if ".experts." in name:
                where += [parallel_state.get_expert_model_parallel_rank()]
                where += [parallel_state.get_expert_tensor_parallel_rank()]
            elif getattr(tensor, "tensor_model_parallel", hasattr(module, "global_dim")):
                where += [parallel_state.get_tensor_model_parallel_rank()]
            seed = torch.Generator().manual_seed(zlib.crc32(f"{name} {where} {step}".encode()))
            values = tensor.rowwise_data if hasattr(tensor, "rowwise_data") else tensor.data
            values.normal_(1.0 if "norm" in name else 0.0, 0.2, generator=seed)


@torch.no_grad()
def logits(chunks):
    """Megatron's own forward pass, stage by stage."""
    group, hidden = parallel_state.get_pipeline_model_parallel_group(), None
    length = TOKENS.shape[1]
    positions = torch.arange(length).expand_as(TOKENS)
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    for chunk in chunks:
        for stage in range(group.size()):
            passed = [None]
            if stage == group.rank():
                chunk.set_input_tensor(hidden)
                passed = [chunk(TOKENS, positions, future).numpy()]
            dist.broadcast_object_list(passed, group=group, group_src=stage)
            hidden = torch.from_numpy(passed[0])
    return hidden[..., :VOCABULARY]
