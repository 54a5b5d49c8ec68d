"""Every reason for which a test here may be skipped. Any other skip fails its test."""

import enum

import pytest


class Gap(enum.Enum):
    NO_DIRECT_RELOAD = "this release of vLLM reloads only layer by layer"
    NO_TRANSFER_SESSION = "rdmad refuses this release's weight-transfer API"
    NO_LOADER_RELOAD = "in this release, reload_weights takes only the loaders of vLLM itself"
    NO_EPLB = "this release of vLLM starts with EPLB only on a GPU"
    NO_VISION_STAGES = "this release of vLLM cannot start Qwen3-VL in pipeline stages"
    NO_RELOAD_WITH_LORA = "in this release, vLLM's own reload_weights fails with LoRA on"
    NO_BF16_GPT_OSS = "this release of vLLM cannot load gpt-oss in bfloat16, even from a folder"
    NO_GPT_OSS_EP = "SGLang cannot divide gpt-oss's experts in bfloat16, even from a folder"
    NO_VERL_ACTORS = "verl's actors need the transformers that it pins"

    def mark(self, condition):
        return pytest.mark.skipif(condition, reason=self.value)


def is_listed(reason):
    return reason.removeprefix("Skipped: ") in {gap.value for gap in Gap}
