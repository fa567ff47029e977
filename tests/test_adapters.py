"""PEFT adapters, saved and in memory. The expected answer is always peft's own, unmerged."""

import copy
import json
import shutil
import sys
from unittest import mock

import huggingface_hub
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.trainer_utils import align_special_tokens

import twostroke
from tests import sentence_models
from tests.families import family, tiny_tokenizer
from tests.helpers import assert_close, edit_json, tokens
from tests.untouched import untouched
from twostroke import TwostrokeError, UnsupportedModelError, parity
from twostroke.bundle.reference import Reference
from twostroke.export import export_model
from twostroke.exporter import source as sources
from twostroke.exporter.eager import computing_in_fp32, run_case
from twostroke.exporter.loading.adapter_files import MERGEABLE
from twostroke.exporter.loading.merge import has_adapters
from twostroke.exporter.source import load_model, recognise
from twostroke.exporter.text_files import generation_defaults
from twostroke.exporter.tokenizer_source import source_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
full = pytest.mark.full
TIED = "llama-yarn"
ATTENTION = ["q_proj", "v_proj"]
WEIGHTS = "adapter_model.safetensors"
IDS = [*tokens(9), 5, 6]


def lora(targets=ATTENTION, **settings):
    return LoraConfig(r=4, lora_alpha=6, target_modules=targets, **{"task_type": "CAUSAL_LM", **settings})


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


@pytest.fixture
def adapter(tmp_path):
    fine_tune(tmp_path, lora(modules_to_save=["norm"]))
    return tmp_path / "adapter"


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
    "experts": ("mixtral", lambda: lora([], target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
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
    name, config = MORE_LORAS["experts"]
    model = fine_tune(tmp_path, config(), name, dtype=torch.bfloat16)
    with computing_in_fp32(load_model(model, "bf16", merged=False)) as twin:
        first, second = logits(twin), logits(twin)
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


def test_the_names_of_a_compiled_model_and_a_pickle_of_tensors(adapter):
    expected = logits(load_model(adapter, "fp32"))
    weights = safetensors.torch.load((adapter / WEIGHTS).read_bytes())
    (adapter / WEIGHTS).unlink()
    torch.save({f"_orig_mod.{name}": tensor for name, tensor in weights.items()}, adapter / "adapter_model.bin")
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


def without(part):
    return lambda folder: edit_weights(folder, lambda weights: {k: v for k, v in weights.items() if part not in k})


def setting(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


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


def test_a_missing_peft_is_named(adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(TwostrokeError, match="pip install peft"):
        load_model(adapter, "fp32")


def test_a_layer_that_peft_merges_wrongly_is_named(adapter, monkeypatch):
    right = peft.tuners.lora.Linear.get_delta_weight
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *given: 1.01 * right(*given))
    with pytest.raises(UnsupportedModelError, match=r"layers\.0\.self_attn\.q_proj: merged, its output is off"):
        load_model(adapter, "bf16")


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
@pytest.mark.parametrize(("kind", "target", "dtype"), [("dora", "cpu", "bf16"), ("experts", "tensorrt", "bf16")])
def test_a_model_in_training_exports_in_16_bits(tmp_path, kind, target, dtype):
    name, config = (LORAS | MORE_LORAS)[kind]
    model = fine_tune(tmp_path, config(), name, dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    with untouched(model):
        bundle = export_model(model, tmp_path / "bundle", target, dtype=dtype, progress=False)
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
