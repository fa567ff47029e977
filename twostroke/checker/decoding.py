"""A decoder's trial: teacher forcing through the reference's sequences. Each row of logits is one output."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from twostroke.bundle import names
from twostroke.bundle.manifest import DecoderManifest
from twostroke.bundle.reference import Case, Reference, Tensors
from twostroke.checker.figures import Pair
from twostroke.checker.lanes import Feed, Lanes
from twostroke.checker.plan import Span, plan_steps, row_name, trial_limits
from twostroke.checker.report import DivergingToken
from twostroke.checker.runners import Side
from twostroke.checker.taps import Observation, Tapped, observe
from twostroke.errors import TwostrokeError
from twostroke.progress import Progress, cost_of_pass
from twostroke.runtime.batch import Backend, Batch, Chunk
from twostroke.runtime.placement import Placement
from twostroke.runtime.prompts import PromptReader, for_each

_FORCED = 16  # of a caller's prompt, this many tokens are decode steps
_CONTEXT = 12  # tokens that the report shows before a diverging one


class DecodingTrial:
    def __init__(self, placement: Placement, model: Any, prompts: Sequence[Any], progress: Progress) -> None:
        bundle = placement.bundle
        self._placement = placement
        self._manifest = bundle.manifest_as(DecoderManifest)
        self._read = PromptReader(bundle, self._manifest.max_length)
        reference = Reference.load(bundle.file(names.REFERENCE))
        if model is not None:
            from twostroke.exporter.eager import record_reference

            own_cases = list(map(_case, for_each(prompts, self._read)))
            reference = record_reference(model, own_cases or reference.cases, progress)
            if reference.logits[0].shape[1] != self._manifest.vocab_size:
                raise TwostrokeError("the model's vocabulary is not the bundle's, so it is not its source.")
        self._cases = reference.cases
        self.torch_errors = reference.torch_errors
        self._limits = trial_limits(self._cases, placement.engines.spec.limits if placement.engines else None)
        self._steps = plan_steps(self._cases, self._limits)
        self.costs = [cost_of_pass(sum(span.stop - span.start for span in step)) for step in self._steps]
        self._rows = {
            row_name(i, token): (i, int(token)) for i, case in enumerate(self._cases) for token in case.logit_indices
        }
        logits = dict(zip(self._rows, (row for each in reference.logits for row in each), strict=True))
        self.expected = [{name: logits[name] for span in step for name in self._compared(span)} for step in self._steps]
        self.prompts = [self._text(case.token_ids) for case in self._cases]

    def sides(self) -> dict[str, Side]:
        return {name: partial(self._running, way) for name, way in self._placement.ways_to_open(self._limits).items()}

    def full_name(self, step: int, output: str) -> str:
        """The same however the trial is cut into steps."""
        return output

    def is_logits(self, output: str) -> bool:
        return True

    def diverging_tokens(self, pairs: Sequence[Pair]) -> list[DivergingToken]:
        found = {}
        for pair in pairs:
            expected_token = pair.expected.argmax()
            found_token = pair.found.argmax()
            if found_token != expected_token:
                case, token = self._rows[pair.output]
                context = self._cases[case].token_ids[: token + 1][-_CONTEXT:]
                found[pair.output] = DivergingToken(
                    pair.step, self._text(context), self._text([expected_token]), self._text([found_token])
                )
        return sorted(found.values(), key=lambda each: each.step)

    def look_inside(self, load: Callable[[], Any], step: int, output: str) -> tuple[list[Observation], Tapped]:
        """Both sides' tensors for that output's sequence alone, in the graph that the step ran."""
        from twostroke.exporter.eager import run_case

        index, _ = self._rows[output]
        case = self._cases[index]
        (span,) = (each for each in self._steps[step] if each.case == index)
        every_row = np.arange(span.stop, dtype=np.int32)
        whole = Case(case.token_ids[: span.stop], case.position_ids[: span.stop], 0, every_row)
        observations = observe(load, partial(run_case, case=whole), span.stop, slice(span.start, None))
        cache, pages = _empty_cache(self._manifest, span.stop)
        decodes = all(each.stop - each.start == 1 and self._compared(each) for each in self._steps[step])
        ran = names.DECODE if decodes else names.PREFILL
        for start, stop, file in (0, span.start, names.PREFILL), (span.start, span.stop, ran):
            if stop > start:
                chunk = Chunk(case.token_ids[start:stop].tolist(), start, range(pages), range(stop - start))
                chunk = chunk._replace(write_slot=int(start > 0))
                batch = replace(Batch.pack([chunk]), position_ids=case.position_ids[start:stop])
                tapped = Tapped(self._placement.bundle, file, batch.inputs() | cache)
                cache = {tensor.input: tapped.values[tensor.output] for tensor in self._manifest.state}
        return observations, tapped

    @contextmanager
    def _running(self, open_backend: Callable[[], Backend]) -> Iterator[Callable[[int], Tensors]]:
        with closing(open_backend()) as backend:
            yield partial(self._run, Lanes(backend, self._limits))

    def _run(self, lanes: Lanes, step: int) -> Tensors:
        feeds = {}
        for span in self._steps[step]:
            case = self._cases[span.case]
            tokens = slice(span.start, span.stop)
            wanted = [self._rows[name][1] - span.start for name in self._compared(span)]
            feed = Feed(case.token_ids[tokens].tolist(), case.position_ids[tokens], span.start, wanted)
            feeds[span.case % self._limits.max_batch] = feed
        return dict(zip(self.expected[step], lanes.run(feeds).copy(), strict=True))

    def _compared(self, span: Span) -> list[str]:
        return [
            row_name(span.case, token)
            for token in self._cases[span.case].logit_indices
            if span.start <= token < span.stop
        ]

    def _text(self, token_ids: Any) -> str:
        tokenizer = self._read.tokenizer
        ids = list(map(int, token_ids))
        return tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else " ".join(map(str, ids))


def _empty_cache(manifest: DecoderManifest, tokens: int) -> tuple[Tensors, int]:
    """The graphs' state inputs for one sequence, and how many pages they have."""
    page_size = manifest.page_size
    pages = math.ceil(tokens / page_size) if page_size else 1
    slots = 2 if page_size else 1  # a dense graph takes the sequence's own row
    cache = {}
    for tensor in manifest.state:
        if tensor.kind == "slot":
            shape = tensor.slot_shape(slots)
        elif page_size:
            shape = tensor.paged_shape(pages, page_size)
        else:
            shape = tensor.dense_shape(pages, tokens)
        cache[tensor.input] = np.zeros(shape, np.float32)
    return cache, pages


def _case(token_ids: list[int]) -> Case:
    length = len(token_ids)
    prompt = max(length - _FORCED, (length + 1) // 2)
    rows = np.union1d(np.linspace(0, prompt - 1, 16).astype(int), np.arange(prompt - 1, length))
    return Case(np.array(token_ids, np.int32), np.arange(length, dtype=np.int32), prompt, rows.astype(np.int32))
