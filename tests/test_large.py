"""Models of gigabytes, one of them past protobuf's 2 GB limit."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import twostroke
from tests.helpers import assert_close, python, tokens, torch_logits


@pytest.mark.full
def test_weights_past_2_gb_export_in_bounded_memory(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 2048, "intermediate_size": 16384, "num_hidden_layers": 4, "num_attention_heads": 16}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32000, **sizes)).eval()
    model.save_pretrained(tmp_path / "model")
    code = """
from twostroke.export import export_model
export_model(*sys.argv[1:], "cpu")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    run = python(code, tmp_path / "model", tmp_path / "bundle")
    assert run.returncode == 0, run.stderr
    weights = (tmp_path / "bundle/weights.bin").stat().st_size
    assert weights > 2**31
    assert int(run.stdout) * 1024 <= 1.3 * weights + 1.5e9
    assert_close(twostroke.load(tmp_path / "bundle").forward(tokens(5)), torch_logits(model, tokens(5)))


@pytest.mark.full
@pytest.mark.parametrize("shape", [("1B", "--layers", "8"), ("mixture",)], ids=" ".join)
def test_a_16_bit_checkpoint_exports_within_its_bounds_of_memory_and_disk(shape, tmp_path):
    command = [sys.executable, "-m", "benchmarks.export_size", *shape, "--work", tmp_path]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert run.returncode == 0, run.stdout + run.stderr
