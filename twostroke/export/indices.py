"""Makes an index that torch rejects an error in the graph too. ONNX wraps a negative one, and one_hot takes any."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18
from torch.fx import Node

from twostroke.bundle.index_checks import check_name
from twostroke.export.ops import Ops, replace
from twostroke.export.trace import module_of

_MARK = "twostroke.lookup"
_ALONG_DIM = {"index_select", "gather", "scatter", "scatter_add", "scatter_reduce"}
_ALONG_DIM |= {"index_add", "index_copy", "index_reduce", "index_fill"}
_COUNTING_FROM_THE_END = {"index", "index_put", "index_fill", "take", "put", "embedding_renorm"}


@dataclass(frozen=True)
class _Lookup:
    """An operator's argument that holds indices, and how many things they choose from."""

    indices: Node
    size: int | tuple[Node, int | None]  # a number, or a tensor's axis. None is all of its elements.
    ignored: int | None = None


@torch.library.custom_op("twostroke::checked_indices", mutates_args=())
def _checked_indices(indices: torch.Tensor, size: int, wraps: bool, ignored: int, lookup: str) -> torch.Tensor:
    return indices.clone()


_checked_indices.register_fake(lambda indices, *_: torch.empty_like(indices))


def _translate(indices: Any, size: Any, wraps: bool, ignored: int, lookup: str) -> Any:
    """A marked Where that puts 0 in place of each bad index. `ignored` is a further good one, or else 0."""
    wide = opset18.Cast(indices, to=ir.DataType.INT64)
    end = size if isinstance(size, ir.Value) else opset18.Constant(value_int=size)
    start = opset18.Neg(end) if wraps else opset18.Constant(value_int=0)
    is_bad = opset18.Or(opset18.Less(wide, start), opset18.GreaterOrEqual(wide, end))
    if ignored:
        is_bad = opset18.And(is_bad, opset18.Not(opset18.Equal(wide, opset18.Constant(value_int=ignored))))
    checked: Any = opset18.Where(is_bad, opset18.Constant(value=ir.tensor(0, dtype=indices.dtype)), indices)
    checked.producer().metadata_props[_MARK] = lookup
    return checked


TRANSLATIONS = {torch.ops.twostroke.checked_indices.default: _translate}


def mark_indices(program: torch.export.ExportedProgram) -> None:
    """Passes the indices of each lookup through an operator that TRANSLATIONS converts."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in list(module.graph.nodes):
                if isinstance(node.target, torch._ops.OpOverload):
                    _mark(node, node.target)
            module.recompile()


def lower_index_checks(model: ir.Model, on_gpu: bool) -> None:
    """See bundle/index_checks.py. A branch of torch.cond can add no output, so it has the CPU's form on a GPU too."""
    marked = [node for node in model.graph.all_nodes() if _MARK in node.metadata_props and node.op_type == "Where"]
    for number, node in enumerate(marked):
        assert node.graph is not None
        ops = Ops(node.graph, node)
        is_bad, _, indices = node.inputs
        name = check_name(number, node.metadata_props[_MARK].format(module=module_of(node) or "forward"))
        flags = ops.Reshape(ops.Cast(is_bad, to=ir.DataType.INT32), [-1])
        count = ops.ReduceSum(flags)
        if on_gpu and node.graph is model.graph:
            count.name = name
            count.type = ir.TensorType(ir.DataType.INT32)
            count.shape = ir.Shape([1])
            model.graph.outputs.append(count)
        else:
            assert indices is not None
            assert indices.dtype is not None
            zero = ops.Gather(np.zeros(1, indices.dtype.numpy()), ops.Squeeze(count))  # fails unless the count is 0
            gather = zero.producer()
            assert gather is not None
            gather.name = name
            replace(node, ops.Add(indices, zero))
    model.graph.sort()


def _mark(node: Node, operator: torch._ops.OpOverload) -> None:
    name = operator.overloadpacket.__name__.rstrip("_")
    arguments = {each.name: each.default_value for each in operator._schema.arguments}
    arguments |= dict(zip(arguments, node.args, strict=False)) | dict(node.kwargs)
    wraps = name in _COUNTING_FROM_THE_END
    lookups = _lookups(name, arguments) if operator.namespace == "aten" else []
    checked = [_insert_check(node, lookup, name, wraps) for lookup in lookups]
    if name in ("index", "index_put") and checked:
        # One tensor may index several axes, so these go by position.
        remaining = iter(checked)
        indices = [next(remaining) if _holds_indices(each) else each for each in arguments["indices"]]
        node.update_arg(1, indices)
    elif checked:
        position = [key for key in arguments if key in ("index", "indices", "target")] or ["self"]
        node.update_arg(list(arguments).index(position[0]), checked[0])


def _lookups(name: str, arguments: dict[str, Any]) -> list[_Lookup]:
    tensor = arguments.get("self", arguments.get("weight"))
    if name in ("embedding", "embedding_bag", "embedding_renorm"):
        return [_Lookup(arguments["indices"], (tensor, 0))]
    if name in _ALONG_DIM:
        return [_Lookup(arguments["index"], (tensor, arguments["dim"] if _rank(tensor) else None))]
    if name in ("take", "put"):
        return [_Lookup(arguments["index"], (tensor, None))]
    if name == "one_hot" and arguments["num_classes"] != -1:
        return [_Lookup(tensor, arguments["num_classes"])]
    if name in ("nll_loss", "nll_loss_nd", "cross_entropy_loss") and _holds_indices(arguments["target"]):
        classes = 1 if _rank(tensor) > 1 else 0
        return [_Lookup(arguments["target"], (tensor, classes), arguments["ignore_index"])]
    if name in ("index", "index_put"):
        lookups = []
        axis = 0
        for each in arguments["indices"]:
            if _holds_indices(each):
                lookups.append(_Lookup(each, (tensor, axis)))
            is_mask = each is not None and not _holds_indices(each)
            axis += _rank(each) if is_mask else 1
        return lookups
    return []


def _insert_check(node: Node, lookup: _Lookup, name: str, wraps: bool) -> Node:
    def insert(operator: Any, arguments: tuple[Any, ...], value: Any) -> Node:
        with node.graph.inserting_before(node):
            new = node.graph.call_function(operator, arguments)
        new.meta = node.meta | {"val": value}
        new.meta.pop("unbacked_bindings", None)
        return new

    size: Any = lookup.size
    if isinstance(size, tuple):
        tensor, axis = size
        shape = tensor.meta["val"].shape
        size = math.prod(shape) if axis is None else shape[axis]
        if isinstance(size, torch.SymInt) and axis is None:
            size = insert(torch.ops.aten.sym_numel.default, (tensor,), size)
        elif isinstance(size, torch.SymInt):
            size = insert(torch.ops.aten.sym_size.int, (tensor, axis % len(shape)), size)

    if isinstance(size, int):
        bounds = f"{-size if wraps else 0} to {size - 1}"
    else:
        bounds = "an index within the axis" if wraps else "0 up to the axis's last index"
    description = f"{name} in {{module}}, which takes {bounds}"
    arguments = lookup.indices, size, wraps, lookup.ignored or 0, description
    return insert(torch.ops.twostroke.checked_indices.default, arguments, lookup.indices.meta["val"])


def _holds_indices(node: Node | None) -> bool:
    """As against a mask, or a loss's probabilities."""
    return node is not None and node.meta["val"].dtype in (torch.int32, torch.int64)


def _rank(node: Node) -> int:
    return len(node.meta["val"].shape)
