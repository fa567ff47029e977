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
from twostroke.progress import Progress, cost_of_pass
from twostroke.runtime.placement import Placement
from twostroke.runtime.prompts import PromptReader, for_each


class CallingTrial:
    def __init__(self, placement: Placement, model: Any, prompts: Sequence[Any], progress: Progress) -> None:
        bundle, manifest = placement.bundle, placement.bundle.manifest
        self._placement = placement
        assert isinstance(manifest, StatelessManifest)
        self._encoding = manifest.encoding if isinstance(manifest, EncoderManifest) else None
        read = PromptReader(bundle, manifest.max_length) if isinstance(manifest, EncoderManifest) else None
        calls = Calls.load(bundle.file(names.REFERENCE))
        if model is not None:
            from twostroke.exporter.eager import record_calls
            from twostroke.exporter.source import TORCH_DTYPES

            own = []
            if prompts:
                if read is None or self._encoding is None:
                    raise TwostrokeError("a module takes no prompts. Give export_module check_inputs instead.")
                own = [pack([Tokens(ids, [0] * len(ids))], self._encoding) for ids in for_each(prompts, read)]
            calls = record_calls(model, TORCH_DTYPES[manifest.dtype], self._run_torch(), own or calls.inputs, progress)
            if calls.outputs[0].keys() != {name for name in manifest.outputs if not is_check(name)}:
                raise TwostrokeError("the model's outputs are not the bundle's, so it is not its source.")
        spec = placement.engines.spec if placement.engines else None
        fitting = []
        for index, feed in enumerate(calls.inputs):
            shapes = {name: array.shape for name, array in self._least_run(feed).items()}
            if not (spec and spec.misfit(manifest, shapes)):
                fitting.append(index)
        if not fitting:
            raise TwostrokeError("these engines are too small to be checked. Raise max_batch or max_length.")
        self._inputs = [calls.inputs[index] for index in fitting]
        self.expected, self.torch_errors = [calls.outputs[index] for index in fitting], calls.torch_errors
        self.costs = [cost_of_pass(max((each.size for each in feed.values()), default=0)) for feed in self._inputs]
        self.prompts: list[str] = []
        if read and read.codec:
            self.prompts = [read.codec.decode(list(each.ids)) for feed in self._inputs for each in unpack(feed)]

    def sides(self) -> dict[str, Side]:
        return {"as served": self._running}

    def is_logits(self, output: str) -> bool:
        return "logits" in output

    def diverging_tokens(self, pairs: Sequence[Pair]) -> list[DivergingToken]:
        return []

    def look_inside(self, load: Callable[[], Any], step: int, output: str) -> tuple[list[Observation], Tapped]:
        bundle, feed = self._placement.bundle, self._inputs[step]
        if self._encoding:  # torch runs one sequence at a time
            feed = _longest(feed, self._encoding)
        run = self._run_torch()
        return observe(load, lambda model: run(model, feed)), Tapped(bundle, names.MODEL, self._least_run(feed))

    def _least_run(self, feed: Tensors) -> Tensors:
        """What the graph itself must take to serve this call. A padded one may take its sequences one at a time."""
        manifest = self._placement.bundle.manifest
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
