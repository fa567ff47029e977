"""The kernels' nodes give the same bits in chains as they give one by one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from tests.cpu.graphs import Sketch, rewritten
from tests.helpers import assert_close
from twostroke.cpu_kernels import DOMAIN
from twostroke.cpu_kernels.self_test.cases import normal


def chains(file):
    graph = onnx.load_from_string(rewritten(file, ort.SessionOptions())).graph
    own = [node for node in graph.node if node.domain == DOMAIN]
    assert {node.op_type for node in own} == {"Chain"}
    return [next(each.i for each in node.attribute if each.name == "links") for node in own], graph


@pytest.fixture
def branching(tmp_path):
    """A value leaves the first chain and comes back through a Softmax. Another is an output, and is read too."""
    sketch = Sketch(tmp_path)

    def product(rows, depth, columns):
        return sketch.ops.MatMul(rows, sketch.stored(normal(depth, columns, seed=len(sketch.graph)) / 8))

    first = product(sketch.input("x", "rows", 48), 48, 160)
    second = product(first, 160, 48)
    third = product(product(second, 48, 320), 320, 48)
    returned = product(sketch.ops.Softmax(first), 160, 48)
    return sketch.finish(second, product(sketch.ops.Add(returned, third), 48, 33))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_chains_change_no_bit(branching, threads):
    assert chains(branching.folder / "model.onnx")[0] == [3, 3]
    apart, together = branching.session(threads=1), branching.session(threads, chains=True)
    for rows in 0, 1, 5, 130:
        feed = {"x": normal(rows, 48)}
        for found, expected in zip(together.run(None, feed), apart.run(None, feed), strict=True):
            np.testing.assert_array_equal(found, expected)


def test_runs_of_one_chain_may_overlap(branching):
    session = branching.session(3, chains=True)
    feeds = [{"x": normal(rows, 48)} for rows in range(1, 60)]
    expected = [session.run(None, feed)[1] for feed in feeds]
    with ThreadPoolExecutor(4) as callers:
        for found, alone in zip(callers.map(lambda feed: session.run(None, feed)[1], feeds), expected, strict=True):
            np.testing.assert_array_equal(found, alone)


def test_a_links_error_reaches_the_caller_and_the_session_goes_on(tmp_path):
    sketch = Sketch(tmp_path)
    table = sketch.stored(normal(40, 32))
    rows = sketch.ops.Gather(table, sketch.input("ids", "ids", dtype=ir.DataType.INT64))
    session = sketch.finish(sketch.ops.Gemm(rows, table, transB=1)).session(chains=True)
    with pytest.raises(Exception, match="outside the embedding"):
        session.run(None, {"ids": np.int64([40])})
    (found,) = session.run(None, {"ids": np.int64([3])})
    assert_close(found[0], normal(40, 32) @ normal(40, 32)[3])


def test_a_chain_ends_at_a_subgraph_that_reads_its_value(tmp_path):
    sketch = Sketch(tmp_path)
    first = sketch.ops.MatMul(sketch.input("x", "rows", 32), sketch.stored(normal(32, 32)))
    branches = {}
    for name, op_type in ("then_branch", "Neg"), ("else_branch", "Abs"):
        node = ir.node(op_type, [first], outputs=[ir.val(name, ir.DataType.FLOAT)])
        branches[name] = ir.Graph([], node.outputs, nodes=[node], name=name)
    choice = ir.node("If", [sketch.input("negates", dtype=ir.DataType.BOOL)], branches)
    sketch.graph.append(choice)
    sketch.finish(sketch.ops.MatMul(choice.outputs[0], sketch.stored(normal(32, 16))))
    feed = {"x": normal(3, 32), "negates": np.array(True)}
    np.testing.assert_array_equal(sketch.session(chains=True).run(None, feed), sketch.session().run(None, feed))


def test_a_decoders_layers_are_one_chain_that_gives_no_cache_back(exported):
    lengths, graph = chains(exported() / "prefill.onnx")
    assert len(lengths) <= 3  # the last layer's rows are gathered, and so may a tied embedding's be
    assert [output.name for output in graph.output] == ["logits"]
