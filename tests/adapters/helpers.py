"""Makes PEFT adapters of tiny models, and damages their files."""

import copy

import safetensors.torch
import torch
import transformers
from peft import LoraConfig, get_peft_model

from tests.families import family
from tests.helpers import assert_close, edit_json, tokens
from twostroke.exporter.loading.merge import has_adapters
from twostroke.exporter.source import load_model

TIED = "llama-yarn"
ATTENTION = ["q_proj", "v_proj"]
WEIGHTS = "adapter_model.safetensors"
IDS = [*tokens(9), 5, 6]


def lora(targets=ATTENTION, **settings):
    return LoraConfig(r=4, lora_alpha=6, target_modules=targets, **{"task_type": "CAUSAL_LM", **settings})


def lora_on_experts():
    return lora([], target_parameters=["experts.gate_up_proj", "experts.down_proj"])


@torch.no_grad()
def trained(model, name="default"):
    """A new adapter changes nothing, and would hide any fault."""
    for key, parameter in model.named_parameters():
        if parameter.requires_grad and (name in key or "bias" in key):
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def fine_tune(folder, config, name="llama", rows=None, dtype=torch.float32):
    """Saves a base and an adapter in the folder, and gives the PeftModel."""
    torch.manual_seed(0)
    copy.deepcopy(family(name)).to(dtype).save_pretrained(folder / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", use_kernels=False)
    if rows:
        base.resize_token_embeddings(rows, mean_resizing=False)
    model = trained(get_peft_model(base, config)).eval()
    model.save_pretrained(folder / "adapter")
    return model


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=torch.tensor([ids])).logits[0].float().numpy()


def assert_merges(source, expected, ids=IDS):
    merged = load_model(source, "fp32")
    assert not has_adapters(merged)
    assert_close(logits(merged, ids), expected)
    assert_close(logits(load_model(source, "fp32", merged=False), ids), expected)


def edit_weights(folder, change):
    weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    safetensors.torch.save_file(change(weights), folder / WEIGHTS)


def without(part):
    return lambda folder: edit_weights(folder, lambda weights: {k: v for k, v in weights.items() if part not in k})


def setting(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)
