"""Small graphs, saved as a bundle's are, to run with the kernels and without them."""

import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import ShapeInferencePass

from twostroke.cpu_kernels import rewrite
from twostroke.cpu_kernels.library import with_kernels
from twostroke.exporter.ops import Ops, tensor_value
from twostroke.exporter.weights import write_weights


class Sketch:
    def __init__(self, folder):
        self.folder = folder
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 23}, name="sketch")
        self.ops = Ops(self.graph)

    def input(self, name, *shape, dtype=ir.DataType.FLOAT):
        self.graph.inputs.append(tensor_value(name, dtype, *shape))
        return self.graph.inputs[-1]

    def stored(self, array):
        """A 16-bit one is behind a Cast, as in a cpu bundle."""
        tensor = ir.tensor(array, name=f"weight{len(self.graph.initializers)}")
        value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return self.ops.Cast(value, to=ir.DataType.FLOAT) if tensor.dtype.itemsize == 2 else value

    def finish(self, *outputs):
        for index, value in enumerate(outputs):
            value.name = f"out{index}"
            value.type = ir.TensorType(ir.DataType.FLOAT)
        self.graph.outputs[:0] = outputs
        self.graph.sort()
        model = ShapeInferencePass(strict_mode=False)(ir.Model(self.graph, ir_version=10)).model
        write_weights(model.graph, self.folder)
        ir.save(model, self.folder / "model.onnx")
        return self

    def session(self, threads=2, kernels=True, chains=False):
        options = ort.SessionOptions()
        file = self.folder / "model.onnx"
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self.folder))
        if not kernels:
            return ort.InferenceSession(file.read_bytes(), options)
        chained = rewritten(file, options)
        return ort.InferenceSession(chained if chains else unchained(file), options)

    def op_types(self):
        return op_types(self.folder / "model.onnx")


def rewritten(file, options):
    return with_kernels(file.read_bytes(), file.with_name("weights.bin"), options)


def unchained(file):
    return rewrite.rewritten(file.read_bytes())


def op_types(file):
    """What runs once the kernels are in."""
    nodes = onnx.load_from_string(unchained(file)).graph.node
    return [node.op_type for node in nodes if node.op_type not in ("Constant", "Cast")]
