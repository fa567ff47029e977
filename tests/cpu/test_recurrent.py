"""The recurrent kernels, in graphs as the exporter writes them, against float64 and against onnxruntime's operators."""

from functools import partial
from itertools import pairwise

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from tests.cpu.graphs import Sketch
from twostroke.bundle import names
from twostroke.cpu_kernels.self_test.cases import normal, pack
from twostroke.cpu_kernels.self_test.harness import compare
from twostroke.cpu_kernels.self_test.recurrent import Convolution, DeltaRule, convolve, scan

LENGTH = 40


class Layer:
    """A graph with one recurrent node, and inputs for it."""

    def __init__(self, folder):
        self.sketch = Sketch(folder)
        self.offsets = self.sketch.input(names.QUERY_OFFSETS, "sequences + 1", dtype=ir.DataType.INT32)
        self.sketch.input(names.CACHED_LENGTHS, "sequences", dtype=ir.DataType.INT32)
        self.makers = {}

    def rows(self, name, *shape, make=lambda x: x):
        self.makers[name] = lambda seed: make(normal(LENGTH, *shape, seed=seed + 10 * list(self.makers).index(name)))
        return self.sketch.input(name, "tokens", *shape)

    def add(self, op_type, inputs, entry, name="past", **attributes):
        self.entry = entry
        past = self.sketch.input(name, "sequences", *entry)
        return self.sketch.ops.node(op_type, [*inputs, past], attributes, "com.microsoft", outputs=2)

    def sequence(self, seed):
        return {name: make(seed) for name, make in self.makers.items()}

    def pool(self, slots):
        return np.full((slots, *self.entry), np.nan, np.float32)


def convolution(folder, form, dtype=np.float32, **attributes):
    layer = Layer(folder)
    weight = normal(form.channels, 1, form.width).astype(dtype)
    bias = normal(form.channels).astype(dtype) if form.dilation > 1 else None
    inputs = [layer.rows("x", form.channels), layer.sketch.stored(weight), layer.offsets]
    inputs.append(None if bias is None else layer.sketch.stored(bias))
    attributes = {"activation": "silu" if form.silu else "none", "dilation": form.dilation} | attributes
    entry = (form.channels, (form.width - 1) * form.dilation)
    layer.sketch.finish(*layer.add("VarlenCausalConvWithState", inputs, entry, **attributes))
    layer.reference = partial(convolve, form, weight, 0.0 if bias is None else bias)
    return layer


def delta_rule(folder, form, has_beta=True, shrink=None, **attributes):
    """Its queries, keys and values come out of a Split, in another order."""
    layer = Layer(folder)
    ops = layer.sketch.ops
    widths = [form.value_heads * form.value_size, 3, *[form.key_heads * form.key_size] * 2]
    values, _, keys, queries = ops.node("Split", [layer.rows("joined", sum(widths)), widths], {"axis": -1}, outputs=4)
    inputs = [ops.Reshape(each, [0, form.key_heads, form.key_size]) for each in (queries, keys)]
    if shrink:
        inputs = [ops.Mul(each, np.float32(shrink)) for each in inputs]
    inputs += [ops.Reshape(values, [0, form.value_heads, form.value_size]), layer.offsets]
    inputs.append(layer.rows("decay", form.value_heads, *[form.key_size] * form.decays_by_key, make=lambda x: -(x**4)))
    inputs.append(layer.rows("beta", form.value_heads, make=lambda x: np.tanh(x) ** 2) if has_beta else None)
    settings = {"update_rule": "gated_delta" if has_beta else "gated", "qk_l2_norm": form.normalizes}
    settings |= {"scale": form.scale} | attributes
    entry = (form.value_heads, form.value_size, form.key_size)
    layer.sketch.finish(*layer.add("GatedDeltaNet", inputs, entry, **settings))

    def reference(joined, *gates):
        values, _, keys, queries = np.split(joined, np.cumsum(widths[:-1]), axis=1)
        meant = form._replace(scale=form.scale or form.key_size**-0.5, epsilon=1e-12 / (shrink or 1) ** 2)
        return scan(meant, queries, keys, values, *gates)

    layer.reference = reference
    return layer


LAYERS = {
    "conv": partial(convolution, form=Convolution(192, 4, silu=1)),
    "conv-fp16": partial(convolution, form=Convolution(64, 3), dtype=np.float16),
    "conv-ragged": partial(convolution, form=Convolution(71, 2, dilation=5, silu=1)),
    "conv-longest": partial(convolution, form=Convolution(5, 17, dilation=2)),
    "delta": partial(delta_rule, form=DeltaRule(2, 6, 128, 128, normalizes=1, scale=0.0), shrink=1e-3),
    "delta-ragged": partial(delta_rule, form=DeltaRule(3, 6, 12, 7, normalizes=1)),
    "delta-by-key": partial(delta_rule, form=DeltaRule(2, 2, 40, 48, decays_by_key=1, normalizes=1)),
    "delta-longest": partial(delta_rule, form=DeltaRule(1, 2, 512, 3, decays_by_key=1, normalizes=1)),
    "mamba2": partial(delta_rule, form=DeltaRule(2, 4, 128, 64, scale=1.0), has_beta=False),
    "mamba1": partial(delta_rule, form=DeltaRule(1, 203, 12, 1, decays_by_key=1, scale=1.0), has_beta=False),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def step(session, pool, rows, lengths, cached, read, write, present=None):
    indices = {names.QUERY_OFFSETS: np.cumsum([0, *lengths]), names.CACHED_LENGTHS: cached}
    indices |= {names.READ_SLOTS: read, names.WRITE_SLOTS: write}
    feed = rows | {name: np.int32(values) for name, values in indices.items()} | {"past": pool}
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("out0")
    binding.bind_ortvalue_output("out1", ort.OrtValue.ortvalue_from_numpy(pool if present is None else present))
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy().copy()


def run_in_chunks(layer, session, sequences, cuts):
    """Each sequence's outputs and last state. It goes back and forth between two slots."""
    pool = layer.pool(2 * len(sequences))
    slots = np.arange(len(pool)).reshape(2, -1)
    outputs = []
    for starts, stops in pairwise(np.transpose(cuts)):
        rows = {name: pack([each[name] for each in sequences], starts, stops) for name in layer.makers}
        slots = slots[::-1]
        found = step(session, pool, rows, stops - starts, starts, *slots)
        outputs.append(np.split(found, np.cumsum(stops - starts)[:-1]))
    return list(zip(map(np.concatenate, zip(*outputs, strict=True)), pool[slots[1]], strict=True))


@every_layer
def test_the_answer_is_right_and_its_bits_depend_on_no_chunk_batch_or_thread(tmp_path, instructions, name):
    layer = LAYERS[name](tmp_path)
    sequences = [layer.sequence(seed) for seed in range(3)]
    cuts = [(0, 1, 2, 3, 4, LENGTH), (0, 17, 17, 20, 39, LENGTH), (0, 2, 35, 36, 38, LENGTH)]
    together = run_in_chunks(layer, layer.sketch.session(threads=3), sequences, cuts)
    session = layer.sketch.session(threads=1)
    for sequence, chunked in zip(sequences, together, strict=True):
        (alone,) = run_in_chunks(layer, session, [sequence], [(0, LENGTH)])
        for whole, pieces, expected in zip(alone, chunked, layer.reference(*sequence.values()), strict=True):
            compare(whole, expected)
            np.testing.assert_array_equal(pieces, whole)


@every_layer
def test_forks_read_one_slot_as_onnxruntime_reads_copies_of_it(tmp_path, name):
    layer = LAYERS[name](tmp_path)
    assert layer.sketch.op_types() in (["Convolution"], ["DeltaRule"])
    rows, pool = layer.sequence(0), layer.pool(6)
    pool[4] = normal(*layer.entry)
    if "joined" in rows:
        rows["joined"][3:5] *= np.float32([[1e-7], [1e-4]])  # so that the norm's epsilon counts
    lengths = [1, 30, 9]
    feed = {names.QUERY_OFFSETS: np.int32(np.cumsum([0, *lengths])), names.CACHED_LENGTHS: np.int32([7, 7, 0])}
    past = np.stack([pool[4], pool[4], np.zeros_like(pool[4])])
    expected, present = layer.sketch.session(kernels=False).run(None, rows | feed | {"past": past})

    compare(step(layer.sketch.session(), pool, rows, lengths, [7, 7, 0], [4, 4, 1], [5, 0, 2]), expected)
    compare(pool[[5, 0, 2]], present)
    np.testing.assert_array_equal(pool[4], past[0])
    assert np.isnan(pool[[1, 3]]).all()


def test_a_state_decays_to_zero_without_becoming_subnormal(tmp_path, instructions):
    layer = LAYERS["mamba2"](tmp_path)
    rows, pool = layer.sequence(0), layer.pool(2)
    rows["joined"][1:] = 0
    rows["decay"][:] = -2.2
    step(layer.sketch.session(threads=1), pool, rows, [LENGTH], [0], [0], [1])
    smallest = np.finfo(np.float32).smallest_normal
    assert 0 < np.count_nonzero(pool[1]) < pool[1].size
    assert np.abs(pool[1][pool[1] != 0]).min() >= smallest
    assert (smallest / 2).view(np.int32) != 0  # this thread has its subnormal numbers back


def test_softplus_is_accurate_and_has_the_same_bits_wherever_a_number_lies(tmp_path, instructions):
    sketch = Sketch(tmp_path)
    session = sketch.finish(sketch.ops.Softplus(sketch.input("x", "count"))).session()
    x = np.concatenate([5 * normal(5000), np.float32([0, 1e30, -1e30, np.inf, -np.inf, np.nan])])
    (together,) = session.run(None, {"x": x})
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(together, np.logaddexp(0, np.float64(x)), rtol=4e-7)
    alone = [session.run(None, {"x": number})[0] for number in x[:100, None]]
    np.testing.assert_array_equal(np.concatenate(alone), together[:100])


@pytest.mark.parametrize("name", ["conv", "delta-ragged"])
def test_bad_indices_and_shapes_are_refused_before_anything_is_written(tmp_path, name):
    layer = LAYERS[name](tmp_path)
    session, rows, pool = layer.sketch.session(), layer.sequence(0), layer.pool(4)
    pool[:] = 1
    sound = {"lengths": [30, 10], "cached": [1, 1], "read": [0, 1], "write": [2, 3]}
    faults = [
        ({"lengths": [50, -10]}, "must rise"),
        ({"lengths": [30, 11]}, "a row for each token"),
        ({"cached": [1]}, "an item for each sequence"),
        ({"write": [2]}, "an item for each sequence"),
        ({"cached": [1, -1]}, "negative"),
        ({"read": [0, 4]}, "read_slots names a slot outside"),
        ({"read": [-1, 0]}, "read_slots names a slot outside"),
        ({"write": [2, 4]}, "write_slots names a slot outside"),
        ({"write": [-1, 2]}, "write_slots names a slot outside"),
        ({"write": [2, 2]}, "write one slot"),
        ({"write": [2, 0]}, "both read and written"),
        ({"present": layer.pool(4)}, "one buffer"),
    ]
    for fault, message in faults:
        with pytest.raises(RuntimeError, match=message):
            step(session, pool, rows, **sound | fault)
    assert (pool == 1).all()


@pytest.mark.parametrize(
    "make",
    [
        partial(convolution, form=Convolution(16, 34)),
        partial(convolution, form=Convolution(16, 4), group_size=2),
        partial(delta_rule, form=DeltaRule(1, 1, 513, 4)),
        partial(delta_rule, form=DeltaRule(1, 1, 16, 4), beta_activation="sigmoid"),
        partial(delta_rule, form=DeltaRule(1, 1, 16, 4), update_rule="delta"),
        partial(delta_rule, form=DeltaRule(1, 1, 16, 4), update_rule="gated"),
    ],
)
def test_what_the_kernels_do_not_implement_stays_onnxruntimes(tmp_path, make):
    assert make(tmp_path).sketch.op_types()[-1] in ("VarlenCausalConvWithState", "GatedDeltaNet")


@pytest.mark.parametrize(("history", "op_type"), [(3, "Convolution"), (33, "VarlenCausalConvWithState")])
def test_every_node_is_replaced_or_none(tmp_path, history, op_type):
    layer = Layer(tmp_path)
    x, outputs = layer.rows("x", 16), []
    for index, length in enumerate((2, history)):
        inputs = [x, layer.sketch.stored(normal(16, 1, length + 1)), layer.offsets, None]
        x, present = layer.add("VarlenCausalConvWithState", inputs, (16, length), f"past{index}")
        outputs.append(present)
    layer.sketch.finish(x, *outputs)
    assert layer.sketch.op_types() == [op_type] * 2
    inputs = [each.name for each in layer.sketch.session().get_inputs()]
    assert (names.READ_SLOTS in inputs) == (op_type == "Convolution")
