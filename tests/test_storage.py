"""Weights that fit in 16 bits are held and stored so, with the answers of fp32."""

import copy
import gc
import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from transformers import AutoModelForCausalLM

import twostroke
from tests.helpers import assert_close, tokens, torch_logits
from tests.mixtures import clamped_with_biases
from tests.tiny import tiny_model
from tests.untouched import untouched
from twostroke import parity
from twostroke.bundle import piecewise
from twostroke.cpu_kernels.library import SWITCH
from twostroke.export import export_model, export_module
from twostroke.exporter.narrow import held
from twostroke.exporter.source import load_model
from twostroke.exporter.weights import write_weights
from twostroke.runtime.placement import Placement


def export(source, folder, target="cpu", **options):
    return export_model(source, folder / "bundle", target, tokenizer=False, progress=False, **options)


def matrix_types(bundle):
    tensors = [value.const_value for value in ir.load(bundle / "prefill.onnx").graph.initializers.values()]
    return sorted(tensor.dtype.name for tensor in tensors if tensor.size > 10_000)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A bf16 checkpoint's model in fp32, and its default bundle."""
    folder = tmp_path_factory.mktemp("mixture")
    tiny_model("mixtral").bfloat16().save_pretrained(folder / "model")
    return AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32), export(folder / "model", folder)


@pytest.mark.parametrize("kernels", ["", "0"], ids=["kernels", "no kernels"])
def test_a_default_bundle_has_the_checkpoints_size_and_fp32s_answers(mixture, kernels, monkeypatch):
    monkeypatch.setenv(SWITCH, kernels)
    model, bundle = mixture
    assert (bundle / "weights.bin").stat().st_size < 1.02 * 2 * model.num_parameters()
    assert_close(twostroke.load(bundle).forward(tokens(20)), torch_logits(model, tokens(20)))
    assert parity.check(bundle).tolerance == 1e-4


def test_plain_onnxruntime_widens_no_weight_at_each_step(mixture, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    ort.InferenceSession(mixture[1] / "decode.onnx", options)
    casts = [node for node in ir.load(tmp_path / "run.onnx").graph if node.op_type == "Cast"]
    assert casts
    assert not any(node.inputs[0].is_initializer() for node in casts)


@pytest.mark.parametrize("name", ["gemma2", "mixtral"])
@pytest.mark.parametrize("form", ["safetensors", "pickle"])
def test_loading_gives_transformers_fp32_model_in_half_the_memory(name, form, tmp_path):
    """Gemma scales its embedding by a number that a bf16 model would round. One matrix is saved in fp32."""
    model = tiny_model(name).bfloat16()
    exact = model.model.layers[0].self_attn.o_proj.float().weight
    exact.data += 1e-5
    model.save_pretrained(tmp_path)
    if form == "pickle":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    found = load_model(tmp_path, "fp32")
    for key, tensor in (*expected.named_parameters(), *expected.named_buffers()):
        assert torch.equal((dict(found.named_parameters()) | dict(found.named_buffers()))[key], tensor), key
    wide = [each for each in found.parameters() if each.ndim > 1 and held(each).dtype != torch.bfloat16]
    assert [each.shape for each in wide] == [exact.shape]


def test_each_matrix_is_stored_in_the_dtype_that_it_fits(tmp_path):
    model = clamped_with_biases().half().float()
    first, second = (layer.mlp.experts for layer in model.model.layers)
    first.down_proj.data += 1e-7  # so both matrices of that bank stay in fp32
    second.down_proj.data = second.down_proj.bfloat16().float()
    second.gate_up_proj.data = second.gate_up_proj.bfloat16().float()
    bundle = export(model, tmp_path)
    types = matrix_types(bundle)
    assert (types.count("FLOAT"), types.count("BFLOAT16"), types.count("FLOAT16")) == (2, 2, len(types) - 4)


def test_a_callers_16_bit_model_is_left_as_it_was_and_multiplied_in_pieces(tmp_path, monkeypatch):
    """GPT-2 has biases, and a tied head, whose matrix is stored the other way round."""
    monkeypatch.setattr(piecewise, "LARGEST_PIECE", 10_000)
    model = tiny_model("gpt2").half()
    with untouched(model):
        bundle = export(model, tmp_path)
    assert set(matrix_types(bundle)) == {"FLOAT16"}
    expected = torch_logits(copy.deepcopy(model).float(), tokens(20))
    assert_close(twostroke.load(bundle).forward(tokens(20)), expected)

    graph = ir.load(bundle / "decode.onnx")
    piecewise.widen_piecewise(graph)
    cast = [node.inputs[0] for node in graph.graph if node.op_type == "Cast" and node.inputs[0].is_initializer()]
    assert 5_000 < max(np.prod(each.shape.numpy()) for each in cast) <= 10_000


def test_the_rows_of_a_16_bit_table_are_fp32_as_an_output(tmp_path):
    table = torch.nn.Embedding(50, 64).bfloat16()
    bundle = export_module(table, {"input": torch.tensor([[3, 4, 5]] * 2)}, tmp_path, "cpu", progress=False)
    assert (bundle / "weights.bin").stat().st_size == 2 * 50 * 64
    rows = twostroke.load(bundle)(input=np.array([[7]]))["output"]
    np.testing.assert_array_equal(rows[0, 0], table.weight[7].detach().float().numpy(), strict=True)


def test_the_checks_session_holds_one_widened_matrix_at_a_time(mixture, tmp_path):
    """By the order in which onnxruntime runs the nodes, which is its own choice."""
    model = ir.load(mixture[1] / "decode.onnx")
    piecewise.widen_piecewise(model)
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(mixture[1]))
    graph = ir.to_proto(model).SerializeToString()
    session = ort.InferenceSession(graph, options, disabled_optimizers={"ConstantFolding"})
    feed = {name: np.zeros(1, np.int32) for name in ("input_ids", "position_ids", "cached_lengths")}
    caches = [each for each in session.get_inputs() if each.name not in feed]
    session.run(None, feed | {each.name: np.zeros((1, each.shape[1], 4, each.shape[3]), "f") for each in caches})
    nodes = [each["args"] for each in json.loads(Path(session.end_profiling()).read_text()) if each["cat"] == "Node"]
    readers = [
        after["op_name"]
        for node, after in pairwise(nodes)
        if int(node["parameter_size"]) > 10_000 and node["op_name"] == "Cast"
    ]
    assert len(readers) > 4
    assert set(readers) <= {"MatMul", "Gemm"}


@pytest.mark.parametrize("target", [pytest.param("cpu", marks=pytest.mark.full), "tensorrt"])
def test_the_model_is_gone_when_the_check_loads_the_bundle(target, tmp_path, monkeypatch):
    tiny_model("llama", num_hidden_layers=1, intermediate_size=208).bfloat16().save_pretrained(tmp_path / "model")
    alive = []

    def open_backend(*arguments, **options):
        alive.append([each.shape for each in gc.get_objects() if _is_real_tensor(each) and 208 in each.shape])
        return original(*arguments, **options)

    original = Placement.open
    monkeypatch.setattr(Placement, "open", open_backend)
    export(tmp_path / "model", tmp_path, target)
    assert alive[0] == []


def _is_real_tensor(value):
    return type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta


def test_a_plain_session_widens_only_the_chosen_experts(mixture):
    model = ir.load(mixture[1] / "decode.onnx")
    piecewise.widen_piecewise(model)
    banks = [value for value in model.graph.initializers.values() if len(value.shape) == 3 and value.shape[0] > 1]
    assert {node.op_type for bank in banks for node in bank.consumers()} == {"Gather"}


def test_a_quantized_product_gives_the_same_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(piecewise, "LARGEST_PIECE", 64 * 48)
    random = np.random.default_rng(0)
    arrays = {"levels": random.integers(256, size=(100, 2, 16), dtype=np.uint8), "scales": random.random((100, 2), "f")}
    weights = [ir.val(name, const_value=ir.tensor(array, name=name)) for name, array in arrays.items()]
    rows = ir.val("rows", ir.DataType.FLOAT, [3, 64])
    attributes = {"K": 64, "N": 100, "bits": 4, "block_size": 32}
    result = ir.val("result", ir.DataType.FLOAT)
    node = ir.node("MatMulNBits", [rows, *weights], attributes, domain="com.microsoft", outputs=[result])
    graph = ir.Graph([rows], [result], nodes=[node], initializers=weights, opset_imports={"": 23, "com.microsoft": 1})
    write_weights(graph, tmp_path)
    model = ir.Model(graph, ir_version=10)
    feed = {"rows": random.random((3, 64), "f")}

    def run():
        ir.save(model, tmp_path / "model.onnx")
        return ort.InferenceSession(tmp_path / "model.onnx").run(None, feed)[0]

    whole = run()
    piecewise.widen_piecewise(model)
    assert [each.attributes["N"].value for each in graph if each.op_type == "MatMulNBits"] == [48, 48, 4]
    assert_close(run(), whole)


@pytest.mark.full
@pytest.mark.parametrize("name", ["mamba", "qwen3_5_text", "gpt_oss", "gemma3n_text"])
def test_other_layers_take_16_bit_weights(name, tmp_path):
    tiny_model(name).bfloat16().save_pretrained(tmp_path / "model")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    bundle = export(tmp_path / "model", tmp_path)
    assert set(matrix_types(bundle)) == {"BFLOAT16"}
    assert_close(twostroke.load(bundle).forward(tokens(20)), torch_logits(expected, tokens(20)))


@pytest.mark.full
def test_a_gpus_fp32_bundle_is_stored_in_fp32(tmp_path):
    assert set(matrix_types(export(tiny_model("llama").bfloat16(), tmp_path, "tensorrt", dtype="fp32"))) == {"FLOAT"}
