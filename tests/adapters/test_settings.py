"""A saved adapter gets the config, the tokenizer and the special tokens of its training."""

import copy

import pytest
import transformers
from peft import get_peft_model
from transformers.trainer_utils import align_special_tokens

from tests import sentence_models
from tests.adapters.helpers import (
    assert_merges,
    fine_tune,
    logits,
    lora,
    trained,
)
from tests.families import tiny_tokenizer
from tests.helpers import edit_json
from twostroke import TwostrokeError, UnsupportedModelError, parity
from twostroke.export import export_model
from twostroke.exporter.source import load_model, recognise
from twostroke.exporter.text_files import generation_defaults
from twostroke.exporter.tokenizer_source import source_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_without_a_tokenizer_or_defaults_of_its_own_it_takes_the_bases(adapter, tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    edit_json(tmp_path / "base/generation_config.json", max_new_tokens=7)
    assert source_tokenizer(recognise(adapter)).get_vocab() == tiny_tokenizer().get_vocab()
    assert load_model(adapter, "fp32").generation_config.max_new_tokens == 7

    fine_tune(tmp_path, lora(), rows=322)
    with pytest.raises(TwostrokeError, match=r"322 tokens.*--tokenizer"):
        export_model(adapter, tmp_path / "bundle", "cpu", progress=False)


def test_the_model_is_built_from_the_config_that_the_adapter_saved(tmp_path):
    base = sentence_models.save_decoder(tmp_path / "base")
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(base, rope_parameters=rope)
    model = trained(get_peft_model(model, lora())).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert not parity.compare(logits(load_model(tmp_path / "adapter", "fp32")), logits(model), 1e-3)
    model.config.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/config.json", dtype="bfloat16", quantization_config={"load_in_4bit": True})  # QLoRA's
    assert_merges(tmp_path / "adapter", logits(model))


@pytest.mark.parametrize(("settings", "rows"), [({}, 133), ({"layer_replication": [(0, 2), (1, 2)]}, None)])
def test_a_saved_config_that_is_larger_than_the_bases_weights(tmp_path, settings, rows):
    model = fine_tune(tmp_path, lora(**settings), "mistral", rows)
    model.config.pad_token_id = model.config.vocab_size - 1
    model.config.save_pretrained(tmp_path / "adapter")
    assert_merges(tmp_path / "adapter", logits(model))
    if rows:
        model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        with pytest.raises(UnsupportedModelError, match="embed_tokens"):
            load_model(tmp_path / "adapter", "fp32")


@pytest.mark.parametrize("auto", [transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText])
def test_the_saved_config_of_a_multimodal_base_may_be_its_text_part_alone(tmp_path, auto):
    text = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.3}
    layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text | layers, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    config.text_config.rms_norm_eps = 0.5
    model = trained(get_peft_model(auto.from_pretrained(tmp_path / "base", config=config), lora())).eval()
    model.save_pretrained(tmp_path / "adapter")
    model.config.save_pretrained(tmp_path / "adapter")
    assert_merges(tmp_path / "adapter", logits(model))


def aligned(folder, auto, task, saves, **special_tokens):
    """An adapter as Trainer leaves it, with either its config or its tokenizer."""
    model = auto.from_pretrained(sentence_models.save_decoder(folder / "base"))
    model = trained(get_peft_model(model, lora(task_type=task))).eval()
    tokenizer = copy.deepcopy(sentence_models.byte_tokenizer())
    tokenizer.add_special_tokens(special_tokens)
    align_special_tokens(model, tokenizer)
    model.save_pretrained(folder / "adapter")
    (model.config if saves == "config" else tokenizer).save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize("saves", ["config", "tokenizer"])
def test_a_last_token_head_skips_the_padding_token_of_its_training(tmp_path, saves):
    model = aligned(tmp_path, transformers.AutoModelForSequenceClassification, "SEQ_CLS", saves, pad_token="<|end|>")
    ids = [5, 6, sentence_models.END]
    assert_merges(tmp_path / "adapter", logits(model, ids[:-1]), ids)


@pytest.mark.parametrize("saves", ["config", "tokenizer"])
def test_an_adapter_ends_at_the_end_token_of_its_training(tmp_path, saves):
    model = aligned(tmp_path, transformers.AutoModelForCausalLM, "CAUSAL_LM", saves, eos_token="<|start|>")
    source = recognise(tmp_path / "adapter")
    ends = generation_defaults(source, load_model(source, "fp32"))["eos_token_id"]
    assert ends == model.generation_config.eos_token_id
    assert ends[0] == sentence_models.byte_tokenizer().convert_tokens_to_ids("<|start|>")
    transformers.GenerationConfig(eos_token_id=9).save_pretrained(tmp_path / "adapter")
    assert load_model(source, "fp32").generation_config.eos_token_id == 9
