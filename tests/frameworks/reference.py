"""Tells from a server's output which weights made it. transformers is the reference."""

import dataclasses
import functools

import torch
import transformers

from tests.frameworks.checkpoints import ADAPTER_CONFIG, adapter_weights, weights
from tests.frameworks.models import MODELS

PROMPT = list(range(10, 80))  # Its first 64 tokens fill blocks of the prefix cache.
STEPS = range(4)
# In log-probability. bfloat16 is off by up to 0.04, and other weights by about 3.
_TOLERANCE = 0.12


@dataclasses.dataclass
class Completion:
    """Of PROMPT, by the model "qwen3"."""

    tokens: list = dataclasses.field(default_factory=list)
    logprobs: list = dataclasses.field(default_factory=list)
    finish_reason: str | None = None

    def steps(self):
        """For each token, the step whose weights computed it and all its context, or else None."""
        return self._match({step: _model(step) for step in STEPS})

    def adapters(self, step):
        """The same for the adapter, over that step's weights."""
        return self._match({adapter: _model(step, adapter) for adapter in STEPS})

    @torch.no_grad()
    def _match(self, models):
        assert self.tokens
        matches = [None] * len(self.tokens)
        for label, model in models.items():
            logits = model(torch.tensor([PROMPT + self.tokens])).logits[0, len(PROMPT) - 1 : -1]
            rows = zip(logits.log_softmax(-1), self.tokens, self.logprobs, strict=True)
            for index, (row, token, logprob) in enumerate(rows):
                if max(abs(row[token] - logprob), row.max() - logprob) < _TOLERANCE:
                    matches[index] = label
        return matches


@functools.cache
def _model(step, adapter=None):
    state = {name: tensor.float() for name, tensor in weights("qwen3", step).items()}
    factors = {} if adapter is None else adapter_weights(adapter)
    for name, down in factors.items():
        if ".lora_A." in name:
            product = factors[name.replace("lora_A", "lora_B")].float() @ down.float()
            target = name.removeprefix("base_model.model.").replace(".lora_A", "")
            state[target] += product * ADAPTER_CONFIG["lora_alpha"] / ADAPTER_CONFIG["r"]
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**MODELS["qwen3"].config))
    model.load_state_dict(state)
    return model.eval()
