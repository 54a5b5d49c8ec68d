import pytest
import torch
import transformers


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Folders of a small chat model: as it is published, and after two rounds of training."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # Its 9 heads and 3 KV heads do not divide in two, so each layer loses one group of them.
    model.config.update({"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64})
    state = model.state_dict()
    model = transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.bfloat16)
    model.load_state_dict(
        {key: state[key][tuple(map(slice, t.shape))] for key, t in model.state_dict().items()}
    )
    torch.manual_seed(0)
    folders = []
    for _ in range(3):
        folders.append(tmp_path_factory.mktemp("checkpoint"))
        model.save_pretrained(folders[-1])
        tokenizer.save_pretrained(folders[-1])
        for parameter in model.parameters():
            parameter.data += 0.1 * parameter.data.float().std() * torch.randn(parameter.shape)
    return folders
