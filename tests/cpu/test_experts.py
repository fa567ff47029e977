"""The Experts kernel against float64, and likewise onnxruntime's MoE and QMoE and the function that stands for them."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from tests.cpu.graphs import Sketch
from tests.helpers import assert_close
from twostroke.bundle.widen import widen
from twostroke.cpu_kernels.self_test.cases import normal
from twostroke.cpu_kernels.self_test.experts import ALPHA, BETA, LIMIT, activate

ACTIVATIONS = ("swiglu", "geglu", "relu2")
CLAMPED = {"activation_alpha": ALPHA, "activation_beta": BETA, "swiglu_limit": LIMIT}
EXPERTS = 5
WIDTH = 96
BLOCK = 32


class Bank:
    """A graph with one MoE or QMoE node, as a cpu bundle has it."""

    def __init__(self, folder, activation, bits=0, dtype=np.float32, inner=160, **settings):
        self.sketch = Sketch(folder)
        self.activation = activation
        self.products = []  # each one's matrices and biases, in float64
        self._inputs = [self.sketch.input("rows", "rows", WIDTH), self.sketch.input("route", "rows", EXPERTS)]
        self._add_product(inner if activation == "relu2" else 2 * inner, WIDTH, bits, dtype)
        self._add_product(WIDTH, inner, bits, dtype)

        attributes = {"k": 1, "normalize_routing_weights": 1, "activation_type": activation}
        attributes["swiglu_fusion"] = int(activation != "relu2")
        if activation == "swiglu":
            attributes |= CLAMPED
        if bits:
            attributes |= {"expert_weight_bits": bits, "block_size": BLOCK, "accuracy_level": 4, "weights_prepacked": 0}
        (output,) = self.sketch.ops.node(
            "QMoE" if bits else "MoE", self._inputs, attributes | settings, "com.microsoft"
        )
        self.sketch.finish(output)
        model = ir.load(folder / "model.onnx")
        widen(model)
        ir.save(model, folder / "model.onnx")

    def reference(self, given, rounds_rows):
        chosen = given["route"].argmax(1)

        def product(rows, matrices, biases):
            rows = in_8_bits(rows) if rounds_rows else rows
            return np.einsum("ri,roi->ro", rows, matrices[chosen]) + biases[chosen]

        sums = product(given["rows"], *self.products[0])
        return product(activate(sums, ACTIVATIONS.index(self.activation)), *self.products[1])

    def _add_product(self, outputs, depth, bits, dtype):
        if bits:
            levels = np.random.default_rng(depth).integers(2**bits, size=(EXPERTS, outputs, depth), dtype=np.uint8)
            self._store(levels if bits == 8 else levels[..., 0::2] | levels[..., 1::2] << 4)
            scales = np.abs(normal(EXPERTS, outputs, depth // BLOCK)) * 4 / 2**bits / depth**0.5
            matrices = (np.float64(levels) - 2 ** (bits - 1)) * self._store(scales.astype(dtype)).repeat(BLOCK, 2)
        else:
            matrices = self._store((normal(EXPERTS, outputs, depth) / depth**0.5).astype(dtype))
        self.products.append((matrices, self._store(normal(EXPERTS, outputs).astype(dtype))))

    def _store(self, array):
        """As the node's next input. Returns it in float64."""
        value = self.sketch.stored(array)
        self._inputs.append(value if value.is_initializer() else value.producer().inputs[0])  # `widen` adds the Casts
        return array.astype(np.float64)


def in_8_bits(rows):
    blocks = rows.reshape(len(rows), -1, BLOCK)
    steps = np.abs(blocks).max(-1, keepdims=True) / 127
    return (np.round(blocks / steps) * steps).reshape(rows.shape)


def feed(rows):
    chosen = np.random.default_rng(rows).integers(EXPERTS, size=rows)
    return {"rows": normal(rows, WIDTH), "route": np.eye(EXPERTS, dtype=np.float32)[chosen]}


every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)
every_form = pytest.mark.parametrize(
    ("bits", "dtype"), [(0, np.float32), (0, ml_dtypes.bfloat16), (8, np.float16), (4, np.float32)]
)


@every_activation
@every_form
def test_the_kernel_gives_float64s_answer(tmp_path, instructions, activation, bits, dtype):
    bank = Bank(tmp_path, activation, bits, dtype)
    assert bank.sketch.op_types() == ["Experts"]
    session = bank.sketch.session()
    for given in map(feed, (1, 7, 300)):
        expected = bank.reference(given, rounds_rows=bits > 0)
        errors = np.abs(session.run(None, given)[0] - expected).max(1) / np.abs(expected).max()
        # In a few quantized rows, a value lies so near to half a level that it rounds the other way.
        assert (errors > 1e-5).mean() <= (0.05 if bits else 0)
        assert errors.max() < 0.01


@every_activation
@every_form
def test_the_graph_means_the_same_without_the_kernel(tmp_path, activation, bits, dtype):
    bank = Bank(tmp_path, activation, bits, dtype)
    session = bank.sketch.session(kernels=False)
    may_round_rows = bits and activation == "swiglu"  # onnxruntime's QMoE. The function for the others does not.
    for given in map(feed, (1, 7, 300)):
        expected = bank.reference(given, rounds_rows=False)
        assert_close(session.run(None, given)[0], expected, 0.02 if may_round_rows else 1e-5)


@pytest.mark.parametrize(("activation", "bits"), [("swiglu", 0), ("relu2", 0), ("geglu", 4)])
def test_a_row_depends_on_no_other_and_keeps_its_nan(tmp_path, instructions, activation, bits):
    session = Bank(tmp_path, activation, bits).sketch.session()
    given = feed(90)
    given["rows"][3, 0] = np.nan
    (together,) = session.run(None, given)
    assert np.isnan(together).all(1).tolist() == [row == 3 for row in range(90)]
    for row in 0, 89:
        (alone,) = session.run(None, {name: array[row : row + 1] for name, array in given.items()})
        np.testing.assert_array_equal(alone[0], together[row])


@pytest.mark.parametrize("settings", [{"k": 2}, {"normalize_routing_weights": 0}, {"inner": 40}], ids=str)
def test_what_it_cannot_take_stays_onnxruntimes(tmp_path, settings):
    assert Bank(tmp_path, "swiglu", **settings).sketch.op_types() == ["MoE"]
