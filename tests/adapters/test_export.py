"""Adapters on decoders, classifiers and embedders, from the source to a checked bundle."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from peft import get_peft_model

import twostroke
from tests import sentence_models
from tests.adapters.helpers import (
    assert_merges,
    fine_tune,
    logits,
    lora,
    lora_on_experts,
    trained,
    without,
)
from tests.families import tiny_tokenizer
from tests.helpers import assert_close
from tests.untouched import untouched
from twostroke import UnsupportedModelError, parity
from twostroke.bundle.reference import Reference
from twostroke.export import export_model
from twostroke.exporter import source as sources
from twostroke.exporter.eager import run_case
from twostroke.exporter.source import load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
full = pytest.mark.full


def test_an_adapter_folder_from_the_command_line(tmp_path, cli):
    model = fine_tune(tmp_path, lora(modules_to_save=["embed_tokens", "lm_head"]), rows=321)
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter/generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    base = (tmp_path / "base").rename(tmp_path / "moved")
    bundle = tmp_path / "bundle"
    status, _, err = cli("export", tmp_path / "adapter", "--base", base, "-o", bundle, "--target", "cpu")
    assert status == 0, err

    text = "the <new> fox"
    with twostroke.load(bundle) as served:
        assert_close(served.forward(text), logits(model, tokenizer.encode(text)))
        assert len(served.generate(text).token_ids) == 3
    reference = Reference.load(bundle / "reference.npz")
    model.set_attn_implementation("eager")
    with torch.no_grad():
        assert np.array_equal(reference.logits[0], run_case(model.get_base_model(), reference.cases[0])["logits"])
    assert cli("parity", bundle, "--against", tmp_path / "adapter", "--base", base)[0] == 0


@full
@pytest.mark.parametrize(
    ("name", "config", "target"),
    [("llama", lambda: lora(use_dora=True), "cpu"), ("mixtral", lora_on_experts, "tensorrt")],
    ids=["dora", "experts"],
)
def test_a_model_in_training_exports_in_16_bits(tmp_path, name, config, target):
    model = fine_tune(tmp_path, config(), name, dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    with untouched(model):
        bundle = export_model(model, tmp_path / "bundle", target, dtype="bf16", progress=False)
        assert parity.check(bundle, model, "onnxruntime", device="cpu").passed
    with model.disable_adapter():
        assert not parity.check(bundle, model, "onnxruntime", device="cpu").passed


@full
def test_a_wrong_merge_is_never_published_even_in_16_bits(tmp_path, monkeypatch):
    def merge_wrongly(model, dtype, merge=sources.merge_adapters):
        merge(model, dtype)
        model.model.layers[1].self_attn.v_proj.weight *= 1.5

    model = fine_tune(tmp_path, lora())
    monkeypatch.setattr(sources, "merge_adapters", merge_wrongly)
    with pytest.raises(UnsupportedModelError, match=r"(?s)do not give torch's answers.*layers\.1\.self_attn\.v_proj"):
        export_model(model, tmp_path / "bundle", "cpu", dtype="bf16", progress=False)


@full
def test_a_merged_model_is_quantized(adapter, tmp_path):
    bundle = export_model(adapter, tmp_path / "bundle", "cpu", quantize="int8", progress=False)
    assert parity.check(bundle, adapter).passed


def save_classifier(folder, auto, task):
    """Its base has no head."""
    base = sentence_models.save_plain(folder / "base")
    model = auto.from_pretrained(base, id2label=dict(enumerate("abc")), use_kernels=False)
    model = trained(get_peft_model(model, lora(["query", "value"], task_type=task))).eval()
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize(("task", "head"), [("SEQ_CLS", "Sequence"), ("TOKEN_CLS", "Token")])
def test_a_classifier_takes_its_head_from_the_adapter(tmp_path, task, head):
    model = save_classifier(tmp_path, getattr(transformers, f"AutoModelFor{head}Classification"), task)
    assert_merges(tmp_path / "adapter", logits(model))
    assert_merges(model, logits(model))
    without("classifier")(tmp_path / "adapter")
    with pytest.raises(UnsupportedModelError, match="classifier"):
        load_model(tmp_path / "adapter", "fp32")


@full
def test_a_classifier_exports_with_its_labels(tmp_path):
    model = save_classifier(tmp_path, transformers.AutoModelForSequenceClassification, "SEQ_CLS")
    model.config.save_pretrained(tmp_path / "adapter")
    served = sentence_models.exported(tmp_path / "adapter", tmp_path, dtype="fp32")
    assert served.bundle.manifest.encoding.labels == ("a", "b", "c")
    ids = sentence_models.tokenizer().encode("Fox")
    assert_close(served.encode("Fox").logits.ravel(), logits(model, ids))


@full
def test_an_adapter_on_an_embedder_keeps_its_pooling(tmp_path):
    base = sentence_models.save_embedder(tmp_path / "base")
    embedder = sentence_models.SentenceTransformer(str(base), device="cpu")
    model = trained(get_peft_model(embedder[0].model, lora(["query", "value"], task_type="FEATURE_EXTRACTION")))
    model.save_pretrained(tmp_path / "adapter")
    served = sentence_models.exported(tmp_path / "adapter", tmp_path)
    assert_close(served.embed(sentence_models.TEXTS), embedder.encode(sentence_models.TEXTS))
