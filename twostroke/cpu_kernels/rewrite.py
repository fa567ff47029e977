"""Puts the kernels' nodes in place of the nodes that they can compute. The rest of the graph stays onnxruntime's."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from twostroke.cpu_kernels import DOMAIN
from twostroke.cpu_kernels.attention import fuse_attention
from twostroke.cpu_kernels.experts import fuse_experts
from twostroke.cpu_kernels.linear import fuse_linear
from twostroke.cpu_kernels.lookup import fuse_lookup
from twostroke.cpu_kernels.norm import fuse_norms
from twostroke.cpu_kernels.recurrent import fuse_recurrent, fuse_softplus
from twostroke.cpu_kernels.routing import fuse_routing


def rewritten(graph: bytes) -> bytes:
    model = ir.serde.deserialize_model(onnx.load_from_string(graph))
    if DOMAIN in model.opset_imports or any(node.domain == DOMAIN for node in model.graph.all_nodes()):
        raise ValueError(f"it has nodes of {DOMAIN}, which no export writes")
    model.opset_imports[DOMAIN] = 1
    fuse_attention(model.graph)
    fuse_recurrent(model.graph)
    for fuse in fuse_linear, fuse_lookup, fuse_experts, fuse_softplus, fuse_routing:
        for node in model.graph:
            fuse(node)
    fuse_norms(model.graph)
    ir.passes.Sequential(common.RemoveUnusedNodesPass(), common.ClearMetadataAndDocStringPass())(model)
    return bytes(ir.to_proto(model).SerializeToString())
