"""Writes the tests down, for cpp/src/onnxruntime/known_answers.cpp to replay on a host that has no Python."""

import zlib
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec
import numpy as np

from twostroke.cpu_kernels.build import source_digests
from twostroke.cpu_kernels.self_test.cases import ONNX_TYPES, Array, Case
from twostroke.cpu_kernels.self_test.harness import all_tests
from twostroke.user_cache import cached_bytes, fingerprint

Fields = dict[str, Any]


class Recording(NamedTuple):
    cases: bytes  # JSON, which gives the place of each model, weights file and tensor
    tensors: bytes  # all of those, as one zlib stream


def recorded() -> Recording:
    name = f"cpu-known-answers-{fingerprint(source_digests('**/*.py'))}"
    return msgspec.msgpack.decode(cached_bytes(name, lambda: msgspec.msgpack.encode(_record())), type=Recording)


def _record() -> Recording:
    data = _Data()
    cases = [{"test": name, **_described(case, data)} for name, make in all_tests() for case in make()]
    return Recording(msgspec.json.encode({"size": len(data.content), "cases": cases}), zlib.compress(data.content))


class _Data:
    """What equals an earlier item, or its start, is not stored again."""

    def __init__(self) -> None:
        self.content = bytearray()
        self._offsets: defaultdict[bytes, list[int]] = defaultdict(list)  # by an item's first bytes

    def add(self, item: bytes) -> Fields:
        candidates = self._offsets[item[:64]]
        offset = next((each for each in candidates if self.content.startswith(item, each)), None)
        if offset is None:
            offset = len(self.content)
            candidates.append(offset)
            self.content += item
        return {"offset": offset, "size": len(item)}

    def add_tensor(self, array: Array) -> Fields:
        return {"type": ONNX_TYPES[array.dtype.name], "shape": array.shape, "data": self.add(array.tobytes())}

    def add_answer(self, array: Array) -> Fields:
        """Rounding to fp32 takes less than a hundredth of any tolerance."""
        return self.add_tensor(array.astype(np.float32))


def _described(case: Case, data: _Data) -> Fields:
    # From the last step, since the rows of an earlier one are often the first of its rows.
    backwards = case.steps[::-1]
    arrays = {id(array): array for step in backwards for array in step.inputs}
    numbers = {identity: number for number, identity in enumerate(arrays)}
    steps: list[Fields] = [
        {"inputs": [numbers[id(array)] for array in step.inputs], "expected": data.add_answer(step.expected)}
        for step in backwards
    ]
    states = [
        {"input": steps[0]["inputs"][state.position], "rows": state.rows, "expected": data.add_answer(state.expected)}
        for state in case.states
    ]
    return {
        "model": data.add(case.model()),
        "weights": data.add(case.weights),
        "inputs": [data.add_tensor(array) for array in arrays.values()],
        "steps": steps[::-1],
        "states": states,
        "tolerance": case.tolerance,
        "is_relative": case.is_relative,
    }
