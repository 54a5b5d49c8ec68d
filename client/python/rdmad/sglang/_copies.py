"""Copies of weights that SGLang makes at a layer's first step, and never makes again (CURRENT)."""

from collections.abc import Callable
from typing import Any


def _pad_mixer(layer: Any) -> Any:
    from sglang.kernels.ops.gemm.hc_mix_splitk import permute_pad_up_weight

    return permute_pad_up_weight(layer.input_mix_weight_up.weight, layer.hc_count)


# By the attribute that holds each.
_SOURCES: dict[str, Callable[[Any], Any]] = {
    "_weight_fp32": lambda router: router.weight,  # GLM-4.5's, before 1.0.
    "_hpc_q_norm_w_fp32": lambda attention: attention.q_norm.weight,  # Hunyuan 3's.
    "_hpc_k_norm_w_fp32": lambda attention: attention.k_norm.weight,
    "_mix_up_weight_padded": _pad_mixer,  # A hyper-connection's.
}


def refresh_copies(model: Any) -> None:
    """In place, since CUDA graphs have their addresses."""
    for layer in model.modules():
        for table in vars(layer), layer._buffers:
            for key in table.keys() & _SOURCES.keys():
                if table[key] is not None:
                    table[key].data.copy_(_SOURCES[key](layer))
