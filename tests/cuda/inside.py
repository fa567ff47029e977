"""What runs in the provider's process. Each line of input is a call in JSON, and each line of output its answer."""

import ctypes
import json
import os
import sys
import traceback
from unittest import mock

import onnx
import onnxruntime as ort

import twostroke
from tests.gpu.driver import Driver
from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, DecoderManifest
from twostroke.bundle.reference import Calls
from twostroke.runtime.backends.onnxruntime import session as sessions
from twostroke.runtime.batch import Batch, Chunk, Limits
from twostroke.runtime.placement import Placement, choose_device

COUNTS = (
    *("uploads", "downloads", "bytes_copied_on_the_card", "waits", "allocations"),
    *("products", "products_summed_in_fp16"),
)
STEPS = {
    "a prompt": [Chunk([5] * 40, 0, [0], [39])],
    "its next chunk": [Chunk([5] * 50, 40, [0], [48, 49], write_slot=1)],
    "a prompt of one token": [Chunk([5], 0, [1], [0], write_slot=2)],
    "decode": [Chunk([5], 90, [0], [0], read_slot=1), Chunk([5], 1, [1], [0], read_slot=2, write_slot=3)],
}


def step(path):
    """The operators that were left to the CPU, and what each of several steps asked of CUDA."""
    bundle = Bundle.open(path)
    placement = Placement(bundle, choose_device(bundle, None, None)[1])
    run = _step_decoder if isinstance(bundle.manifest, DecoderManifest) else _step_graph
    with mock.patch.object(sessions, "_check_runs_on_the_gpu", wraps=sessions._check_runs_on_the_gpu) as check:
        steps = run(placement)
    check.assert_called_once()
    return {"on_the_cpu": _operators(check.call_args.args[0], sessions.CPU), "steps": steps}


def refusal(path):
    try:
        twostroke.load(path)
    except twostroke.TwostrokeError as error:
        return str(error)
    return ""


def has_bf16_kernel(op_type, opset):
    """Whether a graph of that one node loads, and runs it on the GPU."""
    schema = onnx.defs.get_schema(op_type, opset)
    kinds = {"tensor(bfloat16)": "bfloat16", "tensor(int64)": "int64", "tensor(bool)": "bool"}
    required = [each for each in schema.inputs if each.option != schema.FormalParameterOption.Optional]
    inputs = [f"{next(kinds[x] for x in kinds if x in each.types)}[] {each.name}" for each in required]
    attributes = {"Cast": "<to=1>", "Concat": "<axis=0>", "Mod": "<fmod=1>", "Split": "<num_outputs=1>"}
    attributes["AveragePool"] = "<kernel_shape=[1]>"
    node = f"result = {op_type}{attributes.get(op_type, '')}({', '.join(each.name for each in required)})"
    text = f'<ir_version: 10, opset_import: ["": {opset}]> one ({", ".join(inputs)}) => (result) {{ {node} }}'

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    model = onnx.parser.parse_model(text).SerializeToString()
    try:
        session = ort.InferenceSession(model, options, [sessions.CUDA], enable_fallback=False)
    except Exception as error:
        if "is not set" in str(error) or "Could not find an implementation" in str(error):
            return False
        raise
    return _operators(session, sessions.CUDA) == [op_type]


def _operators(session, provider):
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == provider]
    return [node.op_type for part in parts for node in part.get_nodes()]


def _step_decoder(placement):
    backend = placement.open(Limits(max_batch=3, max_length=160), threads=1)
    counts = {name: _counted(backend.run, Batch.pack(chunks)) for name, chunks in STEPS.items()}
    backend.close()
    return counts


def _step_graph(placement):
    """On the inputs that export recorded, for their first output."""
    calls = Calls.load(placement.bundle.file(names.REFERENCE))
    graph = placement.open_graph(threads=1)
    counts = {}
    for index, (inputs, outputs) in enumerate(zip(calls.inputs, calls.outputs, strict=True)):
        for name, found in graph.run(inputs, list(outputs)).items():
            assert (found.shape, found.dtype) == (outputs[name].shape, outputs[name].dtype), name
        counts[f"call {index}"] = _counted(graph.run, inputs, list(outputs)[:1])
    graph.close()
    return counts


def _counted(function, *arguments):
    """Of a second call: the first at each size takes memory, and times some kernels to choose between them."""
    counts = (ctypes.c_long * len(COUNTS))()
    take_counts = ctypes.CDLL("libcudart.so.13").stub_take_counts
    for _ in range(2):
        function(*arguments)
        take_counts(counts)
    return dict(zip(COUNTS, counts, strict=True))


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # onnxruntime prints
    ort.set_default_logger_severity(4)
    sys.modules["pycuda.driver"] = Driver()
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        try:
            answer = {"result": globals()[function](*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
