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
from twostroke.exporter.ops import Ops, replace
from twostroke.exporter.trace import module_of

_op: Any = opset18  # its type hints are for scripts, and these functions run on a graph's values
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


@torch.library.custom_op("twostroke::checked_offsets", mutates_args=())
def _checked_offsets(offsets: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return offsets.clone()


_checked_indices.register_fake(lambda indices, *_: torch.empty_like(indices))
_checked_offsets.register_fake(lambda offsets, _: torch.empty_like(offsets))


def _translate_indices(indices: Any, size: Any, wraps: bool, ignored: int, lookup: str) -> Any:
    """`ignored` is one more good index, as a loss has, or else 0."""
    wide = _op.Cast(indices, to=ir.DataType.INT64)
    end = size if isinstance(size, ir.Value) else _op.Constant(value_int=size)
    start = _op.Neg(end) if wraps else _op.Constant(value_int=0)
    is_bad = _op.Or(_op.Less(wide, start), _op.GreaterOrEqual(wide, end))
    if ignored:
        is_bad = _op.And(is_bad, _op.Not(_op.Equal(wide, _op.Constant(value_int=ignored))))
    return _zeroed(is_bad, indices, lookup)


def _translate_offsets(offsets: Any, indices: Any) -> Any:
    wide = _op.Cast(offsets, to=ir.DataType.INT64)
    zero = _op.Constant(value_int=0)
    starts_late = _op.Greater(_op.Gather(wide, zero), zero)
    previous = _op.Slice(_op.Concat(_op.Constant(value_ints=[0]), wide, axis=0), [0], [-1])
    is_astray = _op.Or(_op.Less(wide, previous), _op.Greater(wide, _op.Size(indices)))
    lookup = "embedding_bag in {module}, whose offsets rise from 0 to at most the number of ids"
    return _zeroed(_op.Or(starts_late, is_astray), offsets, lookup)


def _zeroed(is_bad: Any, indices: Any, lookup: str) -> Any:
    """A marked Where that puts 0 in place of each bad index."""
    checked = _op.Where(is_bad, _op.Constant(value=ir.tensor(0, dtype=indices.dtype)), indices)
    checked.producer().metadata_props[_MARK] = lookup
    return checked


TRANSLATIONS = {
    torch.ops.twostroke.checked_indices.default: _translate_indices,
    torch.ops.twostroke.checked_offsets.default: _translate_offsets,
}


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
    if operator.namespace != "aten":
        return
    name = operator.overloadpacket.__name__.rstrip("_")
    arguments: dict[str, Any] = {each.name: each.default_value for each in operator._schema.arguments}
    arguments |= dict(zip(arguments, node.args, strict=False)) | dict(node.kwargs)
    wraps = name in _COUNTING_FROM_THE_END
    checked = [_insert_check(node, lookup, name, wraps) for lookup in _lookups(name, arguments)]
    if not checked:
        return
    if name in ("index", "index_put"):
        # One tensor may index several axes, so these go by position.
        remaining = iter(checked)
        indices = [next(remaining) if _holds_indices(each) else each for each in arguments["indices"]]
        node.update_arg(1, indices)
    else:
        key = next(key for key in ("index", "indices", "target", "self") if key in arguments)
        node.update_arg(list(arguments).index(key), checked[0])
    if name == "embedding_bag":
        offsets = arguments["offsets"]
        check = torch.ops.twostroke.checked_offsets.default
        node.update_arg(2, _insert(node, check, (offsets, arguments["indices"]), offsets.meta["val"]))


def _lookups(name: str, arguments: dict[str, Any]) -> list[_Lookup]:
    tensor: Any = arguments.get("self", arguments.get("weight"))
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


def _insert(before: Node, operator: Any, arguments: tuple[Any, ...], value: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(operator, arguments)
    node.meta = before.meta | {"val": value}
    node.meta.pop("unbacked_bindings", None)
    return node


def _insert_check(node: Node, lookup: _Lookup, name: str, wraps: bool) -> Node:
    size: Any = lookup.size
    if isinstance(size, tuple):
        tensor, axis = size
        shape = tensor.meta["val"].shape
        size = math.prod(shape) if axis is None else shape[axis]
        if isinstance(size, torch.SymInt) and axis is None:
            size = _insert(node, torch.ops.aten.sym_numel.default, (tensor,), size)
        elif isinstance(size, torch.SymInt):
            size = _insert(node, torch.ops.aten.sym_size.int, (tensor, axis % len(shape)), size)

    if isinstance(size, int):
        bounds = f"{-size if wraps else 0} to {size - 1}"
    else:
        bounds = "-size to size - 1" if wraps else "0 to size - 1"
    description = f"{name} in {{module}}, which takes {bounds}"
    arguments = lookup.indices, size, wraps, lookup.ignored or 0, description
    return _insert(node, torch.ops.twostroke.checked_indices.default, arguments, lookup.indices.meta["val"])


def _holds_indices(node: Any) -> bool:
    """As against a mask, or a loss's probabilities."""
    return node is not None and node.meta["val"].dtype in (torch.int32, torch.int64)


def _rank(node: Node) -> int:
    return len(node.meta["val"].shape)
