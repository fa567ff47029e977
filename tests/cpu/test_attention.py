"""The attention kernel, as export lowers it, against float64."""

from itertools import pairwise

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from tests.cpu.graphs import Sketch
from tests.helpers import assert_close
from twostroke import UnsupportedModelError
from twostroke.bundle.manifest import AttentionLayer
from twostroke.bundle.targets import CPU
from twostroke.cpu_kernels import page_words
from twostroke.cpu_kernels.self_test.cases import normal
from twostroke.exporter.attention import OPAQUE_ATTENTION
from twostroke.exporter.lowering import dense_attention, uncached_attention
from twostroke.exporter.lowering.cache_io import kv_cache

pytestmark = pytest.mark.usefixtures("instructions")

LAYERS = {
    "heads": AttentionLayer(2, 2, 64, 0.2),
    "groups-of-3": AttentionLayer(6, 2, 32, 0.3),
    "one-key-head": AttentionLayer(37, 1, 16, 0.5),
    "window": AttentionLayer(2, 1, 80, 0.2, window=5),
    "long-window": AttentionLayer(4, 2, 96, 0.2, window=270, softcap=3.0),
    "widest": AttentionLayer(1, 1, 256, 2.0),
    "sinks": AttentionLayer(6, 2, 32, 0.3, sinks=True),
    "sinks-in-a-window": AttentionLayer(4, 1, 48, 0.3, window=20, softcap=3.0, sinks=True),
}
TWO_SIDED_WINDOW = AttentionLayer(2, 2, 16, 0.5, window=9, causal=False)


def sinks_of(layer):
    """The first and the last lie far either side of every score."""
    return np.float32([-200, *np.linspace(0, 5, layer.heads - 2), 200])


def lowered(folder, layer, cached=True, rotates=False):
    """An unfinished sketch, and its result."""
    sketch, size = Sketch(folder), layer.head_size
    counts = {"q": layer.heads, "k": layer.kv_heads, "v": layer.kv_heads}
    inputs = [sketch.input(name, "tokens", heads * size) for name, heads in counts.items()]
    inputs += [sketch.stored(sinks_of(layer))] if layer.sinks else []
    inputs += [sketch.input(name, 1, "tokens", size // 2) for name in ("cos", "sin") if rotates]
    (out,) = sketch.ops.node(OPAQUE_ATTENTION, inputs, {"layer": 0}, "twostroke")
    out.type, out.shape = inputs[0].type, inputs[0].shape
    result = sketch.ops.Identity(out)
    if cached:
        dense_attention.lower(sketch.graph, (layer,), kv_cache((layer,), "fp32"), decode=False, ragged=True)
    else:
        sketch.input("query_offsets", "offsets", dtype=ir.DataType.INT32)
        uncached_attention.lower(ir.Model(sketch.graph, ir_version=10), (layer,), CPU)
    return sketch, result


def sketched(folder, layer, cached=True, rotates=False):
    sketch, result = lowered(folder, layer, cached, rotates)
    assert sketch.finish(result).op_types().count("Attention") == 1
    return sketch


def whole(layer, length, seed):
    """One sequence's inputs."""
    counts = (layer.heads, layer.kv_heads, layer.kv_heads)
    angles = normal(length, layer.head_size // 2, seed=seed)
    rows = {
        name: normal(length, n * layer.head_size, seed=seed + ord(name)) for name, n in zip("qkv", counts, strict=True)
    }
    return rows | {"cos": np.cos(angles), "sin": np.sin(angles)}


def reference(layer, rows, rotates=False):
    q, k, v = (np.float64(rows[name]).reshape(len(rows[name]), -1, layer.head_size).swapaxes(0, 1) for name in "qkv")
    if rotates:
        cos, sin = (np.tile(rows[name], 2) for name in ("cos", "sin"))
        q, k = (x * cos + np.concatenate([-np.split(x, 2, -1)[1], np.split(x, 2, -1)[0]], -1) * sin for x in (q, k))
    k, v = (x.repeat(layer.heads // layer.kv_heads, 0) for x in (k, v))
    scores = q @ k.swapaxes(1, 2) * layer.scale
    scores = layer.softcap * np.tanh(scores / layer.softcap) if layer.softcap else scores
    distance = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
    scores[:, np.abs(distance) >= (layer.window or np.inf)] = -np.inf
    if layer.causal:
        scores[:, distance < 0] = -np.inf
    if layer.sinks:  # as one more key, whose value is 0
        scores = np.dstack([scores, np.broadcast_to(sinks_of(layer)[:, None], scores.shape[:2])])
        v = np.pad(v, [(0, 0), (0, 1), (0, 0)])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(q.shape[1], -1)


def pages(layer, count, bits=32):
    return [np.full((count, layer.kv_heads, page_words(layer.head_size, bits)), np.nan, np.float32) for _ in "kv"]


def step(session, cache, sequences, starts, stops, **changes):
    binding, wanted = session.io_binding(), {each.name for each in session.get_inputs()}
    spans = list(zip(sequences, starts, stops, strict=True))
    feed = {name: np.concatenate([rows[name][a:b] for rows, a, b in spans]) for name in wanted & sequences[0].keys()}
    feed = {name: rows[None] if name in ("cos", "sin") else rows for name, rows in feed.items()}
    feed |= {"cached_lengths": np.int32(starts), "query_offsets": np.int32(np.cumsum([0, *np.subtract(stops, starts)]))}
    (table,) = wanted & {"page_table", "window_page_table"}
    feed[table] = np.arange(len(cache[0]), dtype=np.int32)[::-1].reshape(-1, len(spans)).T.copy()
    feed |= changes
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("out0")
    for kind, tensor in zip(("key", "value"), map(ort.OrtValue.ortvalue_from_numpy, cache), strict=True):
        binding.bind_ortvalue_input(f"past_{kind}.0", tensor)
        binding.bind_ortvalue_output(f"present_{kind}.0", tensor)
    session.run_with_iobinding(binding)
    return np.split(binding.get_outputs()[0].numpy().copy(), feed["query_offsets"][1:-1])


@pytest.mark.parametrize("name", LAYERS)
def test_prompts_and_decoding_together_over_a_cache_full_of_nan(tmp_path, name):
    layer = LAYERS[name]
    rotates = layer.head_size % 32 == 0 and name != "heads"
    session = sketched(tmp_path, layer, rotates=rotates).session(threads=3)
    cuts = [  # where each sequence's chunks end: around the edges of vectors, panels, blocks and spans of keys
        [0, 1, 2, 15, 16, 17, 18, 64, 65, 66],
        [0, 255, 256, 257, 258, 290, 511, 512, 513, 530],
        [0, 33, 34, 97, 98, 100, 103, 104, 300, 301],
    ]
    sequences = [whole(layer, each[-1], seed) for seed, each in enumerate(cuts)]
    expected = [reference(layer, rows, rotates) for rows in sequences]
    cache = pages(layer, 3 * 34)
    steps = np.transpose(cuts)
    found = [step(session, cache, sequences, starts, stops) for starts, stops in pairwise(steps)]
    for index, own in enumerate(expected):
        assert_close(np.concatenate([each[index] for each in found]), own, 5e-5 if name == "widest" else 5e-6)
    assert np.isfinite(cache[0]).sum() == (66 + 530 + 301) * layer.kv_heads * layer.head_size


def attended(session, layer, rows, cuts, bits):
    cache = pages(layer, cuts[-1] // 16 + 1, bits)
    return np.concatenate([step(session, cache, [rows], [a], [b])[0] for a, b in pairwise(cuts)])


@pytest.mark.parametrize("bits", [32, 16])
@pytest.mark.parametrize("name", LAYERS)
def test_an_answer_is_the_same_to_the_bit_however_its_sequence_was_cut(tmp_path, name, bits):
    layer, length = LAYERS[name], 600
    session = sketched(tmp_path, layer, rotates=layer.head_size % 32 == 0).session(threads=2)
    rows = whole(layer, length, 0)
    expected = attended(session, layer, rows, [0, length], bits)
    assert np.isfinite(expected).all()
    for cuts in [*range(140), *range(500, length + 1)], [0, 3, 70, 71, 255, 258, 513, length]:
        np.testing.assert_array_equal(attended(session, layer, rows, cuts, bits), expected)


@pytest.mark.parametrize("bits", [32, 16])
@pytest.mark.parametrize("window", [None, 1500])
def test_an_answer_is_the_same_to_the_bit_on_any_number_of_threads(tmp_path, window, bits):
    """Far enough for spans of every length, with tokens and short chunks whose keys are shared out."""
    layer, length = AttentionLayer(2, 1, 16, 0.5, window=window), 4700
    sketch, rows = sketched(tmp_path, layer), whole(layer, length, 0)
    expected = attended(sketch.session(threads=1), layer, rows, [0, length], bits)
    assert np.isfinite(expected).all()
    cuts = [0, 130, 131, 1020, 1030, 2047, 2048, 2049, 4090, 4100, 4606, 4607, 4608, 4609, length - 1, length]
    for threads in 3, 64:
        np.testing.assert_array_equal(attended(sketch.session(threads), layer, rows, cuts, bits), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_a_16_bit_cache_loses_little_beside_the_product_that_follows(tmp_path, name):
    """That one rounds each answer to 8 bits."""
    layer = LAYERS[name]
    rows = whole(layer, 300, 0)
    expected = reference(layer, rows)
    level = np.abs(expected).max(axis=1, keepdims=True) / 127
    in_8_bits = np.round(expected / level) * level
    found = attended(sketched(tmp_path, layer).session(), layer, rows, [0, 299, 300], bits=16)
    share = 0.2 if name == "widest" else 0.1  # its scores are ten times as large
    assert np.linalg.norm(found - expected) < share * np.linalg.norm(in_8_bits - expected)


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_a_16_bit_cache_holds_numbers_far_outside_the_range_of_fp16(tmp_path, factor):
    layer = LAYERS["widest"]
    rows = whole(layer, 70, 0)
    rows["q"][:35] = rows["k"][:35] = np.sign(rows["k"][:35]) / 8  # whose levels have the greatest product
    rows |= {"q": rows["q"] / factor / 16, "k": rows["k"] * factor, "v": rows["v"] * factor}
    found = attended(sketched(tmp_path, layer).session(), layer, rows, [0, 69, 70], bits=16)
    assert_close(found / factor, reference(layer, rows) / factor, 1e-3)


@pytest.mark.parametrize("number", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_number_that_is_not_finite_gets_through_a_16_bit_cache(tmp_path, name, number):
    layer = AttentionLayer(1, 1, 32, 0.3)
    rows = whole(layer, 70, 0)
    rows[name][20, 3] = number
    found = attended(sketched(tmp_path, layer).session(), layer, rows, [0, 69, 70], bits=16)
    assert np.isfinite(found[:20]).all()
    assert np.isnan(found[20 : 21 if name == "q" else 70]).all()


@pytest.mark.parametrize("bits", [32, 16])
@pytest.mark.parametrize("window", [1, 20, 270])
def test_the_pages_before_a_window_may_hold_anything(tmp_path, window, bits):
    """Decoded tokens and chunks, with windows that begin on the last slot of a page, on its first and on its second."""
    layer = AttentionLayer(4, 2, 32, 0.3, window=window)
    session = sketched(tmp_path, layer).session()
    first_keys = np.array([15, 16, 17, 79, 80, 81, 272, 272])
    cached = first_keys + window - 1
    stops = np.add(cached, [1, 1, 1, 40, 40, 2, 1, 40])
    sequences = [whole(layer, stop, seed) for seed, stop in enumerate(stops)]
    table = np.arange(1, 1 + 8 * 37, dtype=np.int32).reshape(8, 37)  # page 0 stays full of NaN
    cache = pages(layer, 8 * 38, bits)
    step(session, cache, sequences, [0] * 8, cached, window_page_table=table)

    expected = np.concatenate(step(session, cache, sequences, cached, stops, window_page_table=table))
    assert np.isfinite(expected).all()
    for stray in 0, table[0, 0]:
        given = np.where(np.arange(37) < first_keys[:, None] // 16, np.int32(stray), table)
        found = np.concatenate(step(session, cache, sequences, cached, stops, window_page_table=given))
        assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("extra", ["attention_bias", "smooth_softmax"])
def test_a_node_that_asks_for_more_than_the_kernel_does_is_left_to_onnxruntime(tmp_path, extra):
    sketch, result = lowered(tmp_path, LAYERS["heads"])
    (node,) = (node for node in sketch.graph if node.op_type == "GroupQueryAttention")
    if extra == "attention_bias":
        node.replace_input_with(10, sketch.input("bias", "sequences", 1, "queries", "keys"))
    else:
        node.attributes.add(ir.AttrInt64(extra, 1))
    assert "GroupQueryAttention" in sketch.finish(result).op_types()


def test_a_bias_that_is_no_window_is_left_to_onnxruntime(tmp_path):
    sketch, result = lowered(tmp_path, TWO_SIDED_WINDOW, cached=False)
    (node,) = (node for node in sketch.graph if node.op_type == "MultiHeadAttention")
    node.replace_input_with(5, sketch.input("bias", 1, 1, "queries", "keys"))
    assert "MultiHeadAttention" in sketch.finish(result).op_types()


@pytest.mark.parametrize(
    "layer", [AttentionLayer(3, 3, 32, 0.3, causal=False), TWO_SIDED_WINDOW, LAYERS["window"], LAYERS["sinks"]]
)
def test_packed_texts_without_a_cache_stay_apart(tmp_path, layer):
    sequences = [whole(layer, length, length) for length in (1, 70, 7, 33, 1, 2)]
    sequences[2]["k"][0] = np.nan
    offsets = np.int32(np.cumsum([0, *(len(rows["q"]) for rows in sequences)]))
    feed = {name: np.concatenate([rows[name] for rows in sequences]) for name in "qkv"} | {"query_offsets": offsets}
    (found,) = sketched(tmp_path, layer, cached=False).session().run(None, feed)
    for index, (own, rows) in enumerate(zip(np.split(found, offsets[1:-1]), sequences, strict=True)):
        if index == 2:
            assert np.isnan(own[0]).all()
        else:
            assert_close(own, reference(layer, rows), 5e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cached_lengths": [0, 14]}, "does not fit in the cache"),
        ({"cached_lengths": [-1, 0]}, "does not fit in the cache"),
        ({"page_table": [[0], [2]]}, "outside the cache"),
        ({"page_table": [[-1], [0]]}, "outside the cache"),
        ({"page_table": [[0]]}, "a row for each sequence"),
        ({"cached_lengths": [0]}, "a length for each sequence"),
        ({"query_offsets": [0, 3, 7]}, "a row for each token"),
        ({"query_offsets": [0, 7, 6]}, "must rise from 0"),
    ],
)
def test_indices_are_checked_before_the_cache_is_written(tmp_path, changes, cause):
    layer = LAYERS["heads"]
    cache, rows = pages(layer, 2), whole(layer, 3, 0)
    changes = {name: np.int32(values) for name, values in changes.items()}
    with pytest.raises(RuntimeError, match=cause):
        step(sketched(tmp_path, layer).session(), cache, [rows, rows], [0, 0], [3, 3], **changes)
    assert np.isnan(cache[0]).all()


def test_sinks_in_attention_that_is_not_causal_are_refused(tmp_path):
    with pytest.raises(UnsupportedModelError, match="only the tensorrt target has sinks"):
        lowered(tmp_path, AttentionLayer(2, 2, 32, 0.3, causal=False, sinks=True), cached=False)
