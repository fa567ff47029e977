"""Every family, judged here against torch on other tokens than those of export's own check."""

import onnx
import onnx_ir as ir
import pytest

import twostroke
from tests.families import FAMILIES, QUICK_FAMILIES, family
from tests.helpers import assert_close, tokens, torch_generate, torch_logits
from tests.tiny import LENGTH, WINDOW, tiny_model
from twostroke.bundle.manifest import Bundle
from twostroke.export import export_model

QUICK = {
    *((name, "cpu", "fp32") for name in QUICK_FAMILIES),
    *((name, "tensorrt", "fp32") for name in ("llama", "gemma2", "mixtral")),
    ("gpt2", "tensorrt", "fp16"),
    ("qwen3_moe", "tensorrt", "bf16"),
    ("llama", "cpu", "bf16"),
    ("mixtral", "cuda", "fp16"),
}
MATRIX = [
    pytest.param(name, target, dtype, marks=() if (name, target, dtype) in QUICK else pytest.mark.full)
    for name in FAMILIES
    for target in ("cpu", "cuda", "tensorrt")
    for dtype in ("fp32", "fp16", "bf16")
    if (target, dtype) != ("cuda", "fp32")
]


@pytest.mark.parametrize(("name", "target", "dtype"), MATRIX)
def test_matches_torch_at_the_full_length(exported, name, target, dtype):
    path = exported(name, target, dtype)
    model, prompt = twostroke.load(path, "onnxruntime", threads=1, device="cpu"), tokens(LENGTH)
    expected = torch_logits(family(name), prompt)
    if dtype == "fp32":
        assert_close(model.forward(prompt), expected)
        options = {"max_new_tokens": 2 * WINDOW, "min_new_tokens": 2 * WINDOW}
        for start, result in zip((3, 50), model.generate([prompt[:3], prompt[:50]], **options), strict=True):
            assert result.token_ids == torch_generate(family(name), prompt[:start], **options)
    else:
        from twostroke.exporter.source import load_model

        torch_error = abs(torch_logits(load_model(family(name), dtype), prompt) - expected).mean()
        assert abs(model.forward(prompt) - expected).mean() < 1.5 * torch_error

    unique_bytes = sum(each.numel() for each in family(name).parameters()) * (4 if dtype == "fp32" else 2)
    assert (path / "weights.bin").stat().st_size <= 1.05 * unique_bytes
    for graph in ("prefill.onnx", "decode.onnx"):
        onnx.checker.check_model(path / graph, full_check=True)


@pytest.mark.parametrize(
    ("name", "windows"),
    [("mistral", [WINDOW] * 2), ("qwen2", [None, WINDOW]), ("gemma2", [WINDOW, None]), ("gemma3_text", [WINDOW, None])],
)
def test_windows_are_found_layer_by_layer(exported, name, windows):
    assert [layer.window for layer in Bundle.open(exported(name)).manifest.layers] == windows


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "settings", "limit", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}, LENGTH, "dynamic"),
        (
            "phi3",
            {
                "original_max_position_embeddings": 48,
                "rope_parameters": {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [4.0] * 16},
            },
            48,
            "longrope",
        ),
    ],
)
def test_length_dependent_rope_stops_where_it_would_change(tmp_path, model_type, settings, limit, reason):
    source = tiny_model(model_type, **settings)
    torch_logits(source, tokens(2 * LENGTH))  # leaves the long frequencies in the model
    model = twostroke.load(export_model(source, tmp_path / "bundle", "cpu"), threads=1)
    found = model.forward(tokens(limit))
    torch_logits(source, tokens(2))  # brings the short ones back
    assert_close(found, torch_logits(source, tokens(limit)))
    with pytest.raises(twostroke.RequestError, match=reason):
        model.forward(tokens(limit + 1))


def readers_of_experts(path, file):
    graph = ir.load(path / file).graph
    banks = [value for name, value in graph.initializers.items() if ".experts." in name]
    assert len(banks) == 4
    return {node.op_type for value in banks for node in value.consumers()}


def test_experts_are_not_copied_in_prefill_and_only_the_chosen_are_read_in_decode(exported):
    paged, dense = exported("mixtral", "tensorrt"), exported("mixtral")
    assert readers_of_experts(paged, "prefill.onnx") == readers_of_experts(paged, "decode.onnx") == {"TwostrokeExperts"}
    assert readers_of_experts(dense, "prefill.onnx") == readers_of_experts(dense, "decode.onnx") == {"MoE"}
