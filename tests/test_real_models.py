"""Real checkpoints, from the hub."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import twostroke
from tests.helpers import GPT2, SMOLLM2, torch_generate
from twostroke.parity import check

TEXTS = ["Hello", "The capital of France is", "def fibonacci(n):\n    ", "我爱北京 🙂 and then, after a while, they"]


@pytest.mark.parametrize(
    ("name", "target"),
    [
        (GPT2, "cpu"),
        (SMOLLM2, "cpu"),
        *(pytest.param(name, "tensorrt", marks=pytest.mark.full) for name in (GPT2, SMOLLM2)),
    ],
)
def test_greedy_text_is_transformers(exported, name, target):
    source, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    path = exported(name, target)
    with twostroke.load(path, "onnxruntime", threads=1) as model:
        for text, result in zip(TEXTS, model.generate(TEXTS, max_new_tokens=16), strict=True):
            assert result.token_ids == torch_generate(source, tokenizer.encode(text), max_new_tokens=16)
            assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
    assert (path / "weights.bin").stat().st_size <= 1.05 * 4 * source.num_parameters()


@pytest.mark.full
def test_a_forward_loop_cached_generation_and_transformers_agree(exported):
    prompt = [12166, 10699, 16752, 4454]
    with twostroke.load(exported(GPT2), threads=1) as model:
        grown = list(prompt)
        for _ in range(32):
            grown.append(int(model.forward(grown)[-1].argmax()))
        cached = model.generate(prompt, max_new_tokens=32).token_ids
    assert grown[4:] == cached == torch_generate(AutoModelForCausalLM.from_pretrained(GPT2), prompt, max_new_tokens=32)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_gpt2_in_16_bits(exported, dtype):
    report = check(exported(GPT2, "tensorrt", dtype), against=GPT2, backend="onnxruntime")
    assert report.passed
    assert report.mean_kl < 1e-3
