import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest
import torch
from transformers import AutoModelForCausalLM, BertConfig, BertModel

import twostroke
from benchmarks import quality
from tests.families import family, tiny_tokenizer
from tests.gpu.listing import built_products
from tests.helpers import GPT2, SMOLLM2, edit_graph, edit_json, lengths, reseal, tokens, torch_logits
from tests.test_calibration import calibrated
from tests.test_encoders import MINILM, tiny
from tests.test_parity import swap_keys_and_values
from tests.tiny import LENGTH, randomised, tiny_config, tiny_model
from twostroke import UnsupportedModelError
from twostroke.bundle.manifest import Bundle, Quantization, Stretch
from twostroke.bundle.reference import Reference
from twostroke.checker.comparison import Comparison
from twostroke.checker.loss import Losses, text_losses
from twostroke.checker.tolerances import tolerances
from twostroke.export import export_model
from twostroke.exporter.encoder import calibration_positions
from twostroke.exporter.quantize import rounding
from twostroke.exporter.quantize.budget import choose_for_8_bits
from twostroke.exporter.quantize.feedback import Feedback
from twostroke.exporter.quantize.problem import Problem
from twostroke.exporter.quantize.samples import choose_samples
from twostroke.parity import check
from twostroke.runtime.placement import Placement

UNSEEN = (quality.TEXTS / "mixed.txt").read_text(encoding="utf-8")
SHORT = (quality.TEXTS / "story.txt").read_text(encoding="utf-8")[-1400:]  # barely 320 tokens
QUICK = [("gpt2", "cpu", "fp32", "int4"), ("llama", "tensorrt", "fp16", "int4")]
FULL = [
    ("gpt2", "tensorrt", "bf16", "int8"),
    ("llama", "cpu", "bf16", "int8"),
    ("llama", "cpu", "fp32", "int4"),
    ("llama", "cuda", "bf16", "int8"),
    ("gemma2", "cuda", "fp16", "int4"),
    ("qwen2", "tensorrt", "fp32", "int8"),
    ("opt", "tensorrt", "fp32", "int4"),
]
FULL_ENCODERS = [("albert", "tensorrt", "int4"), ("bert", "tensorrt", "int8")]
DECODER_PRODUCTS = 2 * 4 + 1  # in each block Q, K and V as one, the output, gate and up as one, and down; then the head


def count_products(file):
    return sum(node.op_type in ("MatMul", "Gemm", "MatMulNBits") for node in ir.load(file).graph)


def assert_reads_rounded_weights(products, count, dtype):
    """A product that TensorRT has not fused with its DequantizeLinear reads a matrix that each step writes out."""
    assert len(products) == count
    assert all({"Int4", "Int8"} & each.constants for each in products), products
    assert dtype != "fp16" or all(each.sums_in_fp32 for each in products)


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    return export_model(family("qwen3"), tmp_path_factory.mktemp("int8"), "cpu", quantize="int8", progress=False)


def test_feedback_beats_rounding_to_nearest_on_inputs_that_it_never_saw():
    torch.manual_seed(0)
    weight, grid = torch.randn(256, 40), rounding.Grid(4, 64, signed_scales=True)
    seen, unseen = torch.randn(2, 2000, 32) @ torch.randn(32, 256) + torch.randn(2, 2000, 256)
    scales, _ = rounding.search_scales(weight, grid, seen.square().mean(0), torch.float32)
    ways = Feedback(seen).round(weight, grid, scales), rounding.round_to_nearest(weight, grid, scales)
    errors = [(unseen @ (each * scales.repeat_interleave(64, 0) - weight)).norm() for each in ways]
    assert errors[0] < 0.6 * errors[1]
    assert (ways[0].min(), ways[0].max()) == (-8, 7)


@pytest.mark.parametrize(
    ("name", "target", "dtype", "scheme"), QUICK + [pytest.param(*x, marks=pytest.mark.full) for x in FULL]
)
def test_every_target_runs_and_tensorrt_builds(machine, tmp_path, name, target, dtype, scheme):
    path = export_model(family(name), tmp_path, target, dtype=dtype, quantize=scheme)
    model, prompt = twostroke.load(path, "onnxruntime", device="cpu"), tokens(100)
    kl = text_losses(prompt, model.forward(prompt), torch_logits(family(name), prompt)).mean
    assert 0 < kl < (0.005 if scheme == "int8" else 0.15)
    assert check(path, backend="onnxruntime", device="cpu").passed
    for file in "prefill.onnx", "decode.onnx":
        assert count_products(path / file) == DECODER_PRODUCTS
    if target == "tensorrt":
        engines = built_products(machine, path)
        assert len(engines) == 2
        for products in engines:
            assert_reads_rounded_weights(products, DECODER_PRODUCTS, dtype)


@pytest.mark.parametrize(
    ("name", "target", "scheme"),
    [("bert", "cpu", "int8"), *(pytest.param(*x, marks=pytest.mark.full) for x in FULL_ENCODERS)],
)
def test_encoders(machine, tmp_path, name, target, scheme):
    path = export_model(tiny(name), tmp_path, target, quantize=scheme)
    found = twostroke.load(path, "onnxruntime", device="cpu").encode([tokens(30)]).last_hidden_state
    expected = tiny(name)(torch.tensor([tokens(30)])).last_hidden_state
    assert (
        0 < 1 - torch.cosine_similarity(torch.tensor(found), expected, -1).mean() < (1e-3 if scheme == "int8" else 0.05)
    )
    report = check(path, backend="onnxruntime", device="cpu")
    assert (report.passed, len(Bundle.open(path).manifest.quantization.error_by_output)) == (True, report.outputs)
    if target == "tensorrt":
        (products,) = built_products(machine, path)
        assert all(each.sums_in_fp32 for each in products)
        if name != "albert":  # its blocks share their weights, and those are not merged
            assert_reads_rounded_weights(products, 2 * 4, "fp16")


@pytest.mark.full
@pytest.mark.parametrize(
    ("target", "dtype", "scheme", "most"),
    [
        ("cpu", "fp32", "int4", 0.22),
        ("cpu", "bf16", "int8", 0.3),
        ("cuda", "fp16", "int8", 0.3),
        ("tensorrt", "fp16", "int8", 0.3),
    ],
)
def test_experts(tmp_path, capsys, target, dtype, scheme, most):
    source = tiny_model("mixtral", num_local_experts=2, intermediate_size=192)  # no rounding can flip a route
    path, prompt = export_model(source, tmp_path, target, dtype=dtype, quantize=scheme), tokens(100)
    model = twostroke.load(path, "onnxruntime", device="cpu")
    kl = text_losses(prompt, model.forward(prompt), torch_logits(source, prompt)).mean
    assert 0 < kl < (0.005 if scheme == "int8" else 0.15)
    assert model.bundle.manifest.quantization.size_ratio <= most
    assert "experts stay unquantized" not in capsys.readouterr().err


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


def edit_record(bundle, **changes):
    record = json.loads((bundle / "manifest.json").read_text())["quantization"]
    edit_json(bundle / "manifest.json", quantization=record | changes)
    reseal(bundle)


def move_a_logit(bundle, sequence, share):
    """Puts torch's answer for the sequence's first token that share of its scale from the bundle's."""
    reference = Reference.load(bundle / "reference.npz")
    row = reference.logits[sequence][0]
    row[row.argmax()] -= share * np.abs(row).max()
    reference.save(bundle / "reference.npz")
    reseal(bundle)


def plant_an_honest_outlier(bundle):
    """One that export would have recorded."""
    move_a_logit(bundle, sequence=2, share=1.5)
    errors = Comparison(Placement(Bundle.open(bundle))).error_by_output()
    edit_record(bundle, error_by_output=errors, max_rel_error=max(errors.values()))


def test_one_large_error_at_export_excuses_no_other_row(int8, tmp_path):
    bundle = shutil.copytree(int8, tmp_path / "bundle")
    plant_an_honest_outlier(bundle)
    assert check(bundle).passed

    move_a_logit(bundle, sequence=1, share=0.8)
    report = check(bundle)
    assert (report.passed, report.changed_files) == (False, ())
    assert (report.worst.output, report.worst_mismatch.output) == ("sequence 2, token 0", "sequence 1, token 0")
    assert "sequence 1, token 0" in str(report)
    assert report.max_rel_error < report.tolerance
    assert report.mean_rel_error < report.mean_tolerance

    edit_record(bundle, error_by_output={})  # an older bundle has only the largest error
    assert check(bundle).passed


@pytest.mark.parametrize(
    ("usual", "outlier", "has_router", "expected"),
    [
        (0.02, 0.03, False, 0.06),  # never past the largest error's own tolerance
        (0.02, 0.3, False, 0.08),
        (0.2, 1.8, False, 0.5),  # a row of zeros fails
        (0.02, 0.2, True, 0.4),  # the route that flipped may flip in another row
        (0.02, 1.8, True, 0.5),
    ],
)
def test_how_far_an_outlier_loosens_the_other_rows(usual, outlier, has_router, expected):
    errors = {f"row {index}": usual for index in range(60)} | {"lucky": 0.0, "outlier": outlier}
    record = Quantization("int8", 0.3, 0.01, None, outlier, usual / 4, error_by_output=errors, has_router=has_router)
    allowed = tolerances(np.zeros(1), record, rounds_its_own_way=False)
    assert (allowed.of("lucky"), allowed.of("outlier")) == pytest.approx((expected, 2 * outlier), abs=2e-4)
    on_own_prompts = tolerances(np.zeros(1), record, rounds_its_own_way=False, has_own_prompts=True)
    assert on_own_prompts.of("lucky") > 2 * outlier


def test_export_records_every_rows_error(int8):
    record = Bundle.open(int8).manifest.quantization
    assert len(record.error_by_output) == check(int8).outputs
    assert (max(record.error_by_output.values()), record.has_router) == (record.max_rel_error, False)


def test_an_older_bundle_fails_by_the_mean_where_one_large_error_excuses_every_element(int8, tmp_path):
    bundle = shutil.copytree(int8, tmp_path / "bundle")
    edit_record(bundle, max_rel_error=1.8, error_by_output={})  # as SmolLM2-1.7B's at int4
    edit_graph(bundle, "decode.onnx", swap_keys_and_values)
    report = check(bundle)
    assert (report.passed, report.changed_files, report.mismatch_ratio) == (False, (), 0)
    assert f"{report.mean_tolerance:.2e} on average" in str(report)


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


@pytest.mark.parametrize("positions", [range(160), range(2, 514), range(1024), range(2048), range(131_072)], ids=str)
@pytest.mark.parametrize("text", ["none", "built in", "short"])
def test_samples_reach_over_all_positions_and_stay_cheap(text, positions):
    tokenizer = None if text == "none" else tiny_tokenizer().backend_tokenizer
    samples = choose_samples(tokenizer, UNSEEN[:520] if text == "short" else None, 320, positions)
    for group in samples.seen, samples.held_out:
        reached = np.unique([each.positions for each in group])
        assert (reached[0], reached[-1]) == (positions[0], positions[-1])
        assert np.diff(reached).max() <= (1 if len(positions) <= 1024 else len(positions) / 7)
        assert sum(len(each.ids) for each in group) <= 8192
        for each in group:
            assert len(each.ids) == len(each.positions) == min(len(positions), 1024)
            assert (np.diff(each.positions) > 0).all()
            assert tokenizer is None or each.ids[0] == tokenizer.token_to_id("<s>")

    def phrases(group):
        return [tuple(each.ids[i : i + 64]) for each in group for i in range(len(each.ids) - 64)]

    assert not set(phrases(samples.seen)) & set(phrases(samples.held_out))
    repeats = phrases(samples.held_out[:1])
    assert len(set(repeats)) == len(repeats)


@pytest.mark.parametrize(("name", "first"), [("bert", 0), ("roberta", 1), ("mistral", 0)])
def test_an_encoder_is_calibrated_at_its_own_positions_and_on_short_texts_too(tmp_path, name, first):
    calibration = calibrated(tiny(name), calibration_positions(tiny(name)), tmp_path)
    assert calibration.held_out[0].positions.tolist() == list(range(first, LENGTH))
    assert {len(rows) for rows in next(iter(calibration.inputs.values())).pieces} == {LENGTH - first, 64}


def test_the_worst_stretch_may_start_anywhere_and_a_nan_is_the_worst():
    by_token = np.zeros(2000)
    by_token[1300:1428] = 1  # in the second of two sequences
    positions = np.tile(np.arange(1000), 2)
    assert Losses(positions, by_token, np.empty(0)).worst_stretch() == Stretch(300, 427, 0.5)
    by_token[900] = np.nan
    assert np.isnan(Losses(positions, by_token, np.empty(0)).worst_stretch().loss)


def test_small_matrices_do_not_take_the_room_of_one_that_loses_more():
    losses, costs = {"a": 0.02, "b": 0.02, "head": 0.15}, {"a": 1, "b": 1, "head": 10}
    assert choose_for_8_bits(losses, costs, room=11, aim=0.01) == {"a", "head"}
    assert choose_for_8_bits(losses, costs, room=9, aim=0.01) == {"a", "b"}
    assert choose_for_8_bits(losses, costs, room=12, aim=0.18) == {"a"}


@pytest.mark.full
def test_a_model_that_counts_its_tokens_only_far_in_is_calibrated_without_jumps(tmp_path):
    long = {"floor_scale": 256, "attention_chunk_size": 8192, "max_position_embeddings": 8192}
    source = tiny_model("llama4_text", intermediate_size=64, **long)
    path = export_model(source, tmp_path / "bundle", "cpu", quantize="int8", progress=False)
    assert Bundle.open(path).manifest.quantization.worst_stretch.last < 1024


def test_calibration_sees_the_late_positions(tmp_path):
    model = tiny_model("gpt2", n_positions=4096)
    model.transformer.wpe.weight.data[-128:, :8] = 1  # a direction that only they take, as GPT-2's late ones have
    calibration = calibrated(model, range(4096), tmp_path)
    inputs = calibration.read_inputs("transformer.h.0.attn.c_attn")
    assert len(inputs) == len(calibration.inputs["lm_head"]) == 2048
    assert (inputs[:, :8].mean(1) > 2).sum() == 128
    assert calibration.weights.keys() == calibration.inputs.keys()


@pytest.mark.parametrize(
    ("task", "length"),
    [
        ("generation", 4096),
        ("encoding", 1024),
        pytest.param("generation", 1024, marks=pytest.mark.full),
        pytest.param("encoding", 4096, marks=pytest.mark.full),
    ],
)
def test_a_loss_in_the_last_positions_alone_is_refused_by_them(tmp_path, monkeypatch, task, length):
    if task == "generation":
        model = tiny_model("gpt2", n_positions=length, n_layer=1)
    else:
        config = tiny_config(BertConfig, is_decoder=False, max_position_embeddings=length, num_hidden_layers=1)
        model = randomised(BertModel(config).eval())
    limit = 0.06 if task == "generation" else 0.025  # which the mean stays under
    round_matrix = Problem.round

    def spoil_the_last_positions(problem, grid, scales):
        rounded = round_matrix(problem, grid, scales)
        if rounded.levels.shape[1] == length:
            rounded.levels[:, -128:] = 0
        return rounded

    monkeypatch.setattr(Problem, "round", spoil_the_last_positions)
    with pytest.raises(UnsupportedModelError, match=f"positions {length - 128:,} to {length - 1:,}.*for a stretch"):
        export_model(model, tmp_path / "out", "cpu", quantize="int8", max_loss=limit, progress=False)
    assert not (tmp_path / "out").exists()


def test_the_worst_stretch_is_recorded(int8):
    record = Bundle.open(int8).manifest.quantization
    assert record.worst_stretch.last - record.worst_stretch.first == 127
    assert 0 < record.worst_stretch.loss < 0.02


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "scheme", "is_short"),
    [*((name, scheme, False) for name in (GPT2, SMOLLM2) for scheme in ("int8", "int4")), (GPT2, "int4", True)],
)
def test_real_models_keep_their_answers_on_unseen_texts_at_full_length(tmp_path, name, scheme, is_short):
    (tmp_path / "short.txt").write_text(SHORT, encoding="utf-8")
    calibration = tmp_path / "short.txt" if is_short else None
    path = export_model(name, tmp_path / "out", "cpu", quantize=scheme, calibration=calibration)
    source = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    size = (path / "weights.bin").stat().st_size / (4 * source.num_parameters())
    assert size <= (0.30 if scheme == "int8" else 0.215)
    for kind, ids in quality.read_texts(path).items():
        assert len(ids) == (1024 if name == GPT2 else 2048)
        losses = quality.losses_of(path, ids, quality.torch_logits(source, ids))
        assert losses.perplexity_ratio <= (1.01 if scheme == "int8" else 1.1), kind
        assert losses.mean <= (0.005 if scheme == "int8" else 0.15), kind
        assert losses.worst_stretch().loss <= (0.02 if scheme == "int8" else 0.3), kind


@pytest.mark.full
def test_a_real_encoder_keeps_its_embeddings(exported, tmp_path):
    texts = UNSEEN.split("\n\n")
    found = twostroke.load(export_model(MINILM, tmp_path, "cpu", quantize="int4")).encode(texts).embeddings
    assert (found * twostroke.load(exported(MINILM)).encode(texts).embeddings).sum(1).min() > 0.97
