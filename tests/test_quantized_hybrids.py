"""Quantizing a model with recurrent layers leaves their gates and convolutions, and any routers, as they were."""

import numpy as np
import onnx_ir as ir
import pytest

import twostroke
from tests.helpers import tokens, torch_logits
from tests.tiny import tiny_model
from twostroke.checker.loss import text_losses
from twostroke.export import export_model

full = pytest.mark.full

# Every token chooses both experts, so no rounding flips a route. A shared expert reads the same rows as the router.
SETTINGS = {
    "qwen3_5_moe_text": {"num_experts": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "jamba": {"num_experts": 2, "intermediate_size": 64},
    "falcon_h1": {"ssm_multipliers": [0.5, 0.6, 0.7, 0.8, 3.0]},  # applied before the time steps are split off
}


def read_as_stored(path):
    graph = ir.load(path / "prefill.onnx").graph
    return [value.const_value.numpy() for value in graph.initializers.values() if value.uses()]


@pytest.mark.parametrize(
    ("name", "scheme", "gates"),
    [
        pytest.param(
            "qwen3_5_moe_text", "int4", {"in_proj_a.weight": 4, "in_proj_b.weight": 4, "mlp.gate.weight": 2}, marks=full
        ),
        ("mamba2", "int8", {"in_proj.weight": 8}),  # its last outputs are the time steps
        pytest.param("falcon_h1", "int8", {"in_proj.weight": 8}, marks=full),
        pytest.param("jamba", "int8", {"dt_proj.weight": 256}, marks=full),
        pytest.param("lfm2", "int4", {}, marks=full),
    ],
)
def test_gates_and_convolutions_stay_exact(tmp_path, name, scheme, gates):
    source = tiny_model(name, **SETTINGS.get(name, {}))
    path = export_model(source, tmp_path, "cpu", quantize=scheme, tokenizer=False, progress=False)
    exact = []
    for part, weight in source.named_parameters():
        exact += [weight[-outputs:] for ending, outputs in gates.items() if part.endswith(ending)]
        if "conv" in part and weight.ndim == 3:
            exact.append(weight)
    assert len(exact) > len(gates)
    stored = [np.sort(array, axis=None) for array in read_as_stored(path)]  # in whatever layout
    for weight in exact:
        assert any(np.array_equal(np.sort(weight.detach().numpy(), axis=None), array) for array in stored)

    model = twostroke.load(path)
    assert model.bundle.manifest.quantization.size_ratio < 0.45
    kl = text_losses(tokens(100), model.forward(tokens(100)), torch_logits(source, tokens(100))).mean
    assert 0 < kl < (0.01 if scheme == "int8" else 0.15)
