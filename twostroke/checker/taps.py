"""Finds the torch module at which a graph first goes wrong.

Tapping a graph undoes its fusions, so this only explains a verdict, and never gives one. Export has merged and reshaped
tensors, so a torch tensor counts as right if any tensor of the graph holds the same numbers.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import Bundle
from twostroke.bundle.reference import Tensors, relative_error
from twostroke.host_memory import release_memory
from twostroke.runtime.backends.onnxruntime.session import failure, open_tapped


@dataclass(eq=False)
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
                start = 0
                for module, width in json.loads(metadata.get("columns", "[]")):  # a product that stands for several
                    part = value[..., start : start + width]
                    self._by_size[part.size].append((module, part.ravel()))
                    start += width

    def error(self, tensor: NDArray[np.float32] | None, module: str = "") -> float | None:
        """Of the closest tensor. None if no node of the module gives one of this size, as when export has fused it."""
        if tensor is None or not tensor.size:
            return None
        peers = self._by_size.get(tensor.size, [])
        prefix = f"{module}." if module else ""
        if not any(f"{owner}.".startswith(prefix) for owner, _ in peers):
            return None
        flat = tensor.ravel()
        # A few hundred numbers rank the peers. The stride is odd, so that it does not keep to one column.
        stride = 2 * (tensor.size // 512) + 1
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
        tensor = first_tensor(value)
        if tensor is None or not tensor.is_floating_point():
            return None
        if tokens in tensor.shape[:-1]:
            earlier_axes = (slice(None),) * tensor.shape.index(tokens)
            tensor = tensor[(*earlier_axes, kept)]
        return np.asarray(tensor).astype(np.float32)

    def enter(path: str, _module: object, arguments: object, named: object) -> None:
        call = Observation(path, array(arguments or named))
        stack[-1].inside.append(call)
        stack.append(call)

    def leave(_module: object, _given: object, gave: object) -> None:
        stack.pop().gave = array(gave)

    stack = [Observation("")]
    with computing_in_fp32(model) as twin:
        for path, module in (twin.model if isinstance(twin, Named) else twin).named_modules():
            if path:
                module.register_forward_pre_hook(partial(enter, path), with_kwargs=True)
                module.register_forward_hook(leave)
        run(twin)
    return stack[0].inside


def explain(
    calls: list[Observation], tapped: Tapped, threshold: float
) -> tuple[int | None, str | None, dict[str, float]]:
    """The first wrong module's block and path, and the error after each block."""
    blocks = _blocks(calls) or calls
    repeats = Counter(block.path for block in blocks)
    errors = {}
    for index, block in enumerate(blocks):
        label = f"{block.path} ({index})" if repeats[block.path] > 1 else block.path
        error = tapped.error(block.gave)
        if error is not None:
            errors[label] = error

    wrong = _wrong_calls(calls, tapped, threshold)
    layer = None
    for index, block in enumerate(blocks):
        number = block.path.rpartition(".")[2]
        if block in wrong and number.isdecimal():
            # A block that is called several times, as ALBERT's is, goes by the call.
            layer = index if repeats[block.path] > 1 else int(number)
    return layer, wrong[-1].path if wrong else None, errors


def _wrong_calls(calls: list[Observation], tapped: Tapped, threshold: float) -> list[Observation]:
    """The first of the calls that is wrong, then the first inside that one, and so on."""

    def is_wrong(call: Observation) -> bool:
        error = tapped.error(call.gave, call.path)
        return any(map(is_wrong, call.inside)) if error is None else error > threshold

    wrong: list[Observation] = []
    while True:
        call = next(filter(is_wrong, calls), None)
        if call is None:
            return wrong
        if wrong and not call.inside and (tapped.error(call.given) or 0) > threshold:
            return wrong  # its input is wrong already, and came from its parent's own code
        wrong.append(call)
        calls = call.inside


def _blocks(calls: list[Observation]) -> list[Observation]:
    """The outermost calls of a list's members."""
    blocks = []
    for call in calls:
        is_member = re.search(r"(^|\.)\d+$", call.path)
        blocks += [call] if is_member else _blocks(call.inside)
    return blocks
