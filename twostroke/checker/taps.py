"""Finds the torch module at which a graph first goes wrong.

Tapping a graph undoes its fusions, so this only explains a verdict, and never gives one. Export has merged and reshaped
tensors, so a torch tensor counts as right if any tensor of the graph holds the same numbers.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import Bundle
from twostroke.bundle.reference import Tensors, relative_error
from twostroke.host_memory import release_memory
from twostroke.runtime.backends.onnxruntime.session import failure, open_tapped


@dataclass
class Observation:
    """One call of a torch module."""

    path: str
    given: NDArray[np.float32] | None = None
    gave: NDArray[np.float32] | None = None
    inside: list["Observation"] = field(default_factory=list)  # in the order in which they ran


class Tapped:
    """Every tensor of one run of a graph, on the CPU."""

    def __init__(self, bundle: Bundle, file: str, feed: Tensors) -> None:
        session, origins = open_tapped(bundle, file)
        try:
            values = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
        except Exception as error:
            raise failure(error) from error
        self.values: Tensors = {each.name: value for each, value in zip(session.get_outputs(), values, strict=True)}
        self._by_size: dict[int, list[tuple[str, NDArray[Any]]]] = defaultdict(list)
        for name, value in (feed | self.values).items():
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                metadata = origins.get(name, {})
                self._by_size[value.size].append((metadata.get("module", ""), value.ravel()))
                for module, width in json.loads(metadata.get("columns", "[]")):  # a product that stands for several
                    part, value = value[..., :width], value[..., width:]
                    self._by_size[part.size].append((module, part.ravel()))

    def error(self, tensor: NDArray[np.float32] | None, module: str = "") -> float | None:
        """Of the closest tensor. None if no node of the module gives one of this size, as when export has fused it."""
        peers = self._by_size.get(tensor.size, []) if tensor is not None and tensor.size else []
        prefix = f"{module}." if module else ""
        if tensor is None or not any(f"{owner}.".startswith(prefix) for owner, _ in peers):
            return None
        flat, stride = tensor.ravel(), 2 * (tensor.size // 512) + 1
        closest = sorted(peers, key=lambda peer: relative_error(peer[1][::stride], flat[::stride]))[:4]
        return min(relative_error(values, flat) for _, values in closest)


def observe(
    load: Callable[[], Any], run: Callable[[Any], object], tokens: int = 0, kept: slice = slice(None)
) -> list[Observation]:
    """The calls that the model's children get. Of tensors with an axis of `tokens`, only those `kept` are."""
    observations = _observe(load(), run, tokens, kept)
    release_memory()  # the model's, before a graph's weights take its place
    return observations


def _observe(model: Any, run: Callable[[Any], object], tokens: int, kept: slice) -> list[Observation]:
    from twostroke.exporter.eager import computing_in_fp32, first_tensor
    from twostroke.exporter.module import Named

    def array(value: object) -> NDArray[np.float32] | None:
        if (tensor := first_tensor(value)) is None or not tensor.is_floating_point():
            return None
        axes = [axis for axis, size in enumerate(tensor.shape[:-1]) if size == tokens]
        return np.asarray(tensor[(slice(None),) * axes[0] + (kept,)] if axes else tensor).astype(np.float32)

    def enter(path: str, given: object) -> None:
        stack[-1].inside.append(call := Observation(path, array(given)))
        stack.append(call)

    def leave(_module: object, _given: object, gave: object) -> None:
        stack.pop().gave = array(gave)

    stack = [Observation("")]
    with computing_in_fp32(model) as twin:
        for path, module in (twin.model if isinstance(twin, Named) else twin).named_modules():
            if path:
                module.register_forward_pre_hook(lambda _, a, k, path=path: enter(path, a or k), with_kwargs=True)
                module.register_forward_hook(leave)
        run(twin)
    return stack[0].inside


def explain(
    calls: list[Observation], tapped: Tapped, threshold: float
) -> tuple[int | None, str | None, dict[str, float]]:
    """The first wrong module's block and path, and the error after each block."""
    blocks = _blocks(calls)
    repeats, layer, path = Counter(block.path for block in blocks), None, None
    labels = [f"{b.path} ({i})" if repeats[b.path] > 1 else b.path for i, b in enumerate(blocks)]
    errors = {
        label: error for label, b in zip(labels, blocks, strict=True) if (error := tapped.error(b.gave)) is not None
    }

    def is_wrong(call: Observation) -> bool:
        error = tapped.error(call.gave, call.path)
        return any(map(is_wrong, call.inside)) if error is None else error > threshold

    while call := next(filter(is_wrong, calls), None):
        if path is not None and not call.inside and (tapped.error(call.given) or 0) > threshold:
            break  # its input is wrong already, and came from its parent's own code
        path, calls = call.path, call.inside
        if index := [i for i, block in enumerate(blocks) if block is call]:
            number, layer = path.rpartition(".")[2], None
            if number.isdecimal():  # a block that is called several times, as ALBERT's is, goes by the call
                layer = index[0] if repeats[path] > 1 else int(number)
    return layer, path, errors


def _blocks(calls: list[Observation]) -> list[Observation]:
    """The outermost calls of a list's members, or if there are none, the calls themselves."""

    def numbered(within: list[Observation]) -> list[Observation]:
        return [
            b for call in within for b in ([call] if re.search(r"(^|\.)\d+$", call.path) else numbered(call.inside))
        ]

    return numbered(calls) or calls
