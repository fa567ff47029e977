"""Too little memory or disk is said before the weights are read, and enough is never refused."""

import os
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import LlamaConfig

from tests.tiny import tiny_model
from twostroke import TwostrokeError
from twostroke.cpu_kernels.library import SWITCH
from twostroke.export import export_model
from twostroke.exporter import room, write
from twostroke.exporter.loading.lean import loading_leanly

GB = 10**9


class StartedError(Exception):
    """The export got past its checks."""


@pytest.fixture
def attempt(monkeypatch, tmp_path):
    def started(*_):
        raise StartedError

    def attempt(source, memory=1000 * GB, disk=1000 * GB, target="cpu", **options):
        monkeypatch.setattr(write, "write_decoder", started)
        monkeypatch.setattr(room, "available_memory", lambda: memory)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))
        with pytest.raises((TwostrokeError, StartedError)) as caught:
            export_model(source, tmp_path / "bundle", target, tokenizer=False, progress=False, **options)
        assert not (tmp_path / "bundle").exists()
        return str(caught.value) or "started"

    return attempt


def test_the_config_alone_gives_the_figures(attempt, tmp_path):
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder := tmp_path / "7B")
    assert "13.8 GB of memory, quantized or not, for 13.5 GB of weights, and 8.0 GB is" in attempt(folder, 8 * GB)
    assert "13.5 GB of disk, and 9.0 GB is free" in attempt(folder, disk=9 * GB)
    assert "29.5 GB of disk" in attempt(folder, disk=20 * GB, quantize="int8")  # 2.5 for calibration
    assert "27.0 GB of disk" in attempt(folder, disk=20 * GB, target="tensorrt", dtype="fp32")
    assert "cannot load" in attempt(folder, 16 * GB, 14 * GB)


def test_the_stored_dtype_counts_and_not_the_configs(attempt, tmp_path):
    model = tiny_model("llama")
    halved = 2 * model.num_parameters()
    model.save_pretrained(tmp_path / "fp32")
    assert "With --dtype bf16" in attempt(tmp_path / "fp32", memory=1.5 * halved)
    assert "of disk" in attempt(tmp_path / "fp32", disk=1.5 * halved)
    assert attempt(tmp_path / "fp32", 1.5 * halved, 1.5 * halved, dtype="bf16") == "started"

    model.bfloat16().save_pretrained(tmp_path / "bf16")
    shutil.copy(tmp_path / "fp32/config.json", tmp_path / "bf16")
    assert attempt(tmp_path / "bf16", 1.5 * halved, 1.01 * halved) == "started"


def test_fp32_weights_count_beside_integers_and_under_an_adapter_in_any_dtype(attempt, tmp_path, monkeypatch):
    model = tiny_model("llama")
    memory = 1.5 * 2 * model.num_parameters()
    model.model.register_buffer("position_ids", torch.arange(8)[None])
    model.save_pretrained(tmp_path / "base")
    assert "of memory" in attempt(tmp_path / "base", memory)

    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    for dtype in "fp32", "bf16":
        message = attempt(tmp_path / "adapter", memory, base=tmp_path / "base", dtype=dtype)
        assert "of memory" in message
        assert "--dtype" not in message
    monkeypatch.setenv(room.SWITCH, "0")
    assert attempt(tmp_path / "base", memory) == "started"


def test_loading_changes_nothing_that_others_set_in_the_environment(monkeypatch):
    monkeypatch.setenv("SET_MEANWHILE", "before")
    with loading_leanly(in_fp32=True):
        os.environ["SET_MEANWHILE"] = "meanwhile"
    assert os.environ["SET_MEANWHILE"] == "meanwhile"
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_a_merged_layer_counts_in_fp32(attempt, tmp_path):
    model = tiny_model("llama").bfloat16()
    memory = 1.5 * 2 * model.num_parameters()
    model.save_pretrained(tmp_path / "base")
    peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path / "adapter")
    assert "With --dtype bf16" in attempt(tmp_path / "adapter", memory, base=tmp_path / "base")


def test_a_callers_model_stays_beside_the_check(attempt, monkeypatch):
    model = tiny_model("llama").bfloat16()
    size = 2 * model.num_parameters()
    assert "delete it from memory" in attempt(model, memory=size / 2)
    assert attempt(model, memory=1.5 * size) == "started"
    monkeypatch.setenv(SWITCH, "0")
    assert "twostroke doctor" in attempt(model, memory=1.5 * size)
