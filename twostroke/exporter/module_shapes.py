"""Which axes of a module's inputs may vary, within what bounds, and inputs that try them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, combinations, product
from typing import Any

import numpy as np
import sympy
import torch

from twostroke.bundle.manifest import Axis
from twostroke.bundle.reference import Tensors
from twostroke.errors import TwostrokeError, UnsupportedModelError
from twostroke.exporter.trace import users_line

StatedAxes = Mapping[str, Sequence[int] | Mapping[int, str]]
_SEARCHED = 1024  # every size up to this is tried against the trace's assumptions, as are those beside their constants
_LARGEST_TRIAL = 2**26  # elements
KEEP_SIZES_FREE = "Keep sizes out of Python: x.shape[0] for len(x), and tensor operations for a loop"


def widened_examples(example: Tensors, stated: StatedAxes | None) -> Iterator[Tensors]:
    """Examples to trace at, the best first. torch takes an axis of size 1 to be fixed, so those that may vary grow."""
    for name, axes in (stated or {}).items():
        if (
            name not in example
            or not isinstance(axes, Iterable)
            or not all(isinstance(axis, int) and 0 <= axis < example[name].ndim for axis in axes)
        ):
            raise TwostrokeError(f"dynamic_axes has {name}: {axes}, and the inputs have no such tensor or axis.")

    def grown(name: str, shape: tuple[int, ...]) -> list[int]:
        varying = [0] if stated is None else stated.get(name, ())
        return [2 if size == 1 and axis in varying else size for axis, size in enumerate(shape)]

    shapes = {name: grown(name, array.shape) for name, array in example.items()}
    yield {
        name: np.ascontiguousarray(np.broadcast_to(example[name], shape)).reshape(shape)
        for name, shape in shapes.items()
    }
    yield example


def trace_hints(example: Tensors, stated: StatedAxes | None) -> Any:
    """torch.export's `dynamic_shapes`, for a `forward` that takes *inputs."""
    hints = []
    for name, array in example.items():
        varying = range(array.ndim) if stated is None else stated.get(name, ())
        hints.append(dict.fromkeys(varying, torch.export.Dim.AUTO))
    return (tuple(hints),)


def resampled(example: Tensors, shapes: Mapping[str, Sequence[int]]) -> Tensors:
    """Other values in other shapes, of the kind that the example has."""
    random = np.random.default_rng([size for shape in shapes.values() for size in shape])
    result = {}
    for name, array in example.items():
        values = np.unique(array)
        shape = shapes[name]
        if array.dtype.kind == "f" and len(values) > 2:
            new = random.choice(values, shape) + 0.1 * array.std() * random.standard_normal(shape)
        elif len(values) == 1 and shape and (array.dtype == bool or "mask" in name) and values[0] in (0, 1):
            # A mask that hides nothing in the example. It hides the end of each row but the first.
            kept = random.integers(1, shape[-1] + 1, (*shape[:-1], 1))
            kept.flat[0] = shape[-1]
            new = (np.arange(shape[-1]) < kept) == values[0]
        elif len(values) == 1:  # a placeholder, such as zeros, at which a wrong weight would not show
            new = (
                random.standard_normal(shape)
                if array.dtype.kind == "f"
                else random.integers(max(values[0], 1) + 1, size=shape)
            )
        else:
            new = random.choice(values, shape)
        if _may_be_offsets(array):  # on offsets that fall, EmbeddingBag returns memory that it never wrote
            new = np.sort(new)
            new[0] = 0
        result[name] = np.asarray(new).astype(array.dtype)
    return result


def _may_be_offsets(array: np.ndarray) -> bool:
    is_integer_vector = array.dtype.kind == "i" and array.ndim == 1 and array.size > 0
    return is_integer_vector and array[0] == 0 and bool((np.diff(array) >= 0).all())


class Shapes:
    def __init__(self, program: torch.export.ExportedProgram, example: Tensors, stated: StatedAxes | None) -> None:
        self._example = example
        placeholders = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
        inputs = [placeholders[name] for name in program.graph_signature.user_inputs]
        environment = inputs[0].fake_mode.shape_env
        self._guards = []
        for guard in environment.guards:
            place = _place_of(guard)
            if place:
                self._guards.append((guard.expr, place))
        self._replacements = dict(environment.replacements)
        self._environment = environment
        self._traced_guards = len(environment.guards)

        self._symbols: dict[str, sympy.Symbol] = {}
        self.axes: dict[str, Axis] = {}
        self.by_input: dict[str, list[int | str]] = {name: [] for name in example}
        for name, traced in zip(example, inputs, strict=True):
            wanted = (stated or {}).get(name, ())
            for index, size in enumerate(traced.shape):
                symbol = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
                if symbol.is_Symbol:
                    label = wanted[index] if isinstance(wanted, Mapping) else f"{name}_{index}"
                    self.by_input[name].append(self._axis(symbol, label, example[name].shape[index], program))
                elif not symbol.is_Integer:
                    raise UnsupportedModelError(
                        f"axis {index} of {name} is a function of others. Fix it, with dynamic_axes"
                    )
                elif index in wanted:
                    raise UnsupportedModelError(
                        f"it fixes axis {index} of {name} at {symbol}{self._where_fixed(int(symbol))}. "
                        f"{KEEP_SIZES_FREE}"
                    )
                else:
                    self.by_input[name].append(int(symbol))

    def __str__(self) -> str:
        return ", ".join(f"{name} [{', '.join(map(str, shape))}]" for name, shape in self.by_input.items())

    def at(self, sizes: Mapping[str, int]) -> dict[str, list[int]]:
        """The inputs' shapes, with the axes that are not given as in the example."""
        sizes = {name: axis.example for name, axis in self.axes.items()} | dict(sizes)
        return {name: [sizes[x] if isinstance(x, str) else x for x in shape] for name, shape in self.by_input.items()}

    def trials(self) -> list[dict[str, int]]:
        """The example's sizes, larger ones, all at their least, and each alone at either."""
        larger = {name: min(2 * axis.example + 1, axis.most or 2**62) for name, axis in self.axes.items()}
        least = {name: axis.least for name, axis in self.axes.items()}
        trials = [{}, larger, least] if self.axes else [{}]
        if len(self.axes) > 1:
            trials += [{name: sizes[name]} for sizes in (least, larger) for name in self.axes]
            trials += [larger | {name: least[name]} for name in self.axes]
        return trials

    def conversion_trials(self) -> list[dict[str, int]]:
        """Converting to ONNX may assume more of the sizes than the trace did. These break each such assumption."""
        trials = []
        for guard in self._environment.guards[self._traced_guards :]:
            assumption = guard.expr.xreplace(self._replacements)
            if not assumption.free_symbols <= set(self._symbols.values()):
                continue
            sizes = self._counterexample(assumption, 2, self._is_within_bounds)
            if sizes and sizes not in trials and not self._is_too_large(sizes):
                trials.append(sizes)
        return trials

    def frozen_branches(
        self, counts: Callable[[dict[str, int]], bool] | None = None
    ) -> Iterator[tuple[dict[str, int], str]]:
        """The trace notes what the module asked of each size. These are sizes with another answer, and the place."""
        for guard, place in self._guards:
            # Libraries branch on size 1 to save work, and the trials cover that.
            sizes = self._counterexample(guard.xreplace(self._replacements), 2 if "-packages" in place else 1, counts)
            if sizes is not None:
                yield sizes, place

    def check_no_branch_was_frozen(self, runs: Callable[[Tensors], bool]) -> None:
        """If torch fails at such sizes, the module was only checking its inputs."""
        for sizes, place in self.frozen_branches():
            if self._is_too_large(sizes) or runs(resampled(self._example, self.at(sizes))):
                when = " and ".join(f"{label} is {size}" for label, size in sizes.items())
                raise UnsupportedModelError(
                    f"it takes another path when {when}, at {place}, and a graph holds only one. "
                    "Use torch.where, or fix that axis by leaving it out of dynamic_axes"
                )

    def fixed_by_the_trace(self, runs: Callable[[Tensors], bool]) -> Iterator[str]:
        """Describes each fixed axis at which torch takes another size: alone, or with all that are fixed alike."""
        fixed = [
            (name, axis, size)
            for name, shape in self.by_input.items()
            for axis, size in enumerate(shape)
            if isinstance(size, int) and size > 1
        ]
        for name, axis, size in fixed:
            same_size = [each for each in fixed if each[2] == size]
            same_place = [each for each in same_size if each[1] == axis]
            for group in dict.fromkeys([((name, axis, size),), tuple(same_place), tuple(same_size)]):
                shapes = self.at({})
                for other, other_axis, _ in group:
                    shapes[other][other_axis] = 2 * size
                if runs(resampled(self._example, shapes)):
                    yield f"axis {axis} of {name} is fixed at {size}{self._where_fixed(size)}"
                    break

    def _is_too_large(self, sizes: Mapping[str, int]) -> bool:
        return bool(max(np.prod(shape, dtype=float) for shape in self.at(sizes).values()) > _LARGEST_TRIAL)

    def _is_within_bounds(self, sizes: Mapping[str, int]) -> bool:
        return all(self.axes[label].least <= size <= (self.axes[label].most or size) for label, size in sizes.items())

    def _counterexample(
        self, guard: sympy.Basic, least: int, counts: Callable[[dict[str, int]], bool] | None = None
    ) -> dict[str, int] | None:
        """Sizes at which the guard is false: along each axis, beside its constants, then on a grid of two axes."""
        labels = [label for label, symbol in self._symbols.items() if symbol in guard.free_symbols]
        beside = sorted({int(n) + step for n in guard.atoms(sympy.Integer) for step in (-1, 0, 1) if n > _SEARCHED})
        alone = ({label: size} for label in labels for size in (*range(least, _SEARCHED), *beside))
        grid = product(range(least, 65), repeat=2)
        together = (dict(zip(pair, sizes, strict=True)) for sizes in grid for pair in combinations(labels, 2))
        for sizes in filter(counts, chain(alone, together)):
            values = {self._symbols[each]: sympy.Integer(sizes.get(each, self.axes[each].example)) for each in labels}
            with suppress(ZeroDivisionError):  # an earlier guard rules these sizes out
                if not guard.xreplace(values):
                    return sizes
        return None

    def _axis(self, symbol: sympy.Symbol, label: str, example: int, program: torch.export.ExportedProgram) -> str:
        """The symbol's label: the one that it already has, or else this one."""
        for name, known in self._symbols.items():
            if known == symbol:
                return name
        if label in self._symbols:
            label += "_"
        bounds = program.range_constraints[symbol]
        least = int(bounds.lower) if bounds.lower > 2 else 1  # torch takes every size to be at least 2
        most = int(bounds.upper) if bounds.upper < 2**31 else None
        self._symbols[label] = symbol
        self.axes[label] = Axis(least, most, example)
        return label

    def _where_fixed(self, size: int) -> str:
        places = [place for guard, place in self._guards if guard.is_Equality and size in guard.args]
        return f", at {places[0]}" if places else ""


def _place_of(guard: Any) -> str | None:
    """None for what torch's own operators assume."""
    frame = guard.sloc.framework_loc
    return users_line([(frame.filename, frame.lineno)]) if hasattr(frame, "filename") else None
