"""An encoder's or a module's trial: each of the reference's calls is one step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from twostroke.bundle import names
from twostroke.bundle.index_checks import is_check
from twostroke.bundle.manifest import EncoderManifest, Encoding, StatelessManifest
from twostroke.bundle.packing import Tokens, is_padded, pack, pad, unpack
from twostroke.bundle.reference import Calls, Tensors
from twostroke.checker.figures import Pair
from twostroke.checker.report import DivergingToken
from twostroke.checker.runners import Side
from twostroke.checker.taps import Observation, Tapped, observe
from twostroke.errors import TwostrokeError
from twostroke.progress import Progress, cost_of_call
from twostroke.runtime.placement import Placement
from twostroke.runtime.prompts import PromptReader, for_each


class CallingTrial:
    def __init__(self, placement: Placement, model: Any, prompts: Sequence[Any], progress: Progress) -> None:
        bundle = placement.bundle
        manifest = bundle.manifest
        assert isinstance(manifest, StatelessManifest)
        self._placement = placement
        self._manifest = manifest
        self._encoding = manifest.encoding if isinstance(manifest, EncoderManifest) else None
        self._read = PromptReader(bundle, manifest.max_length) if isinstance(manifest, EncoderManifest) else None
        calls = Calls.load(bundle.file(names.REFERENCE))
        if model is not None:
            calls = self._record(model, self._feeds_of(prompts) or calls.inputs, progress)
        fitting = [index for index, feed in enumerate(calls.inputs) if self._fits_the_engines(feed)]
        if not fitting:
            raise TwostrokeError("these engines are too small to be checked. Raise max_batch or max_length.")
        self._calls = fitting
        self._inputs = [calls.inputs[index] for index in fitting]
        self.expected = [calls.outputs[index] for index in fitting]
        self.torch_errors = calls.torch_errors
        self.costs = [cost_of_call(feed) for feed in self._inputs]
        self.prompts: list[str] = []
        if self._read and self._read.codec:
            codec = self._read.codec
            self.prompts = [codec.decode(list(each.ids)) for feed in self._inputs for each in unpack(feed)]

    def sides(self) -> dict[str, Side]:
        return {"as served": self._running}

    def full_name(self, step: int, output: str) -> str:
        """The same whichever calls the engines leave out."""
        return f"call {self._calls[step]}, {output}"

    def is_logits(self, output: str) -> bool:
        return "logits" in output

    def diverging_tokens(self, pairs: Sequence[Pair]) -> list[DivergingToken]:
        return []

    def look_inside(self, load: Callable[[], Any], step: int, output: str) -> tuple[list[Observation], Tapped]:
        feed = self._inputs[step]
        if self._encoding:  # torch runs one sequence at a time
            feed = _longest(feed, self._encoding)
        run = self._run_torch()
        observations = observe(load, lambda model: run(model, feed))
        return observations, Tapped(self._placement.bundle, names.MODEL, self._least_run(feed))

    def _feeds_of(self, prompts: Sequence[Any]) -> list[Tensors]:
        if not prompts:
            return []
        if self._read is None or self._encoding is None:
            raise TwostrokeError("a module takes no prompts. Give export_module check_inputs instead.")
        return [pack([Tokens(ids, [0] * len(ids))], self._encoding) for ids in for_each(prompts, self._read)]

    def _record(self, model: Any, inputs: list[Tensors], progress: Progress) -> Calls:
        from twostroke.exporter.eager import record_calls
        from twostroke.exporter.source import TORCH_DTYPES

        calls = record_calls(model, TORCH_DTYPES[self._manifest.dtype], self._run_torch(), inputs, progress)
        if calls.outputs[0].keys() != {name for name in self._manifest.outputs if not is_check(name)}:
            raise TwostrokeError("the model's outputs are not the bundle's, so it is not its source.")
        return calls

    def _fits_the_engines(self, feed: Tensors) -> bool:
        engines = self._placement.engines
        shapes = {name: array.shape for name, array in self._least_run(feed).items()}
        return engines is None or not engines.spec.misfit(self._manifest, shapes)

    def _least_run(self, feed: Tensors) -> Tensors:
        """What the graph itself must take to serve this call. A padded one may take its sequences one at a time."""
        manifest = self._manifest
        if isinstance(manifest, EncoderManifest) and is_padded(manifest):
            return pad(_longest(feed, manifest.encoding), manifest.inputs, range(1))
        return feed

    def _run_torch(self) -> Callable[[Any, Tensors], Tensors]:
        from twostroke.exporter.encoder_outputs import run_unpacked
        from twostroke.exporter.module import run_named

        return run_unpacked if self._encoding else run_named

    @contextmanager
    def _running(self) -> Iterator[Callable[[int], Tensors]]:
        with closing(self._placement.open_graph()) as graph:
            yield lambda step: graph.run(self._inputs[step], list(self.expected[step]))


def _longest(feed: Tensors, encoding: Encoding) -> Tensors:
    return pack([max(unpack(feed), key=lambda each: len(each.ids))], encoding)
