import json
import shutil
from pathlib import Path

import onnx_ir as ir
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import twostroke
from tests.families import family, tiny_tokenizer
from tests.helpers import GPT2, SMOLLM2, edit_graph, lengths, tokens, torch_logits
from tests.test_encoders import MINILM, tiny
from tests.test_parity import swap_keys_and_values
from tests.tiny import tiny_model
from twostroke.export import export_model
from twostroke.export.quantize import rounding
from twostroke.parity import check
from twostroke.parity.loss import text_loss

UNSEEN = (Path(__file__).parent.parent / "benchmarks/held_out.txt").read_text(encoding="utf-8")
QUICK = [("gpt2", "cpu", "fp32", "int4"), ("llama", "tensorrt", "fp16", "int4"), ("gpt2", "tensorrt", "bf16", "int8")]
FULL = [
    ("llama", "cpu", "bf16", "int8"),
    ("gemma2", "cuda", "fp16", "int4"),
    ("qwen2", "tensorrt", "fp32", "int8"),
    ("opt", "tensorrt", "fp32", "int4"),
]


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    return export_model(family("qwen3"), tmp_path_factory.mktemp("int8"), "cpu", quantize="int8", progress=False)


def test_feedback_beats_rounding_to_nearest_on_inputs_that_it_never_saw():
    torch.manual_seed(0)
    weight, grid = torch.randn(256, 40), rounding.Grid(4, 64, signed_scales=True)
    seen, unseen = torch.randn(2, 2000, 32) @ torch.randn(32, 256) + torch.randn(2, 2000, 256)
    scales, _ = rounding.search_scales(weight, grid, seen.square().mean(0), torch.float32)
    ways = rounding.round_with_feedback(weight, grid, scales, seen), rounding.round_to_nearest(weight, grid, scales)
    errors = [(unseen @ (each.levels * scales.repeat_interleave(64, 0) - weight)).norm() for each in ways]
    assert errors[0] < 0.6 * errors[1]
    assert (ways[0].levels.min(), ways[0].levels.max()) == (-8, 7)


@pytest.mark.parametrize(
    ("name", "target", "dtype", "scheme"), QUICK + [pytest.param(*x, marks=pytest.mark.full) for x in FULL]
)
def test_every_target_runs_and_tensorrt_builds(machine, tmp_path, name, target, dtype, scheme):
    path = export_model(family(name), tmp_path, target, dtype=dtype, quantize=scheme)
    model, prompt = twostroke.load(path, "onnxruntime", device="cpu"), tokens(100)
    kl, _ = text_loss([prompt], [model.forward(prompt)], [torch_logits(family(name), prompt)])
    assert 0 < kl < (0.005 if scheme == "int8" else 0.15)
    assert check(path, backend="onnxruntime", device="cpu").passed
    if target == "tensorrt":
        with machine.own_cache():
            assert len(list(twostroke.build(path).glob("*.engine"))) == 2


@pytest.mark.parametrize(
    ("name", "target", "scheme"),
    [("bert", "cpu", "int8"), pytest.param("albert", "tensorrt", "int4", marks=pytest.mark.full)],
)
def test_encoders(machine, tmp_path, name, target, scheme):
    path = export_model(tiny(name), tmp_path, target, quantize=scheme)
    found = twostroke.load(path, "onnxruntime", device="cpu").encode([tokens(30)]).last_hidden_state
    expected = tiny(name)(torch.tensor([tokens(30)])).last_hidden_state
    assert (
        0 < 1 - torch.cosine_similarity(torch.tensor(found), expected, -1).mean() < (1e-3 if scheme == "int8" else 0.05)
    )
    if target == "tensorrt":
        with machine.own_cache():
            assert (twostroke.build(path) / "model.engine").exists()


@pytest.mark.parametrize(
    ("target", "dtype", "scheme", "most"),
    [
        ("cpu", "fp32", "int4", 0.22),
        *(
            pytest.param(target, dtype, "int8", 0.3, marks=pytest.mark.full)
            for target, dtype in [("cpu", "bf16"), ("cuda", "fp16")]
        ),
        pytest.param("tensorrt", "fp16", "int8", 0.5, marks=pytest.mark.full),
    ],
)
def test_experts(tmp_path, capsys, target, dtype, scheme, most):
    source = tiny_model("mixtral", num_local_experts=2, intermediate_size=192)  # no rounding can flip a route
    path, prompt = export_model(source, tmp_path, target, dtype=dtype, quantize=scheme), tokens(100)
    model = twostroke.load(path, "onnxruntime", device="cpu")
    kl, _ = text_loss([prompt], [model.forward(prompt)], [torch_logits(source, prompt)])
    assert 0 < kl < (0.005 if scheme == "int8" else 0.15)
    assert model.bundle.manifest.quantization.size_ratio <= most
    assert ("experts stay unquantized" in capsys.readouterr().err) == (target == "tensorrt")


@pytest.mark.full
@pytest.mark.parametrize(("name", "setting"), [("hunyuan_v1_moe", "num_experts"), ("phimoe", "num_local_experts")])
def test_a_router_that_is_a_linear_layer_stays_exact(tmp_path, name, setting):
    path = export_model(tiny_model(name, **{setting: 32}), tmp_path, "cpu", quantize="int8", max_loss=1)
    products = [node for node in ir.load(path / "prefill.onnx").graph if node.op_type == "MatMulNBits"]
    assert products
    assert 32 not in [node.attributes["N"].value for node in products]


def test_no_request_affects_anothers_answer(int8):
    model, prompts = twostroke.load(int8, prefix_reuse=False), [tokens(5), tokens(40), tokens(1)]
    together = model.generate(prompts, logprobs=True, **lengths(6))
    for prompt, result in zip(prompts, together, strict=True):
        alone = model.generate(prompt, logprobs=True, **lengths(6))
        assert (alone.token_ids, alone.logprobs) == (result.token_ids, pytest.approx(result.logprobs, abs=0.02))


def test_parity_of_a_quantized_bundle_can_fail(int8, tmp_path):
    bundle = shutil.copytree(int8, tmp_path / "bundle")
    edit_graph(bundle, "decode.onnx", swap_keys_and_values)
    assert check(int8).passed
    assert not check(bundle).passed


def test_the_loss_is_printed_and_recorded_and_too_much_is_not_published(tmp_path, cli):
    family("llama").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "own.txt").write_bytes(("\ufeff" + UNSEEN[:1500].replace("\n", "\r\n")).encode())
    command = [
        "export",
        tmp_path / "model",
        "-o",
        tmp_path / "out",
        "--quantize",
        "int4",
        "--calibration",
        tmp_path / "own.txt",
    ]
    status, _, err = cli(*command, "--max-loss", 1e-6)
    assert (status, "past the limit" in err, (tmp_path / "out").exists()) == (1, True, False)
    status, _, err = cli(*command, "--max-loss", 9)
    record = json.loads((tmp_path / "out/manifest.json").read_text())["quantization"]
    assert (status, f"mean KL {record['loss']:.4f}" in err) == (0, True)
    (tmp_path / "own.txt").write_text("too short")
    assert "at least 320" in cli(*command, "--force")[2]


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_real_models_keep_their_answers_on_unseen_text(tmp_path, name, scheme):
    source, ids = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name).encode(UNSEEN),
    )
    model = twostroke.load(export_model(name, tmp_path, "cpu", quantize=scheme), threads=1)
    kl, perplexity = text_loss([ids], [model.forward(ids)], [torch_logits(source, ids)])
    size = (tmp_path / "weights.bin").stat().st_size / (4 * source.num_parameters())
    assert (
        (kl <= 0.005 and perplexity <= 1.01 and size <= 0.30)
        if scheme == "int8"
        else (perplexity <= 1.1 and size <= 0.22)
    )


@pytest.mark.full
def test_a_real_encoder_keeps_its_embeddings(exported, tmp_path):
    texts = UNSEEN.split("\n\n")
    found = twostroke.load(export_model(MINILM, tmp_path, "cpu", quantize="int4")).encode(texts).embeddings
    assert (found * twostroke.load(exported(MINILM)).encode(texts).embeddings).sum(1).min() > 0.97
