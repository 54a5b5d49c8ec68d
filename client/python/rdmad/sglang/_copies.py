"""Refreshes copies of weights that SGLang makes only once, at a layer's first step (CURRENT)."""

from collections.abc import Callable
from typing import Any


def _pad_mixer(layer: Any) -> Any:
    from sglang.kernels.ops.gemm.hc_mix_splitk import permute_pad_up_weight

    return permute_pad_up_weight(layer.input_mix_weight_up.weight, layer.hc_count)


# Maps the attribute that holds each copy to the function that computes it.
_SOURCES: dict[str, Callable[[Any], Any]] = {
    "_weight_fp32": lambda router: router.weight,  # GLM-4.5, before SGLang 1.0.
    "_hpc_q_norm_w_fp32": lambda attention: attention.q_norm.weight,  # Hunyuan 3.
    "_hpc_k_norm_w_fp32": lambda attention: attention.k_norm.weight,
    "_mix_up_weight_padded": _pad_mixer,  # Hyper-connections.
}


def refresh_copies(model: Any) -> None:
    """Rewrites the copies in place, because CUDA graphs have recorded their addresses."""
    for layer in model.modules():
        for table in vars(layer), layer._buffers:
            for key in table.keys() & _SOURCES.keys():
                if table[key] is not None:
                    table[key].data.copy_(_SOURCES[key](layer))
