"""The public face of an exported torch module."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from twostroke.bundle.index_checks import is_check, lookup_in
from twostroke.bundle.manifest import Bundle, ModuleManifest
from twostroke.bundle.reference import Tensors
from twostroke.errors import RequestError, TwostrokeError
from twostroke.runtime.closable import Closable
from twostroke.runtime.graph import Graph


class Stateless(Closable):
    def __init__(self, bundle: Bundle, graph: Graph) -> None:
        self.bundle = bundle
        self._graph = graph

    def close(self) -> None:
        self._graph.close()


class Module(Stateless):
    def __init__(self, bundle: Bundle, graph: Graph) -> None:
        super().__init__(bundle, graph)
        self._manifest = bundle.manifest_as(ModuleManifest)

    def __call__(self, /, *unnamed: object, **inputs: Any) -> Tensors:
        """Arrays by name in, and arrays by name out."""
        if unnamed or inputs.keys() != self._manifest.inputs.keys():
            raise RequestError(f"this module takes {', '.join(self._manifest.inputs)}, each by its name.")
        try:
            return self._run(self._feed(inputs))
        except MemoryError:
            raise RequestError("there is not enough memory for these inputs. Pass a smaller batch.") from None

    def _feed(self, inputs: dict[str, Any]) -> Tensors:
        feed = {}
        sizes: dict[str, int] = {}
        for name, spec in self._manifest.inputs.items():
            feed[name] = _converted(name, inputs[name], np.dtype(spec.dtype))
            _check_shape(name, feed[name].shape, spec.shape, sizes)
        for name, axis in self._manifest.axes.items():
            if not axis.least <= sizes[name] <= (axis.most or sizes[name]):
                bounds = f"from {axis.least} to {axis.most}" if axis.most else f"{axis.least} or more"
                raise RequestError(f"the axis {name} is {sizes[name]}, and this module was exported for {bounds}.")
        return feed

    def _run(self, feed: Tensors) -> Tensors:
        try:
            outputs = self._graph.run(feed, list(self._manifest.outputs))
        except TwostrokeError as error:
            if lookup_in(str(error)):
                raise _out_of_range(str(error)) from None
            if "out of data bounds" in str(error):  # a single index, as in x[i], which ONNX reads as torch does
                detail = str(error).rpartition(": ")[2].rstrip(".")
                raise RequestError(f"an index is out of range ({detail}).") from None
            raise
        for name, bad_indices in outputs.items():
            if is_check(name) and bad_indices.any():
                raise _out_of_range(name)
        return {name: array for name, array in outputs.items() if not is_check(name)}


def _check_shape(name: str, shape: tuple[int, ...], axes: Sequence[int | str], sizes: dict[str, int]) -> None:
    """A named axis takes its size from the first input that has it, and `sizes` gains it."""
    for axis, size in zip(axes, shape, strict=False):
        if isinstance(axis, str):
            sizes.setdefault(axis, size)
    wanted = tuple(sizes.get(axis) if isinstance(axis, str) else axis for axis in axes)
    if shape != wanted:
        known = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else str(axis) for axis in axes)
        raise RequestError(f"{name} has the shape {list(shape)}, and this module takes [{known}].")


def _out_of_range(report: str) -> RequestError:
    return RequestError(f"an index is out of range for {lookup_in(report)}. Check the inputs that it comes from.")


def _converted(name: str, value: Any, dtype: np.dtype[Any]) -> np.ndarray:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        with np.errstate(invalid="ignore"):
            converted = np.asarray(array, dtype, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError(f"{name} is not an array of numbers: {error}.") from None
    is_numeric = array.dtype.kind in "biuf"
    if not is_numeric or (dtype.kind != "f" and not np.array_equal(array, converted)):
        raise RequestError(f"{name} is {array.dtype}, and its values do not fit this module's {dtype}.")
    return converted
