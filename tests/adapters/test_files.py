"""Finding a saved adapter's files and its base, and naming what is wrong with them."""

import shutil
import sys
from unittest import mock

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

from tests.adapters.helpers import (
    WEIGHTS,
    assert_merges,
    edit_weights,
    logits,
    setting,
    without,
)
from tests.families import family, tiny_tokenizer
from twostroke import TwostrokeError, UnsupportedModelError
from twostroke.export import export_model
from twostroke.exporter.source import load_model, recognise
from twostroke.exporter.tokenizer_source import source_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_the_names_of_a_compiled_model_and_a_pickle_of_tensors(adapter):
    expected = logits(load_model(adapter, "fp32"))
    weights = safetensors.torch.load((adapter / WEIGHTS).read_bytes())
    (adapter / WEIGHTS).unlink()
    torch.save({f"_orig_mod.{name}": tensor for name, tensor in weights.items()}, adapter / "adapter_model.bin")
    assert_merges(adapter, expected)


def test_a_whole_number_may_have_a_point(adapter):
    expected = logits(load_model(adapter, "fp32"))
    setting(r=4.0, lora_alpha=6.0)(adapter)
    assert_merges(adapter, expected)


def test_a_moved_base(adapter, tmp_path, cli):
    expected = logits(load_model(adapter, "fp32"))
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    status, _, err = cli("export", adapter, "-o", tmp_path / "bundle")
    assert status == 1
    assert f"{tmp_path / 'base'} does not exist. Name the base model's folder or hub id with --base" in err
    assert_merges(recognise(adapter, moved), expected)
    with pytest.raises(TwostrokeError, match="for a saved PEFT adapter"):
        export_model(moved, tmp_path / "bundle", "cpu", base=moved)
    with pytest.raises(TwostrokeError, match="holds an adapter too"):
        export_model(adapter, tmp_path / "bundle", "cpu", base=adapter)


@pytest.fixture
def on_the_hub(adapter, tmp_path, monkeypatch):
    """Both are in the hub's cache, and the hub is not asked."""
    setting(base_model_name_or_path="someone/base")(adapter)
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    for name in "base", "adapter":
        repository = tmp_path / f"cache/models--someone--{name}"
        shutil.copytree(tmp_path / name, repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return "someone/adapter"


def test_an_adapter_and_its_base_by_their_hub_ids(on_the_hub, adapter, tmp_path):
    assert_merges(on_the_hub, logits(load_model(recognise(adapter, tmp_path / "base"), "fp32")))
    assert source_tokenizer(recognise(on_the_hub)).get_vocab() == tiny_tokenizer().get_vocab()


def test_a_failure_of_the_hub_is_not_taken_for_an_adapter_without_a_tokenizer(on_the_hub, monkeypatch):
    source = recognise(on_the_hub)
    failure = huggingface_hub.errors.HfHubHTTPError("503 Service Unavailable", response=mock.Mock(headers={}))
    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", mock.Mock(side_effect=failure))
    with pytest.raises(TwostrokeError, match="cannot load someone/adapter"):
        source.has_tokenizer()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (without("1.self_attn.v_proj.lora_B"), r"layers\.1\.self_attn\.v_proj\.lora_B"),
        (without("model.norm"), r"lacks the tensor.*model\.norm"),
        (lambda folder: edit_weights(folder, lambda weights: {}), "lacks the tensor"),
        (lambda folder: (folder / WEIGHTS).unlink(), "has no adapter_model"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"cut"), "cannot load"),
        (lambda folder: (folder / "adapter_config.json").write_text("{,}"), "not a JSON object"),
        (lambda folder: (folder / "chat_template.jinja").write_text("x"), "only part of a tokenizer"),
        (setting(r="4"), "sets r to the text '4'"),
        (setting(lora_dropout=None), "sets lora_dropout to null"),
        (setting(lora_alpha=None), "sets lora_alpha to null"),
        (setting(r=8), "size mismatch.*--base"),
        (setting(target_modules=["q_proj"]), "no place for 4 of the adapter's tensors"),
        (setting(base_model_name_or_path=None), "does not name its base"),
        (setting(peft_type=None), "no peft_type"),
        (setting(use_a_later_idea=True), "use_a_later_idea.*Upgrade peft"),
        (setting(megatron_config={"a": 1}, megatron_core="this"), "megatron_config"),
        (setting(peft_type="XLORA"), "XLORA"),
        *(
            (setting(init_lora_weights=init), f"{init}.*path_initial_model_for_weight_conversion")
            for init in ("pissa_niter_4", "corda", "astra", "lora_ga")
        ),
        (setting(init_lora_weights="loftq"), "loftq.*--base"),
        (lambda folder: family("gpt2").config.save_pretrained(folder), "is a gpt2 model's.*--base"),
        (lambda folder: (folder / "tokenizer_config.json").write_text("{}"), "cannot read eos_token"),
    ],
)
def test_a_bad_adapter_gets_an_error_that_names_the_cause(adapter, tmp_path, damage, words):
    damage(adapter)
    with pytest.raises(TwostrokeError, match=words):
        export_model(adapter, tmp_path / "bundle", "cpu", progress=False)


def test_a_tensor_that_the_base_lacks(adapter, tmp_path):
    file = tmp_path / "base/model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    del weights["model.layers.0.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, file)
    with pytest.raises(UnsupportedModelError, match=r"layers\.0\.mlp\.up_proj"):
        load_model(adapter, "fp32")


def test_a_missing_peft_is_named(adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(TwostrokeError, match="pip install peft"):
        load_model(adapter, "fp32")
