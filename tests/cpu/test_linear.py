"""The product kernel against float64, and what is fused around it against onnxruntime's own nodes."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import torch

from tests.cpu.graphs import Sketch
from tests.helpers import assert_close
from twostroke.bundle.targets import CPU
from twostroke.cpu_kernels.self_test.cases import normal
from twostroke.exporter.quantize import rounding
from twostroke.exporter.quantize.forms import Matrix

pytestmark = pytest.mark.usefixtures("instructions")
ROWS = [*range(1, 14), 25, 301]  # every height of a tile, and several groups of them


def product(sketch, matrix, by_column=False):
    rows = sketch.input("x", "rows", len(matrix))
    if by_column:
        return sketch.finish(sketch.ops.Gemm(rows, sketch.stored(matrix.T.copy()), transB=1))
    return sketch.finish(sketch.ops.MatMul(rows, sketch.stored(matrix)))


def quantized(sketch, bits, block, dtype=ir.DataType.FLOAT, depth=192, columns=77, tied=False):
    """Also returns the matrix that the levels stand for. They include both ends of their range."""
    half = 2 ** (bits - 1)
    levels = np.random.default_rng(0).integers(-half, half, (depth, columns), np.int8)
    levels[:, :2] = -half, half - 1
    scales = normal(depth // block, columns).astype(dtype.numpy()).astype(np.float32)
    grid = rounding.Grid(bits, block, signed_scales=True)
    form = Matrix("m", rounding.Rounded(grid, torch.tensor(levels), torch.tensor(scales)), CPU, dtype)
    stored = {name: sketch.stored(array) for name, array in form.arrays.items()}
    outputs = [form.multiply(sketch.ops, sketch.input("x", "rows", depth), stored)]
    if tied:
        outputs.append(form.look_up(sketch.ops, sketch.input("ids", "ids", dtype=ir.DataType.INT64), stored))
    sketch.finish(*outputs)
    return levels * scales.astype(np.float64).repeat(block, 0)


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("shape", [(32, 3), (48, 33), (1040, 77)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_product_of_any_shape_matches_float64(tmp_path, dtype, shape, by_column):
    matrix = normal(*shape).astype(dtype)
    sketch = product(Sketch(tmp_path), matrix, by_column)
    session = sketch.session()
    assert sketch.op_types() == ["Linear"]
    for count in ROWS:
        x = normal(count, len(matrix))
        assert_close(session.run(None, {"x": x})[0], x @ matrix.astype(np.float64), 2e-6)
    assert session.run(None, {"x": x[:0]})[0].shape == (0, shape[1])


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("last", [1.5, 1 + 2**-20, 1e-40], ids=["fits", "one-more-bit", "subnormal"])
def test_holding_fp32_weights_in_16_bits_loses_no_bit(tmp_path, dtype, last, by_column):
    matrix = normal(64, 40).astype(dtype).astype(np.float32)
    matrix[-1, -1] = last
    (found,) = product(Sketch(tmp_path), matrix, by_column).session().run(None, {"x": np.eye(64, dtype=np.float32)})
    np.testing.assert_array_equal(found, matrix)


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("outliers", [0, 60, 30_000], ids=["none", "few", "too-many"])
def test_holding_bf16_weights_in_12_bits_changes_no_bit_of_a_product(tmp_path, outliers, by_column):
    random = np.random.default_rng(outliers)
    matrix = normal(1040, 77).astype(ml_dtypes.bfloat16)
    any_finite = random.integers(0x7000, size=outliers) | random.integers(2, size=outliers) << 15
    matrix.view(np.uint16).flat[random.choice(matrix.size, outliers, replace=False)] = any_finite
    matrix[4:8, 3] = 0, -0.0, 1e-40, 1e9  # several in one step of the kernel
    wide = np.hstack([np.float32(matrix), normal(1040, 1)])  # its last column keeps it in fp32
    packed, plain = (product(Sketch(tmp_path), each, by_column).session() for each in (matrix, wide))
    for count in ROWS:
        feed = {"x": normal(count, 1040)}
        np.testing.assert_array_equal(packed.run(None, feed)[0], plain.run(None, feed)[0][:, :-1])
    np.testing.assert_array_equal(packed.run(None, {"x": np.eye(1040, dtype=np.float32)})[0], np.float32(matrix))


@pytest.mark.parametrize("dtype", [ir.DataType.FLOAT, ir.DataType.BFLOAT16])
@pytest.mark.parametrize(("bits", "block"), [(8, 64), (8, 32), (4, 64), (4, 32)])
def test_a_quantized_product_rounds_each_block_of_a_row_to_8_bits_and_nothing_else(tmp_path, bits, block, dtype):
    sketch = Sketch(tmp_path)
    matrix = quantized(sketch, bits, block, dtype)
    session = sketch.session()
    assert sketch.op_types() == ["Linear"]
    for count in ROWS:
        random = np.random.default_rng(count)
        levels = random.integers(-127, 128, (count, len(matrix) // block, block))
        levels[:, :, 5] = -127  # so that each block's step is known
        levels[0, :3] = [[127], [-127], [0]]
        steps = np.exp(random.normal(size=(*levels.shape[:2], 1)))
        noise = random.uniform(-0.4, 0.4, levels.shape)
        x = np.float32((levels + noise * (levels % 127 != 0)) * steps).reshape(count, -1)
        assert_close(session.run(None, {"x": x})[0], (levels * steps).reshape(count, -1) @ matrix, 2e-6)


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_no_row_or_thread_changes_a_bit_of_another_row_and_nan_is_never_lost(tmp_path, bits):
    sketch = Sketch(tmp_path)
    depth = 1344  # five partial sums and a short one
    if bits >= 16:
        product(sketch, normal(depth, 77).astype(np.float32 if bits == 32 else ml_dtypes.bfloat16))
    else:
        quantized(sketch, bits, 64, depth=depth)
    x = normal(301, depth)
    x[3] *= 1e6
    x[4, 100], x[5, 7] = np.nan, -np.inf
    alone = sketch.session(threads=1)
    expected = [alone.run(None, {"x": row[None]})[0][0] for row in x]
    for threads in 3, 64:
        (together,) = sketch.session(threads=threads).run(None, {"x": x})
        np.testing.assert_array_equal(together, expected)
    assert not np.isfinite(together[4:6]).any()
    assert np.isfinite(np.delete(together, [4, 5], 0)).all()


@pytest.mark.parametrize("form", [np.float32, np.float16, ml_dtypes.bfloat16, 8, 4])
def test_a_tied_embedding_gives_its_exact_rows_and_refuses_other_indices(tmp_path, form):
    sketch = Sketch(tmp_path)
    if form in (8, 4):
        table = np.float32(quantized(sketch, form, 32, tied=True).T)
    else:
        ops, table = sketch.ops, normal(77, 192).astype(form)
        wide = sketch.stored(table)
        narrow = wide.producer().inputs[0] if wide.producer() else wide
        rows = ops.Gather(narrow, sketch.input("ids", "ids", dtype=ir.DataType.INT64))
        sketch.finish(ops.Gemm(sketch.input("x", "rows", 192), wide, transB=1), ops.Cast(rows, to=ir.DataType.FLOAT))
    assert sketch.op_types().count("Lookup") == 1
    session, ids = sketch.session(), np.arange(-77, 77)
    np.testing.assert_array_equal(session.run(None, {"x": normal(1, 192), "ids": ids})[1], np.float32(table)[ids])
    for outside in 77, -78, 2**32:
        with pytest.raises(Exception, match=r"outside the embedding|out of data bounds"):
            session.run(None, {"x": normal(1, 192), "ids": np.int64([outside])})


def test_sessions_share_no_matrix_though_their_files_have_one_path(tmp_path):
    matrices = [normal(32, 20, seed=seed) for seed in (0, 1)]
    sessions = [product(Sketch(tmp_path), matrix).session() for matrix in matrices]
    for session, matrix in zip(sessions, matrices, strict=True):
        np.testing.assert_array_equal(session.run(None, {"x": np.eye(32, dtype=np.float32)})[0], matrix)


def gelu_by_hand(ops, x):
    inner = ops.Add(x, ops.Mul(ops.Pow(x, np.float32(3)), np.float32(0.044715)))
    return ops.Mul(ops.Mul(x, np.float32(0.5)), ops.Add(ops.Tanh(ops.Mul(inner, np.float32(0.797885))), np.float32(1)))


FUNCTIONS = {
    "relu": (lambda ops, x: ops.Relu(x), torch.relu),
    "sigmoid": (lambda ops, x: ops.Sigmoid(x), torch.sigmoid),
    "tanh": (lambda ops, x: ops.Tanh(x), torch.tanh),
    "silu": (lambda ops, x: ops.Mul(x, ops.Sigmoid(x)), torch.nn.functional.silu),
    "gelu": (lambda ops, x: ops.Gelu(x), torch.nn.functional.gelu),
    "gelu-tanh": (lambda ops, x: ops.Gelu(x, approximate="tanh"), torch.nn.GELU("tanh")),
    "gelu-by-hand": (gelu_by_hand, torch.nn.GELU("tanh")),
    "square": (lambda ops, x: ops.Pow(x, np.float32(2)), torch.square),
    "constant-first": (lambda ops, x: ops.Sub(np.float32(1), ops.Div(x, np.float32(4))), lambda x: 1 - x / 4),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_over_their_whole_range(tmp_path, name):
    sketch, (build, reference) = Sketch(tmp_path), FUNCTIONS[name]
    rows = sketch.ops.MatMul(sketch.input("x", "rows", 16), sketch.stored(np.eye(16, dtype=np.float32)))
    sketch.finish(build(sketch.ops, rows))
    assert sketch.op_types() == ["Linear"]
    sizes = np.concatenate([np.geomspace(1e-12, 1e12, 4000), np.linspace(0, 100, 4000)])
    x = np.float32([*sizes, *-sizes, *[np.nan] * 16]).reshape(-1, 16)
    expected = reference(torch.tensor(x).double()).numpy()
    floor = 0 if name == "tanh" else 5e-7  # a softcap multiplies tanh's small values
    np.testing.assert_allclose(sketch.session().run(None, {"x": x})[0], expected, rtol=5e-7, atol=floor)


def block(sketch, x, norm):
    ops, vectors = sketch.ops, (sketch.stored(normal(48, seed=seed)) for seed in range(9))
    scale = [next(vectors) for _ in range(1 + (norm == "LayerNormalization"))]
    rows = ops.Mul(ops.Sub(getattr(ops, norm)(x, *scale, epsilon=0.01), next(vectors)), next(vectors))
    both = ops.Add(ops.MatMul(rows, sketch.stored(normal(48, 96))), sketch.stored(normal(96)))
    gate, up = ops.node("Split", [both, [48, 48]], {"axis": -1}, outputs=2)
    hidden = ops.Mul(ops.Mul(gate, ops.Sigmoid(gate)), up)
    return [ops.Add(x, ops.Gemm(hidden, sketch.stored(normal(48, 48) / 999), next(vectors)))]


def ragged_width(sketch, x):
    first, second = (sketch.ops.MatMul(x, sketch.stored(normal(48, 37, seed=seed))) for seed in (0, 1))
    return [sketch.ops.Mul(sketch.ops.Sub(second, sketch.ops.Tanh(first)), sketch.stored(normal(37)))]


def read_elsewhere(sketch, x):
    normed = sketch.ops.RMSNormalization(x, sketch.stored(normal(48)))
    hidden = sketch.ops.Relu(sketch.ops.MatMul(normed, sketch.stored(normal(48, 48))))
    return [normed, hidden, sketch.ops.Tanh(hidden)]


def norms_alone(sketch, x):
    """Only the first is over the last axis, with a scale for each column."""
    scale, bias = map(sketch.stored, normal(2, 48))
    return [
        sketch.ops.LayerNormalization(x, scale, bias, epsilon=0.1),
        sketch.ops.LayerNormalization(x, scale, axis=0),
        sketch.ops.RMSNormalization(x, sketch.stored(normal(1))),
    ]


def depends_on_itself(sketch, x):
    hidden = sketch.ops.MatMul(x, sketch.stored(normal(48, 48)))
    return [sketch.ops.Add(hidden, sketch.ops.Softmax(hidden))]


def broadcasts(sketch, x):
    by_row = sketch.ops.ReduceMax(x, [1])
    return [
        sketch.ops.Mul(sketch.ops.MatMul(sketch.ops.Mul(by_row, normal(48)), sketch.stored(normal(48, 48))), by_row)
    ]


def computed_scalar(sketch, x):
    return [sketch.ops.Mul(sketch.ops.MatMul(x, sketch.stored(normal(48, 48))), sketch.ops.Tanh(np.float32(0.3)))]


def long_chain(sketch, x):
    for step in range(25):
        x = sketch.ops.Add(x, np.float32(step)) if step != 12 else sketch.ops.MatMul(x, sketch.stored(normal(48, 48)))
    return [x]


def not_plain(sketch, x):
    return [sketch.ops.Gemm(x, sketch.stored(normal(48, 48)), alpha=2.0), sketch.ops.MatMul(x, normal(48, 5))]


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (lambda *given: block(*given, "RMSNormalization"), "Linear Linear"),
        (lambda *given: block(*given, "LayerNormalization"), "Linear Linear"),
        (ragged_width, "Linear Linear"),
        (read_elsewhere, "Norm Linear Tanh"),
        (norms_alone, "Norm LayerNormalization RMSNormalization"),
        (depends_on_itself, "Linear Softmax Add"),
        (broadcasts, "ReduceMax Mul Linear Mul"),
        (computed_scalar, "Linear Tanh Mul"),
        (long_chain, "Add Add Linear Add Add"),
        (not_plain, "Gemm MatMul"),
    ],
)
def test_only_what_can_be_fused_is_and_the_answer_stays(tmp_path, build, left):
    sketch = Sketch(tmp_path)
    sketch.finish(*build(sketch, sketch.input("x", "rows", 48)))
    assert sketch.op_types() == left.split()
    fused, plain = sketch.session(), sketch.session(kernels=False)
    for count in 1, 29, 48:
        feed = {"x": normal(count, 48) + 3}
        for found, expected in zip(fused.run(None, feed), plain.run(None, feed), strict=True):
            assert_close(found, expected, 2e-5)


def test_rows_that_broadcast_against_each_other_are_left_to_onnxruntime(tmp_path):
    sketch = Sketch(tmp_path)
    rows = sketch.ops.MatMul(sketch.input("x", "a", "b", 48), sketch.stored(normal(48, 48)))
    session = sketch.finish(sketch.ops.Add(rows, sketch.input("y", "c", "d", 48))).session()
    x, y = normal(5, 1, 48), normal(1, 5, 48)
    assert_close(session.run(None, {"x": x, "y": y})[0], x @ normal(48, 48) + y)
