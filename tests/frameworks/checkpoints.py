"""Random checkpoints of the table's models, under the names and layouts that are published.

Each step of a model has other values in every tensor, so that nothing stale goes unseen.
"""

import functools
import json
import re
import shutil
import tempfile
import zlib
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

import rdmad
from tests.frameworks.models import ALL_MODELS, SPECIAL_TOKENS, VOCABULARY
from tests.python.fp8_reference import quantised

LORA_RANK = 8


def _published_shapes(config):
    """transformers knows the checkpoints' names and layouts, and saves under them."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    architecture = getattr(transformers, config["architectures"][0])
    with tempfile.TemporaryDirectory() as folder:
        architecture(architecture.config_class.from_dict(config)).save_pretrained(folder)
        saved = safetensors.torch.load_file(Path(folder) / "model.safetensors")
        return {name: tuple(tensor.shape) for name, tensor in saved.items()}


def _prediction_layer(shapes, index):
    """DeepSeek's MTP layer, which transformers leaves out: a layer, and what surrounds it."""
    last, prefix = f"model.layers.{index - 1}.", f"model.layers.{index}."
    vocabulary, hidden = shapes["lm_head.weight"]
    layer = {name.removeprefix(last): shapes[name] for name in shapes if name.startswith(last)}
    layer |= {f"{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    layer |= {
        f"{name}.weight": (vocabulary, hidden) for name in ("embed_tokens", "shared_head.head")
    }
    layer["eh_proj.weight"] = (hidden, 2 * hidden)
    return {prefix + name: shape for name, shape in layer.items()}


@functools.cache
def _shapes(model):
    config = ALL_MODELS[model].config
    shapes = _published_shapes(json.loads(json.dumps(config)))  # It edits what it is given.
    if ALL_MODELS[model].has_transposed_experts:
        shapes |= {n: (s[0], s[2], s[1]) for n, s in shapes.items() if ".experts." in n}
    if config.get("num_nextn_predict_layers"):
        shapes |= _prediction_layer(shapes, config["num_hidden_layers"])
    return shapes


def _noise(name, shape, step):
    seed = zlib.crc32(f"{name} {step}".encode())
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _random(name, shape, step):
    noise = _noise(name, shape, step)
    if name.endswith("e_score_correction_bias"):
        return 5 + noise / 100  # bfloat16 would round these to a few values.
    if name.endswith("layer_scalar"):
        return torch.full(shape, 0.5 + step / 16, dtype=torch.bfloat16)
    is_gain = len(shape) == 1 and name.endswith("weight")
    return (1 + noise / 10 if is_gain else noise / 20).bfloat16()


def _scale(name, step):
    return (_noise(name, (), step) / 4).exp() / 50


def _in_fp8(tensors, quantization, step):
    is_static = quantization["activation_scheme"] == "static"
    result = {}
    for name, tensor in tensors.items():
        if not name.endswith("_proj.weight"):
            result[name] = tensor
            continue
        result |= quantised(name, tensor, "tensor" if is_static else "block")
        if is_static:
            layer = name.removesuffix(".weight")
            scales = [f"{layer}.input_scale"]
            if kv := re.fullmatch(r"(.*)\.([kv])_proj", layer):
                scales.append(f"{kv[1]}.{kv[2]}_scale")
            result |= {scale: _scale(scale, step) for scale in scales}
    return result


def weights(model, step):
    """The tensors of that checkpoint."""
    tensors = {name: _random(name, shape, step) for name, shape in _shapes(model).items()}
    quantization = ALL_MODELS[model].config.get("quantization_config")
    tensors = _in_fp8(tensors, quantization, step) if quantization else tensors
    if ALL_MODELS[model].has_lone_kv_scale:
        kept = (name for name in tensors if not name.endswith(".v_scale"))
        return {name.replace(".k_scale", ".kv_scale"): tensors[name] for name in kept}
    return tensors


def adapter_weights(step, model="qwen3"):
    """A LoRA adapter for every projection, under PEFT's names."""
    shapes = {}
    for name, shape in _shapes(model).items():
        if name.endswith("_proj.weight"):
            layer = "base_model.model." + name.removesuffix(".weight")
            shapes[f"{layer}.lora_A.weight"] = (LORA_RANK, shape[1])
            shapes[f"{layer}.lora_B.weight"] = (shape[0], LORA_RANK)
    return {name: _random(name, shape, step) for name, shape in shapes.items()}


ADAPTER_CONFIG = {
    "peft_type": "LORA",
    "task_type": "CAUSAL_LM",
    "r": LORA_RANK,
    "lora_alpha": 2 * LORA_RANK,
    "bias": "none",
    "target_modules": [f"{kind}_proj" for kind in ("q", "k", "v", "o", "gate", "up", "down")],
}


def publish(daemon, tensors, model="policy", **options):
    """Pushes the model's next version, as `rdmactl push` would, and returns its number."""
    with rdmad.connect(daemon.socket) as client:
        push = client.push(model, tensors, publication=True, **options)
        push.wait_committed()
        return push.version


def publish_adapter(daemon, tensors, model="adapter", **config):
    """Returns its path for vLLM."""
    metadata = {"adapter_config.json": json.dumps(ADAPTER_CONFIG | config)}
    return f"rdmad://{model}/{publish(daemon, tensors, model, metadata=metadata)}"


def _save_tokenizer(folder):
    """One token for each byte, and fillers that no text produces."""
    tokens = SPECIAL_TOKENS + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"<{index}>" for index in range(len(tokens), VOCABULARY)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL_TOKENS})
    tokenizer.save_pretrained(folder)


def _save_processors(folder, vision):
    common = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": vision["patch_size"],
        "temporal_patch_size": 2,
        "merge_size": 2,
        "size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32},
    }
    for file, kind in {
        "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }.items():
        (folder / file).write_text(json.dumps(common | kind))


class Checkpoints:
    """Saves each checkpoint under `root` when it is first asked for, and returns its folder."""

    def __init__(self, root):
        self._root = Path(root)

    def __call__(self, model, step):
        folder = self._root / f"{model}-{step}"
        if not folder.exists():
            config = ALL_MODELS[model].config
            _save_tokenizer(folder)
            if "vision_config" in config:
                _save_processors(folder, config["vision_config"])
            (folder / "config.json").write_text(json.dumps(config))
            self._save(weights(model, step), folder / "model.safetensors")
        return folder

    def without_weights(self, model):
        folder = self._root / f"{model}-bare"
        if not folder.exists():
            shutil.copytree(self(model, 0), folder, ignore=shutil.ignore_patterns("*.safetensors"))
        return folder

    def adapter(self, step):
        folder = self._root / f"adapter-{step}"
        if not folder.exists():
            folder.mkdir(parents=True)
            (folder / "adapter_config.json").write_text(json.dumps(ADAPTER_CONFIG))
            self._save(adapter_weights(step), folder / "adapter_model.safetensors")
        return folder

    @staticmethod
    def _save(tensors, path):
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
