"""Each form of expert is learned from its module's behaviour, and gives torch's answers, rounded or not."""

import onnx_ir as ir
import pytest
import torch

import twostroke
from tests.helpers import assert_close, tokens, torch_logits
from tests.mixtures import FORMS
from tests.tiny import tiny_model
from twostroke import UnsupportedModelError
from twostroke.bundle.manifest import Bundle
from twostroke.checker.loss import text_losses
from twostroke.export import export_model
from twostroke.exporter.banks import calls
from twostroke.exporter.banks.activation import GEGLU, SQUARED_RELU, SWIGLU, Activation
from twostroke.exporter.banks.reading import read_bank
from twostroke.exporter.experts import swap_experts

full = pytest.mark.full


def first_bank(model):
    model.set_experts_implementation("eager")
    return next(module for module in model.modules() if calls.is_bank(module))


def exported(source, folder, *arguments, **options):
    return export_model(source, folder, *arguments, tokenizer=False, progress=False, **options)


def bank_nodes(path):
    return [node for node in ir.load(path / "decode.onnx").graph if node.op_type.endswith(("MoE", "Experts"))]


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("gpt_oss", Activation("swish", 1.702, 1.0, 7.0)),
        ("minimax_m3_vl_text", Activation("swish", 1.702, 1.0, 7.0)),
        ("latent", SQUARED_RELU),
        ("ergo", SQUARED_RELU),
        ("geglu", GEGLU),
        *((name, SWIGLU) for name in ("aria_text", "beam", "dbrx", "dense", "zaya")),
    ],
)
def test_the_form_is_learned_and_copies_no_weight(name, activation):
    module = first_bank(FORMS[name]() if name in FORMS else tiny_model(name)).bfloat16()
    bank = read_bank("bank", module)
    assert bank.activation == activation
    held = {each.untyped_storage().data_ptr() for each in module.parameters()}
    assert {each.untyped_storage().data_ptr() for each in bank.weights().values() if each is not None} <= held


def test_the_layout_is_learned_whatever_the_module_declares():
    module = first_bank(tiny_model("gpt_oss"))
    module._apply_gate = lambda both: (
        torch.nn.functional.silu(both[..., 48:].clamp(max=3)) * both[..., :48].clamp(-3, 3)
    )
    bank = read_bank("bank", module)
    assert bank.activation == Activation("swish", limit=3.0)
    assert torch.equal(bank.gate, module.gate_up_proj[..., 48:].mT)


@pytest.mark.parametrize(
    "gating",
    [
        lambda gate, up: torch.nn.functional.gelu(gate) * up,  # within 5e-4 of the tanh form
        lambda gate, up: torch.nn.functional.silu(gate).clamp(max=7) * up.clamp(-7, 7),
        lambda gate, up: torch.nn.functional.silu(gate.clamp(max=5000)) * up,
        lambda gate, up: torch.nn.functional.silu(gate) * up.flip(-1),
    ],
    ids=["exact GELU", "clamped after", "only the gate clamped, far out", "units mixed"],
)
def test_an_activation_that_only_comes_close_is_refused(gating):
    module = first_bank(tiny_model("gpt_oss"))
    module._apply_gate = lambda both: gating(*both.chunk(2, -1))
    with pytest.raises(UnsupportedModelError, match="the experts in bank have an activation other than"):
        read_bank("bank", module)


def test_another_activation_with_no_gate_is_refused():
    with pytest.raises(UnsupportedModelError, match="no gate, and an activation other than squared ReLU"):
        read_bank("bank", first_bank(FORMS["squared_relu"](mlp_hidden_act="relu")))


def test_a_module_that_does_not_do_what_it_declares_is_refused():
    module = first_bank(FORMS["clamped_with_biases"]())
    module.has_bias = False
    with pytest.raises(UnsupportedModelError, match="more than two products and an activation"):
        read_bank("bank", module)


@torch.no_grad()
def test_a_dense_bank_gives_nan_for_a_token_with_more_experts_than_at_export(monkeypatch):
    model = FORMS["dense"]()
    module = first_bank(model)
    rows = torch.zeros(6, 3, 128)  # by expert and token
    rows[[5, 0, 1, 2, 3, 4], [0, 0, 1, 2, 2, 2]] = torch.randn(6, 128)
    expected = module(rows.flatten(0, 1)).view(rows.shape)
    bank = read_bank("bank", module)
    swap_experts(model)

    def outputs(hidden, chosen):
        return torch.stack([bank.run(int(expert), row) for row, expert in zip(hidden, chosen, strict=True)])

    monkeypatch.setattr(module.opaque, "outputs", outputs)
    found = module(rows.flatten(0, 1)).view(rows.shape)
    assert_close(found[:, :2].numpy(), expected[:, :2].numpy())
    assert found[:, 2].sum(0).isnan().all()


@pytest.mark.parametrize("name", ["clamped_with_biases", pytest.param("latent", marks=full)])
def test_it_gives_torchs_logits_with_the_kernels_and_without(tmp_path, monkeypatch, name):
    source = FORMS[name]()
    path = exported(source, tmp_path, "cpu")
    assert len(bank_nodes(path)) == 2
    for switch in "1", "0":
        monkeypatch.setenv("TWOSTROKE_CPU_KERNELS", switch)
        assert_close(twostroke.load(path).forward(tokens(100)), torch_logits(source, tokens(100)))


@pytest.mark.parametrize(
    ("name", "target", "dtype", "scheme"),
    [
        ("squared_relu", "cpu", "bf16", "int4"),
        pytest.param("dense", "cpu", "fp32", "int8", marks=full),
        pytest.param("geglu", "cuda", "fp16", "int8", marks=full),
        pytest.param("clamped_with_biases", "tensorrt", "fp16", "int8", marks=full),
    ],
)
def test_quantized(tmp_path, name, target, dtype, scheme):
    source = FORMS[name](experts=3 if name == "dense" else 2, inner=64)
    path = exported(source, tmp_path, target, dtype=dtype, quantize=scheme, max_loss=9)
    bits = [
        node.attributes.get_int("bits") or node.attributes.get_int("expert_weight_bits") for node in bank_nodes(path)
    ]
    assert bits == [int(scheme[-1])] * 2
    assert Bundle.open(path).manifest.quantization.has_router
    found = twostroke.load(path, "onnxruntime", device="cpu").forward(tokens(100))
    kl = text_losses(tokens(100), found, torch_logits(source, tokens(100))).mean
    assert 0 < kl < (0.005 if scheme == "int8" else 0.15)
