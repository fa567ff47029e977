"""The Experts kernel against onnxruntime's own MoE and QMoE, or against the function that stands for them."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from tests.cpu.graphs import Sketch, normal
from tests.helpers import assert_close
from twostroke.bundle.widen import widen


def bank(folder, activation, bits=0, dtype=np.float32, experts=5, width=96, inner=160, **settings):
    sketch = Sketch(folder)
    inputs = [sketch.input("rows", "rows", width), sketch.input("route", "rows", experts)]

    def stored(array):
        value = sketch.stored(array)
        return value if value.is_initializer() else value.producer().inputs[0]  # `widen` adds the Casts

    for outputs, depth in (inner if activation == "relu2" else 2 * inner, width), (width, inner):
        if bits:
            shape = (experts, outputs, depth * bits // 8)
            inputs.append(stored(np.random.default_rng(depth).integers(256, size=shape, dtype=np.uint8)))
            scales = np.abs(normal(experts, outputs, depth // 32)) * 4 / 2**bits / depth**0.5
            inputs.append(stored(scales.astype(dtype)))
        else:
            inputs.append(stored((normal(experts, outputs, depth) / depth**0.5).astype(dtype)))
        inputs.append(stored(normal(experts, outputs).astype(dtype)))
    attributes = {"k": 1, "normalize_routing_weights": 1, "activation_type": activation}
    attributes |= {"swiglu_fusion": int(activation != "relu2"), **settings}
    if bits:
        attributes |= {"expert_weight_bits": bits, "block_size": 32, "accuracy_level": 4, "weights_prepacked": 0}
    sketch.finish(sketch.ops.node("QMoE" if bits else "MoE", inputs, attributes, "com.microsoft")[0])
    model = ir.load(folder / "model.onnx")
    widen(model)
    ir.save(model, folder / "model.onnx")
    return sketch


def feed(rows, experts=5, width=96):
    chosen = np.random.default_rng(rows).integers(experts, size=rows)
    return {"rows": normal(rows, width), "route": np.eye(experts, dtype=np.float32)[chosen]}


CLAMPED = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}


@pytest.mark.parametrize(("activation", "settings"), [("swiglu", CLAMPED), ("geglu", {}), ("relu2", {})])
@pytest.mark.parametrize(
    ("bits", "dtype"), [(0, np.float32), (0, ml_dtypes.bfloat16), (8, np.float16), (4, np.float32)]
)
def test_it_gives_the_graphs_own_answer(tmp_path, activation, settings, bits, dtype):
    sketch = bank(tmp_path, activation, bits, dtype, **settings)
    assert sketch.op_types() == ["Experts"]
    ours = sketch.session()
    theirs = sketch.session(kernels=False)
    for rows in 1, 7, 600:
        # A quantized product rounds its rows to 8 bits, and the function's does not.
        assert_close(ours.run(None, feed(rows))[0], theirs.run(None, feed(rows))[0], 0.02 if bits else 1e-5)


@pytest.mark.parametrize(("activation", "bits"), [("swiglu", 0), ("relu2", 0), ("geglu", 4)])
def test_a_row_depends_on_no_other_and_keeps_its_nan(tmp_path, activation, bits):
    session = bank(tmp_path, activation, bits, **CLAMPED).session()
    given = feed(90)
    given["rows"][3, 0] = np.nan
    (together,) = session.run(None, given)
    assert np.isnan(together).all(1).tolist() == [row == 3 for row in range(90)]
    for row in 0, 89:
        (alone,) = session.run(None, {name: array[row : row + 1] for name, array in given.items()})
        np.testing.assert_array_equal(alone[0], together[row])


@pytest.mark.parametrize("settings", [{"k": 2}, {"normalize_routing_weights": 0}, {"inner": 40}], ids=str)
def test_what_it_cannot_take_stays_onnxruntimes(tmp_path, settings):
    assert bank(tmp_path, "swiglu", **settings).op_types() == ["MoE"]
