"""Merged weights give peft's own answers, unmerged. What cannot be merged is refused."""

import copy

import numpy as np
import peft
import pytest
import torch

from tests.adapters.helpers import (
    ATTENTION,
    IDS,
    TIED,
    assert_merges,
    fine_tune,
    logits,
    lora,
    lora_on_experts,
    trained,
)
from tests.families import family
from tests.helpers import assert_close
from tests.untouched import untouched
from twostroke import TwostrokeError, UnsupportedModelError, parity
from twostroke.export import export_model
from twostroke.exporter.eager import computing_in_fp32
from twostroke.exporter.loading.adapter_files import MERGEABLE
from twostroke.exporter.source import load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
full = pytest.mark.full
METHODS = {
    "ADALORA": lambda: peft.AdaLoraConfig(target_modules=ATTENTION, total_step=10),
    "IA3": lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "LOHA": lambda: peft.LoHaConfig(target_modules=ATTENTION),
    "LOKR": lambda: peft.LoKrConfig(target_modules=ATTENTION),
    "OFT": lambda: peft.OFTConfig(target_modules=ATTENTION),
    "VERA": lambda: peft.VeraConfig(target_modules=ATTENTION),
    "LN_TUNING": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "TRAINABLE_TOKENS": lambda: peft.TrainableTokensConfig(token_indices=[5, 6]),
}
LORAS = {
    "modules_to_save": ("llama", lambda: lora("all-linear", modules_to_save=["lm_head", "norm"])),
    "dora": ("llama", lambda: lora(use_dora=True)),
    "rslora": ("llama", lambda: lora(use_rslora=True, rank_pattern={"v_proj": 8}, lora_dropout=0.5)),
    "conv1d": ("gpt2", lambda: lora(["c_attn", "c_proj"], fan_in_fan_out=True, bias="all")),
    "tied-input": (TIED, lambda: lora(["embed_tokens"])),
    "tied-output": (TIED, lambda: lora(["lm_head"])),
}
MORE_LORAS = {
    "conv1d-dora": ("gpt2", lambda: lora(["c_attn"], fan_in_fan_out=True, use_dora=True)),
    "tied-both": (TIED, lambda: lora(["embed_tokens", "lm_head"], ensure_weight_tying=True)),
    "tied-saved": (TIED, lambda: lora(modules_to_save=["embed_tokens"])),
    "tied-saved-both": (TIED, lambda: lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "scaled-embedding": ("gemma2", lambda: lora(["embed_tokens", "q_proj"])),
    "pissa": ("llama", lambda: lora(init_lora_weights="pissa")),
    "olora": ("llama", lambda: lora(init_lora_weights="olora")),
    "eva": ("llama", lambda: lora(init_lora_weights="eva", eva_config=peft.EvaConfig())),
    "replicated": ("llama", lambda: lora(layer_replication=[(0, 2), (1, 2)])),
    "experts": ("mixtral", lora_on_experts),
    **{method: (TIED, config) for method, config in METHODS.items()},
}


@pytest.mark.parametrize("kind", [*LORAS, *(pytest.param(kind, marks=full) for kind in MORE_LORAS)])
def test_merged_weights_give_pefts_answers(tmp_path, kind):
    name, config = (LORAS | MORE_LORAS)[kind]
    model = fine_tune(tmp_path, config(), name)
    expected = logits(model)
    assert not parity.compare(logits(family(name)), expected, 1e-3)
    base_file = (tmp_path / "base/model.safetensors").read_bytes()
    assert_merges(tmp_path / "adapter", expected)
    assert (tmp_path / "base/model.safetensors").read_bytes() == base_file
    with untouched(model.train()):
        assert_merges(model, expected)


def test_every_method_that_is_taken_is_tested():
    assert set(MERGEABLE) == {"LORA", *METHODS}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mistral", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (TIED, {"trainable_token_indices": [131, 132]}),
        pytest.param(TIED, {"targets": ["embed_tokens", "q_proj"]}, marks=full),
        pytest.param("mistral", {}, marks=full),
    ],
)
def test_resized_embeddings(tmp_path, name, settings):
    model = fine_tune(tmp_path, lora(**settings), name, rows=133)
    ids = [*IDS, 131, 132]
    assert_merges(tmp_path / "adapter", logits(model, ids), ids)
    assert_merges(model, logits(model, ids), ids)


def test_added_rows_that_were_not_saved(tmp_path):
    config = lora(trainable_token_indices=[131, 132])
    model = fine_tune(tmp_path, config, TIED, rows=133)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_merges(tmp_path / "adapter", logits(model, [4, 132]), [4, 132])

    model = fine_tune(tmp_path, config, "mistral", rows=133)  # nothing holds the new rows of its own lm_head
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(UnsupportedModelError, match=r"lm_head\.weight"):
        load_model(tmp_path / "adapter", "fp32")


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_sum_is_rounded_once(tmp_path, stored):
    model = fine_tune(tmp_path, lora(), dtype=stored)
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    exact = layer.base_layer.weight.float() + layer.get_delta_weight("default")
    for source in model, tmp_path / "adapter":
        for dtype, expected in ("fp32", exact), ("bf16", exact.bfloat16()):
            merged = load_model(source, dtype)
            assert {parameter.dtype for parameter in merged.parameters()} == {expected.dtype}
            assert torch.equal(merged.model.layers[0].self_attn.q_proj.weight, expected)


def test_an_adapter_on_16_bit_experts_counts_once_in_every_call_of_the_reference(tmp_path):
    model = fine_tune(tmp_path, lora_on_experts(), "mixtral", dtype=torch.bfloat16)
    with computing_in_fp32(load_model(model, "bf16", merged=False)) as twin:
        first = logits(twin)
        second = logits(twin)
    assert np.array_equal(first, second)
    assert_close(first, logits(model.float()))


def test_only_adapted_weights_are_copied(tmp_path):
    model = fine_tune(tmp_path, lora())
    own = {parameter.data_ptr() for parameter in model.parameters()}
    copied = {name for name, each in load_model(model, "fp32").named_parameters() if each.data_ptr() not in own}
    assert {name.split(".")[-2] for name in copied} == set(ATTENTION)


def test_the_adapters_that_count_are_those_that_forward_would_apply(tmp_path):
    model = fine_tune(tmp_path, lora(modules_to_save=["lm_head"]))
    model.add_adapter("second", lora(["q_proj", "up_proj"]))
    model.set_adapter("second")
    trained(model, "second").eval()
    answers = []

    def check():
        expected = logits(copy.deepcopy(model))
        with untouched(model):
            assert_merges(model, expected)
        answers.append(expected)

    check()
    model.set_adapter("default")
    check()
    with model.disable_adapter():
        check()
    assert not any(parity.compare(answers[0], other) for other in answers[1:])
    model.merge_adapter()
    check()
    assert_close(answers[-1], answers[1])
    with model.disable_adapter():
        check()
    assert_close(answers[-1], answers[2])


def test_two_active_adapters_that_transformers_added():
    model = copy.deepcopy(family("llama"))
    for name in "first", "second":
        model.add_adapter(lora(), name)
        trained(model, name)
    model.set_adapter(["first", "second"])
    with untouched(model):
        assert_merges(model, logits(model))


def test_an_adapter_that_is_merged_and_unloaded(tmp_path):
    model = fine_tune(tmp_path, lora())
    expected = logits(model)
    plain = model.merge_and_unload()
    assert_merges(plain, expected)
    assert_merges(model, expected)
    plain.save_pretrained(tmp_path / "adapter")
    with pytest.raises(TwostrokeError, match="both a whole model and an adapter"):
        load_model(tmp_path / "adapter", "fp32")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING"),
        (lambda: lora(alora_invocation_tokens=[5]), "Activated LoRA"),
        (lambda: lora(lora_bias=True), "cannot merge the adapter into model.layers.0.self_attn.q_proj.*lora_bias"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, config, words):
    for source in fine_tune(tmp_path, config()), tmp_path / "adapter":
        with pytest.raises(UnsupportedModelError, match=words):
            export_model(source, tmp_path / "bundle", "cpu", progress=False)


def test_a_layer_that_peft_merges_wrongly_is_named(adapter, monkeypatch):
    right = peft.tuners.lora.Linear.get_delta_weight
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *given: 1.01 * right(*given))
    with pytest.raises(UnsupportedModelError, match=r"layers\.0\.self_attn\.q_proj: merged, its output is off"):
        load_model(adapter, "bf16")
