"""What Norm, Route and WeightedSum take of a graph, against onnxruntime's own nodes."""

import numpy as np
import pytest

from tests.cpu.graphs import Sketch, op_types
from tests.helpers import assert_close
from twostroke.cpu_kernels.self_test.cases import normal

pytestmark = pytest.mark.usefixtures("instructions")
WIDTH, EXPERTS, CHOICES = 64, 5, 2


def assert_unchanged(sketch, left):
    assert sorted(sketch.op_types()) == sorted(left.split())
    fused, plain = sketch.session(chains=True), sketch.session(kernels=False)
    for rows in (normal(count, WIDTH) + 1 for count in (1, 29, 300)):
        for found, expected in zip(fused.run(None, {"x": rows}), plain.run(None, {"x": rows}), strict=True):
            assert_close(found, expected, 2e-5)


def after_a_product(sketch, x):
    rows = sketch.ops.MatMul(x, sketch.stored(normal(WIDTH, WIDTH)))
    normed = sketch.ops.LayerNormalization(rows, sketch.stored(normal(WIDTH)), sketch.stored(normal(WIDTH, seed=1)))
    return [sketch.ops.Add(x, normed)]


def split_in(sketch, x, *widths):
    return sketch.ops.node("Split", [x, list(widths)], {"axis": -1}, outputs=len(widths))


def for_each_head(sketch, x, widths=(16, 32, 16)):
    before, heads, after = split_in(sketch, x, *widths)
    normed = sketch.ops.RMSNormalization(sketch.ops.Reshape(heads, [-1, 2, 16]), sketch.stored(normal(16)))
    return [sketch.ops.Tanh(before), sketch.ops.Reshape(normed, [-1, 32]), sketch.ops.Tanh(after)]


def with_its_own_input(sketch, x):
    _, piece = split_in(sketch, x, 32, 32)
    return [sketch.ops.Add(sketch.ops.RMSNormalization(piece, sketch.stored(normal(32))), piece)]


def over_two_axes(sketch, x):
    return [sketch.ops.RMSNormalization(sketch.ops.Reshape(x, [-1, 4, 16]), sketch.stored(normal(4, 16)), axis=1)]


def with_a_scale_for_each_head(sketch, x):
    return [sketch.ops.RMSNormalization(sketch.ops.Reshape(x, [-1, 4, 16]), sketch.stored(normal(4, 16)))]


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (after_a_product, "Linear Norm"),
        (for_each_head, "Norm Norm Tanh Norm Tanh"),
        (lambda *given: for_each_head(*given, (8, 32, 24)), "Split Tanh Norm Tanh"),
        (with_its_own_input, "Norm Norm"),
        (over_two_axes, "Reshape RMSNormalization"),
        (with_a_scale_for_each_head, "Reshape RMSNormalization"),
    ],
)
def test_a_norm_takes_what_it_can_and_the_answer_stays(tmp_path, build, left):
    sketch = Sketch(tmp_path)
    sketch.finish(*build(sketch, sketch.input("x", "rows", WIDTH)))
    assert_unchanged(sketch, left)


def best(ops, scores, **settings):
    return ops.node("TopK", [scores, [CHOICES]], settings, outputs=2)


def softmax_then_best(ops, x, scores):
    return x, *best(ops, ops.Softmax(scores))


def rescaled(ops, x, scores):
    weights, chosen = best(ops, ops.Softmax(scores))
    return x, ops.Div(weights, ops.ReduceSum(weights, [-1])), chosen


def best_then_softmax(ops, x, scores):
    weights, chosen = best(ops, scores)
    return x, ops.Softmax(weights), chosen


def softmax_over_tokens(ops, x, scores):
    weights, chosen = best(ops, scores)
    return x, ops.Softmax(weights, axis=0), chosen


def the_worst(ops, x, scores):
    return x, *best(ops, scores, largest=0)


def rows_scaled_by_their_scores(ops, x, scores):
    weights, chosen = best(ops, scores)
    return ops.Mul(x, ops.ReduceMax(weights, [1])), weights, chosen


def mixture(folder, router):
    """As `exporter.lowering.experts` writes one."""
    sketch = Sketch(folder)
    ops, x = sketch.ops, sketch.input("x", "rows", WIDTH)
    hidden, weights, chosen = router(ops, x, ops.MatMul(x, sketch.stored(normal(WIDTH, EXPERTS) / 8)))
    rows = ops.Reshape(ops.Expand(ops.Unsqueeze(hidden, [1]), [1, CHOICES, 1]), [-1, WIDTH])
    route = ops.Cast(ops.Equal(ops.Reshape(chosen, [-1, 1]), np.arange(EXPERTS)), to=1)
    bank = [sketch.stored(normal(EXPERTS, 64, WIDTH) / 8), None, sketch.stored(normal(EXPERTS, WIDTH, 32) / 8)]
    settings = {"k": 1, "normalize_routing_weights": 1, "activation_type": "swiglu", "swiglu_fusion": 1}
    (outputs,) = ops.node("MoE", [rows, route, *bank], settings, "com.microsoft")
    sketch.graph.opset_imports["com.microsoft"] = 1
    weighted = ops.Mul(ops.Reshape(outputs, [-1, CHOICES, WIDTH]), ops.Unsqueeze(weights, [-1]))
    total = ops.ReduceSum(weighted, [1], keepdims=0)
    total.shape, total.type = x.shape, x.type
    return sketch.finish(ops.Add(x, total))


SPREAD = "Unsqueeze Expand Reshape Reshape Equal"


@pytest.mark.parametrize(
    ("router", "left"),
    [
        (softmax_then_best, "Route"),
        (rescaled, "Route"),
        (best_then_softmax, "Route"),
        (softmax_over_tokens, "Route Softmax"),
        (the_worst, f"TopK {SPREAD}"),
        (rows_scaled_by_their_scores, f"TopK ReduceMax Mul {SPREAD}"),
    ],
)
def test_a_router_takes_what_it_can_and_the_answer_stays(tmp_path, router, left):
    assert_unchanged(mixture(tmp_path, router), f"Linear {left} Experts WeightedSum")


def test_a_router_settles_ties_as_onnxruntime_does(tmp_path):
    def tied(ops, x, scores):
        return best_then_softmax(ops, x, ops.Relu(ops.Sub(scores, np.float32(1))))

    assert_unchanged(mixture(tmp_path, tied), "Linear Route Experts WeightedSum")


@pytest.mark.parametrize("router", [softmax_then_best, best_then_softmax])
@pytest.mark.parametrize("expert", [0, 3])
def test_a_score_that_is_nan_is_passed_on(tmp_path, router, expert):
    shift = np.where(np.arange(EXPERTS) == expert, np.float32("nan"), np.float32(0))
    sketch = mixture(tmp_path, lambda ops, x, scores: router(ops, x, ops.Add(scores, shift)))
    assert np.isnan(sketch.session(chains=True).run(None, {"x": normal(3, WIDTH)})[0]).all()


@pytest.mark.parametrize("name", ["qwen3", "mixtral"])
def test_no_node_of_onnxruntimes_is_left_in_a_block(exported, name):
    left = [each for each in op_types(exported(name) / "prefill.onnx") if each != "Reshape"]  # of logit_indices
    first, second = (index for index, op_type in enumerate(left) if op_type == "Attention")
    assert set(left[first:second]) <= {"Attention", "Linear", "Norm", "Route", "Experts", "WeightedSum"}
