"""Encoders that do not fit the packed path, and two-sided windows and mean heads, which do."""

import copy
import re
import shutil
from collections import Counter
from contextlib import closing
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import twostroke
from tests.cuda.provider import Provider
from tests.cuda.test_provider import PADDING, SHAPES, assert_stays_on_the_gpu
from tests.families import tiny_tokenizer
from tests.helpers import assert_close, python, stored_weight, tokens
from tests.server.running import serving
from tests.tiny_encoders import DEBERTA_V3, tiny_encoder
from twostroke import UnsupportedModelError
from twostroke.bundle.packing import is_padded
from twostroke.cpu_kernels.rewrite import rewritten
from twostroke.export import export_model
from twostroke.exporter import packed_encoder, padded_encoder, probe
from twostroke.exporter.padded_probe import probe_padded
from twostroke.parity import check
from twostroke.runtime.backends.tensorrt import library

MPNET, MODERNBERT = "sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"
SEQUENCE, TOKEN, SPAN = "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"
ROWS = [tokens(30), tokens(1), [*tokens(20), 0, 1, *tokens(19)], tokens(30, 1), tokens(2)]  # 0 or 1 is the padding
full = pytest.mark.full


@cache
def tiny(model_type, head=""):
    layers = 1 if model_type == "deberta-v2" else 2  # it is slow to trace
    return tiny_encoder(model_type, head, vocab_size=320, num_hidden_layers=layers)


def plain_tokenizer():
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = None
    return tokenizer


def export(model, folder, target="cpu", **options):
    return export_model(model, folder, target, progress=False, **{"tokenizer": False} | options)


def on_the_cpu(path, **options):
    return twostroke.load(path, "onnxruntime", device="cpu", threads=1, **options)


@torch.no_grad()
def assert_each_row_is_torchs_alone(model, source, rows, tolerance=1e-4):
    encoded = model.encode(rows, layers=[0])
    for index, row in enumerate(rows):
        ids = torch.tensor([row])
        expected = source(ids, attention_mask=torch.ones_like(ids), output_hidden_states=True)
        assert_close(encoded.hidden_states[0][index, : len(row)], expected.hidden_states[0][0].numpy(), tolerance)
        assert_close(encoded.last_hidden_state[index, : len(row)], expected.hidden_states[-1][0].numpy(), tolerance)
        if "end_logits" in expected:
            assert_close(encoded.end_logits[index, : len(row)], expected.end_logits[0].numpy(), 4 * tolerance)
        elif "logits" in expected:
            logits = expected.logits[0].numpy()
            assert_close(encoded.logits[index][: len(logits)], logits, 4 * tolerance)


def served_operators(path):
    graph = onnx.load_from_string(rewritten((path / "model.onnx").read_bytes())).graph
    return Counter(node.op_type for node in graph.node)


@pytest.fixture(scope="module")
def mpnet(tmp_path_factory):
    return export(tiny("mpnet"), tmp_path_factory.mktemp("padded") / "mpnet", tokenizer=plain_tokenizer())


@cache
def long_modernbert():
    return tiny_encoder("modernbert", SEQUENCE, classifier_pooling="mean", max_position_embeddings=8192)


@pytest.fixture(scope="module")
def modernbert(tmp_path_factory):
    return export(long_modernbert(), tmp_path_factory.mktemp("modernbert"))


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with closing(Provider(tmp_path_factory.mktemp("cuda"))) as provider:
        yield provider


def test_a_padded_batch_is_its_rows_alone_up_to_the_last_position(mpnet):
    model = on_the_cpu(mpnet)
    assert is_padded(model.bundle.manifest)
    assert model.max_length == 158  # its positions start at 2
    assert_each_row_is_torchs_alone(model, tiny("mpnet"), [*ROWS, tokens(158), tokens(150)])


def test_its_products_run_on_our_kernel_with_their_activations(mpnet):
    operators = served_operators(mpnet)
    assert (operators["Linear"], operators["MatMul"], operators["Gelu"]) == (12, 4, 0)  # the four are attention's own


def test_a_short_text_is_not_padded_to_a_long_one(mpnet, monkeypatch):
    model, shapes = on_the_cpu(mpnet), []
    run = model._graph._graph.run
    monkeypatch.setattr(model._graph._graph, "run", lambda x, y: shapes.append(x["input_ids"].shape) or run(x, y))
    model.encode([tokens(length) for length in (5, 150, 9, 140, 7)])
    assert shapes == [(2, 150), (3, 9)]


def test_parity_names_the_faulty_module(mpnet, tmp_path):
    bundle = shutil.copytree(mpnet, tmp_path / "bundle")
    stored_weight(bundle, "layer.1.intermediate.dense.weight").flat[5] += 0.5
    assert check(bundle, against=tiny("mpnet")).first_divergence.module == "encoder.layer.1.intermediate.dense"


def test_it_is_served(mpnet):
    texts = ["fox", "the quick brown fox"]
    with serving(mpnet) as server:
        answer = server.client.embeddings.create(model="mpnet", input=texts, encoding_format="float")
    alone = [on_the_cpu(mpnet).encode([text]).last_hidden_state[0].mean(0) for text in texts]
    assert_close(np.array([each.embedding for each in answer.data]), np.array(alone))


def test_a_two_sided_window_and_a_head_on_the_mean_stay_packed(modernbert):
    model = on_the_cpu(modernbert)
    assert [layer.window for layer in model.bundle.manifest.layers] == [None, 7]
    assert served_operators(modernbert)["Attention"] == 2
    assert_each_row_is_torchs_alone(model, long_modernbert(), [*ROWS, tokens(160)])


@full
@pytest.mark.parametrize(
    ("model_type", "head", "dtype", "tolerance"),
    [
        ("deberta-v2", SPAN, "bf16", 5e-2),
        ("mpnet", TOKEN, "fp16", 1e-2),
        ("modernbert", TOKEN, "fp16", 1e-2),
    ],
)
def test_heads_in_16_bits_for_cuda(provider, tmp_path, model_type, head, dtype, tolerance):
    model = on_the_cpu(export(tiny(model_type, head), tmp_path, "cuda", dtype=dtype))
    assert_each_row_is_torchs_alone(model, tiny(model_type, head), ROWS, tolerance)
    narrow = ir.DataType.FLOAT16 if dtype == "fp16" else ir.DataType.BFLOAT16
    read = {value for node in ir.load(tmp_path / "model.onnx").graph for value in node.inputs if value is not None}
    constants = filter(None, map(ir.convenience.get_const_tensor, read))
    lowest = min(float(each.numpy().item()) for each in constants if each.size == 1 and each.dtype == narrow)
    assert narrow.min / 3 < lowest < -1e4  # there is a mask, and three of them add up
    assert_stays_on_the_gpu(provider, tmp_path, uploads=7, on_the_cpu=SHAPES | PADDING)


@full
def test_deberta_v3s_attention_past_where_its_buckets_widen(tmp_path):
    source = tiny_encoder(
        "deberta-v2", SEQUENCE, **DEBERTA_V3, max_position_embeddings=512, vocab_size=320, num_hidden_layers=1
    )
    model = on_the_cpu(export(source, tmp_path, tokenizer=plain_tokenizer()))
    assert_each_row_is_torchs_alone(model, source, [*ROWS, tokens(512), tokens(500), tokens(130)])
    pair = ("the fox", "the quick brown dog")
    assert_close(model.predict([pair, ("a", "b")])[0], model.encode([pair]).logits[0])


@full
def test_a_model_that_padding_changes_runs_unpadded(tmp_path):
    model = on_the_cpu(export(tiny("convbert"), tmp_path))
    assert "attention_mask" not in model.bundle.manifest.inputs
    assert_each_row_is_torchs_alone(model, tiny("convbert"), ROWS)


@full
@pytest.mark.filterwarnings("ignore::RuntimeWarning:onnx.reference")  # of values that a Where drops, or of a dry run
@pytest.mark.parametrize(
    ("model_type", "head", "settings"),
    [
        ("deberta-v2", SEQUENCE, {"num_hidden_layers": 1}),
        ("mpnet", "", {"num_hidden_layers": 1}),
        ("modernbert", SEQUENCE, {"classifier_pooling": "mean"}),
    ],
)
def test_on_tensorrt(gpu, tmp_path, monkeypatch, model_type, head, settings):
    log = []
    monkeypatch.setattr(type(library.load_tensorrt().logger), "log", lambda *call: log.append(call[-1]))
    source = tiny_encoder(model_type, head, max_position_embeddings=1024, **settings)
    with twostroke.load(export(source, tmp_path, "tensorrt", dtype="fp16")) as model:
        assert_each_row_is_torchs_alone(model, source, [*ROWS, tokens(29), tokens(31), tokens(32)], 1e-2)
    build = list(gpu.builds.values())[-1]
    if model_type == "modernbert":
        assert build.plugin_layers == 2
    else:
        assert build.profiles[0]["input_ids"][2] == (4, model.max_length)  # so those rows took several runs
    (scratch,) = re.findall(r"Total Activation Memory: (\d+)", "\n".join(log))
    assert int(scratch) < 2**29


@full
def test_quantized(tmp_path):
    model = on_the_cpu(export(tiny("deberta-v2"), tmp_path, quantize="int8"))
    assert model.bundle.manifest.quantization.size_ratio < 0.5
    found = model.encode(ROWS).last_hidden_state[0, :30]
    expected = tiny("deberta-v2")(torch.tensor(ROWS[:1])).last_hidden_state[0].detach()
    assert torch.cosine_similarity(torch.tensor(found), expected).mean() > 0.995


@full
def test_a_branch_on_the_length_limits_the_length(tmp_path):
    source = tiny_encoder("mpnet", num_hidden_layers=1)
    source.embeddings.register_forward_hook(lambda _, __, hidden: 2 * hidden if hidden.shape[1] > 100 else hidden)
    with pytest.raises(twostroke.RequestError, match="another path"):
        on_the_cpu(export(source, tmp_path)).encode([tokens(101)])
    assert on_the_cpu(tmp_path).max_length == 100


def test_a_16_bit_table_that_is_read_whole_is_widened_too():
    assert probe_padded(tiny_encoder("deberta-v2").half()).takes_padding


def test_a_model_that_mixes_its_batch_is_refused():
    source = tiny_encoder("mpnet")
    source.embeddings.register_forward_hook(lambda _, __, hidden: hidden + 0.01 * hidden.mean(0))
    with pytest.raises(UnsupportedModelError, match="depends on the other texts"):
        probe_padded(source)


def test_a_crash_on_the_packed_path_is_not_hidden_by_the_padded_one(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "read_call", lambda *_: 1 / 0)
    monkeypatch.setattr(padded_encoder, "trace", lambda *_: pytest.fail("it fell back"))
    with pytest.raises(UnsupportedModelError, match="division by zero"):
        export(tiny("bert"), tmp_path)


@full
def test_a_wrong_packed_graph_is_not_hidden_by_the_padded_one(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_encoder, "_what_the_head_reads", lambda *_: "mean")
    with pytest.raises(UnsupportedModelError, match="do not give torch's answers"):
        export(tiny("bert", SEQUENCE), tmp_path)


def test_a_head_that_reads_other_tokens_is_a_named_misfit():
    source = tiny_encoder("bert", SEQUENCE)
    source.bert.pooler.register_forward_pre_hook(lambda _, given: given[0].amax(1, keepdim=True))
    with pytest.raises(packed_encoder.MisfitError, match="neither the first token, the last, nor"):
        packed_encoder.probe_packed(source)


@full
def test_grouped_attention_in_a_two_sided_window_is_padded_where_no_operator_has_it(tmp_path):
    """As EmbeddingGemma's is."""
    source = tiny_encoder("gemma3_text", use_bidirectional_attention=True)
    model = on_the_cpu(export(source, tmp_path))
    assert is_padded(model.bundle.manifest)
    assert_each_row_is_torchs_alone(model, source, [*ROWS, tokens(160)])


@full
def test_all_mpnet_base_v2_is_sentence_transformers(exported):
    from sentence_transformers import SentenceTransformer

    texts = ["A fox.", "", "word " * 400 + "and a very different ending", "  Ünïcode 北京 ", "A <pad> token."]
    assert_close(twostroke.load(exported(MPNET)).embed(texts), SentenceTransformer(MPNET).encode(texts))


@full
def test_modernbert_base_is_torchs_far_past_its_window(exported):
    rows = AutoTokenizer.from_pretrained(MODERNBERT)(["A fox.", "", "The piston rises, and it falls. " * 90]).input_ids
    exact = AutoModel.from_pretrained(MODERNBERT).double()  # on the long row, fp32 torch is itself off by the tolerance
    assert_each_row_is_torchs_alone(twostroke.load(exported(MODERNBERT)), exact, rows)


@full
def test_8192_tokens_need_no_square_of_scores(modernbert):
    code = """if True:
        import sys, twostroke
        from benchmarks.harness import memory_mb
        model = twostroke.load(sys.argv[1])
        before = memory_mb("VmHWM")
        model.encode([[5] * 8192])
        print(memory_mb("VmHWM") - before)
    """
    assert float(python(code, modernbert, check=True).stdout) < 150  # one head's scores would be 268 MB
