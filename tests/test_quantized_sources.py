"""Checkpoints that arrive quantized. Each is written here, from its format's definition."""

import copy
import re
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from peft import get_peft_model

import twostroke
from tests.adapters.helpers import assert_merges, logits, lora, trained
from tests.families import family
from tests.helpers import assert_close, edit_json, tokens, torch_logits
from tests.tiny import tiny_model
from twostroke import TwostrokeError, UnsupportedModelError
from twostroke.export import export_model
from twostroke.exporter.source import load_model
from twostroke.progress import Progress

full = pytest.mark.full
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LINEAR = re.compile(r"layers\..*(_proj|\.w\d)\.weight$")
UP = "model.layers.0.mlp.up_proj"


def spread(scales, weight):
    """A scale for each element."""
    rows = scales.repeat_interleave(weight.shape[0] // scales.shape[0], 0)
    return rows.repeat_interleave(weight.shape[1] // scales.shape[1], 1)


def random_scales(weight, block, size):
    return size * (1 + torch.rand(weight.shape[0] // block[0], weight.shape[1] // block[1]))


def fp8(weight, block=(16, 16), scale_name="weight_scale_inv"):
    scales = random_scales(weight, block, 0.002)
    codes = (weight / spread(scales, weight)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, scale_name: scales}, codes.float() * spread(scales, weight)


def mxfp8(weight):
    exponents = torch.randint(118, 121, (weight.shape[0], weight.shape[1] // 16))
    scales = spread(2.0 ** (exponents - 127), weight)
    codes = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": exponents.to(torch.uint8)}, codes.float() * scales


def fp8_by_row(weight):
    stored, values = fp8(weight, (1, weight.shape[1]), "weight_scale")
    return stored | {"input_scale": torch.ones(1)}, values


def int8(weight):
    scales = random_scales(weight, (1, weight.shape[1]), 0.005)
    codes = (weight / scales).round().clamp(-128, 127)
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales


def packed_nibbles(codes):
    """Eight to an int32, the first in the lowest bits, each offset by 8."""
    nibbles = (codes.numpy() + 8).astype(np.uint32).reshape(len(codes), -1, 8)
    return torch.from_numpy((nibbles << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32))


def int4(weight, symmetric=True):
    scales = random_scales(weight, (1, 16), 0.04)
    zeros = torch.zeros_like(scales) if symmetric else torch.randint(-2, 3, scales.shape).float()
    codes = (weight / spread(scales, weight) + spread(zeros, weight)).round().clamp(-8, 7)
    stored = {
        "weight_packed": packed_nibbles(codes),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if not symmetric:
        stored["weight_zero_point"] = packed_nibbles(zeros.T.contiguous()).T.contiguous()
    return stored, (codes - spread(zeros, weight)) * spread(scales, weight)


def fp4_bytes(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def nvfp4(weight):
    codes = torch.randint(16, weight.shape)
    scales = torch.randint(1, 5, (len(weight), weight.shape[1] // 16)).float()
    stored = {"weight_packed": fp4_bytes(codes), "weight_scale": scales.to(torch.float8_e4m3fn)}
    return stored | {"weight_global_scale": torch.tensor([64.0])}, E2M1[codes] * spread(scales, weight) / 64


def compressed(stored_as, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": ["lm_head"]}
    return settings | {"format": stored_as, "config_groups": {"group_0": group}}


BY_GROUP = {"num_bits": 4, "strategy": "group", "group_size": 16}
FORMATS = {
    "fp8": (fp8, {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}),
    "mxfp8": (mxfp8, {"quant_method": "mxfp8", "weight_block_size": [1, 16]}),
    "w8a8-fp8": (
        fp8_by_row,
        compressed("float-quantized", {"type": "float", "strategy": "tensor"}, type="float", strategy="channel"),
    ),
    "int8": (int8, compressed("int-quantized", strategy="channel")),
    "int4": (int4, compressed("pack-quantized", **BY_GROUP)),
    "int4-zeros": (lambda weight: int4(weight, False), compressed("pack-quantized", symmetric=False, **BY_GROUP)),
    "nvfp4": (nvfp4, compressed("nvfp4-pack-quantized", type="float", **BY_GROUP | {"strategy": "tensor_group"})),
}


def save(folder, kind, name="mistral"):
    """Writes "plain", with the weights that "quantized" stands for, and gives the second."""
    torch.manual_seed(0)
    quantize, settings = FORMATS[kind]
    family(name).save_pretrained(folder / "plain")
    plain = safetensors.torch.load((folder / "plain/model.safetensors").read_bytes())
    stored = dict(plain)
    for key in filter(LINEAR.search, list(plain)):
        parts, plain[key] = quantize(stored.pop(key))
        stored |= {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    safetensors.torch.save_file(plain, folder / "plain/model.safetensors")
    return write(folder / "quantized", family(name).config, settings, stored)


def write(folder, config, settings, tensors):
    config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=settings)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


def save_mxfp4(folder):
    """Also gives the model that it stands for."""
    model = tiny_model("gpt_oss", intermediate_size=64)
    stored = model.state_dict()
    for key in [key for key in stored if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored[key].shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(120, 123, codes.shape[:-1])
        values = E2M1[codes] * 2.0 ** (exponents[..., None] - 127)
        stored.pop(key).copy_(values.flatten(2).transpose(1, 2))
        stored |= {f"{key}_blocks": fp4_bytes(codes), f"{key}_scales": exponents.to(torch.uint8)}
    return write(folder, model.config, {"quant_method": "mxfp4"}, stored), model


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert [type(each) for each in found.modules()] == [type(each) for each in expected.modules()]


@pytest.mark.parametrize(
    ("kind", "name"),
    [*((kind, "mistral") for kind in FORMATS), ("fp8", "mixtral"), ("w8a8-fp8", "mixtral"), ("int4", "qwen3_moe")],
)
def test_the_weights_are_those_that_the_format_defines(tmp_path, capsys, kind, name):
    found = load_model(save(tmp_path, kind, name), "fp32", Progress())
    assert "warning" not in capsys.readouterr().err
    assert_same_weights(found, load_model(tmp_path / "plain", "fp32"))


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_they_are_rounded_once_to_16_bits(tmp_path, kind):
    assert_same_weights(load_model(save(tmp_path, kind), "bf16"), load_model(tmp_path / "plain", "bf16"))


def test_mxfp4(tmp_path):
    folder, model = save_mxfp4(tmp_path)
    assert_same_weights(load_model(folder, "fp32"), model)
    remove(folder, "model.layers.0.mlp.experts.down_proj_scales")
    with pytest.raises(TwostrokeError):
        load_model(folder, "fp32")


@full
def test_mxfp4_exports(tmp_path):
    folder, model = save_mxfp4(tmp_path / "quantized")
    served = twostroke.load(export_model(folder, tmp_path / "bundle", "cpu", progress=False))
    assert_close(served.forward(tokens(30)), torch_logits(model, tokens(30)))


@full
@pytest.mark.parametrize(("kind", "name"), [("fp8", "mixtral"), ("int4", "mistral")])
def test_a_quantized_checkpoint_exports(tmp_path, cli, kind, name):
    status, _, err = cli("export", save(tmp_path, kind, name), "-o", tmp_path / "bundle", "--target", "cpu")
    assert status == 0, err
    assert "dequantizing" in err
    for source in "plain", "quantized":
        assert cli("parity", tmp_path / "bundle", "--against", tmp_path / source)[0] == 0


def test_an_adapter_on_a_quantized_base(tmp_path):
    base = save(tmp_path, "fp8")
    model = trained(get_peft_model(load_model(tmp_path / "plain", "fp32"), lora()))
    model.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(base))
    assert_merges(tmp_path / "adapter", logits(model))


def remove(folder, key):
    change_tensors(folder, {key: None})


def change_tensors(folder, changes):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes()) | changes
    safetensors.torch.save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


MIXED = FORMATS["int4"][1]["config_groups"] | {"group_1": {"targets": ["re:.*up_proj"], "weights": {"num_bits": 8}}}


@pytest.mark.parametrize(
    ("kind", "settings", "tensors", "words"),
    [
        ("fp8", {}, {f"{UP}.weight_scale_inv": None}, "has no .*up_proj.weight_scale_inv"),
        ("fp8", {"weight_block_size": [20, 16]}, {}, "no whole number of"),
        ("fp8", {}, {f"{UP}.weight": None}, "cannot load|lacks"),
        ("w8a8-fp8", {"quant_method": "fp8"}, {}, "has no .*weight_scale_inv"),
        ("w8a8-fp8", None, {}, "does not apply .*weight_scale"),
        ("int8", {}, {f"{UP}.weight_scale": None}, "has no .*up_proj.weight_scale"),
        ("nvfp4", {}, {f"{UP}.weight_global_scale": None}, "has no .*weight_global_scale"),
        ("int4", {}, {f"{UP}.weight_g_idx": torch.zeros(128)}, "weight_g_idx"),
        ("int4", {"transform_config": {"config_groups": {}}}, {}, "transform_config"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparsity_config"),
        ("int4", {"config_groups": MIXED}, {}, "several ways"),
        ("int4", {"quant_method": "awq"}, {}, "quantized with awq.*--quantize"),
        ("int4", {"load_in_4bit": True}, {}, "quantized with bitsandbytes.*--base"),
    ],
)
def test_what_would_be_read_wrongly_is_refused(tmp_path, kind, settings, tensors, words):
    folder = save(tmp_path, kind)
    edit_json(folder / "config.json", quantization_config=None if settings is None else FORMATS[kind][1] | settings)
    change_tensors(folder, tensors)
    with pytest.raises(TwostrokeError, match=words):
        load_model(folder, "fp32")


def test_experts_with_scales_that_transformers_drops_are_refused(tmp_path):
    with pytest.raises(UnsupportedModelError, match="weight_global_scale to experts"):
        load_model(save(tmp_path, "nvfp4", "qwen3_moe"), "fp32")


def test_gguf_and_a_model_that_is_quantized_in_memory_are_refused(tmp_path):
    (tmp_path / "model.gguf").touch()
    for source in tmp_path, tmp_path / "model.gguf":
        with pytest.raises(UnsupportedModelError, match="GGUF"):
            load_model(source, "fp32")
    model = copy.deepcopy(family("mistral"))
    model.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(UnsupportedModelError, match="Export from its folder"):
        load_model(model, "fp32")


@pytest.mark.parametrize(("kind", "package"), [("fp8", "accelerate"), ("int4", "compressed-tensors")])
def test_a_missing_package_is_named(tmp_path, monkeypatch, kind, package):
    folder = save(tmp_path, kind)
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    with pytest.raises(TwostrokeError, match=f"pip install {package}$"):
        load_model(folder, "fp32")


def test_no_kernel_is_fetched_whatever_the_config_names(tmp_path, monkeypatch):
    folder, model = save_mxfp4(tmp_path)
    edit_json(folder / "config.json", attn_implementation="some/kernel", experts_implementation="some/kernel")
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *rest: asked.append(use))
    assert_same_weights(load_model(folder, "fp32"), model)
    assert asked == [False]
