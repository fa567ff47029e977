"""Runs a bundle beside torch, and lets Polygraphy's comparator give the verdict."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from polygraphy.comparator import Comparator, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from twostroke.bundle.manifest import DecoderManifest, EncoderManifest, Manifest, ModuleManifest
from twostroke.checker.calling import CallingTrial
from twostroke.checker.decoding import DecodingTrial
from twostroke.checker.figures import MASK_TOLERANCE, Element, Pair, allowance, measure
from twostroke.checker.report import Divergence, Report
from twostroke.checker.runners import StepRunner, feed
from twostroke.checker.taps import explain
from twostroke.checker.tolerances import tolerances
from twostroke.errors import TwostrokeError, needs_extra, summary
from twostroke.host_memory import release_memory
from twostroke.progress import SILENT, Progress
from twostroke.runtime.placement import Placement

_LISTED = 20


class Comparison:
    """With the outputs that the bundle keeps from torch, or with those of the live model `against`."""

    def __init__(
        self, placement: Placement, against: Any = None, prompts: Sequence[Any] = (), progress: Progress = SILENT
    ) -> None:
        manifest = placement.bundle.manifest
        if prompts and against is None:
            raise TwostrokeError("prompts of your own need the model to run them. Name it with --against.")
        self._placement = placement
        self._source = against
        rounds_its_own_way = placement.gpu is not None
        self._against = "the bundle's torch outputs"
        kind = DecodingTrial if isinstance(manifest, DecoderManifest) else CallingTrial
        if against is None:
            self._trial = kind(placement, None, (), progress)
        else:
            self._against = type(against).__name__ if callable(against) else str(against)
            model = live_model(manifest, against)
            rounds_its_own_way |= _rounds_a_merge(manifest, model)
            try:
                self._trial = kind(placement, model, prompts, progress)
            except (IndexError, RuntimeError, TypeError) as error:
                raise TwostrokeError(
                    f"the model fails on the bundle's inputs ({summary(error)}). Is it the bundle's source, with the "
                    "same vocabulary and length?"
                ) from error
            del model
            release_memory()  # the model and the bundle are never in memory together
        self._tolerances = tolerances(
            self._trial.torch_errors, manifest.quantization, rounds_its_own_way, has_own_prompts=bool(prompts)
        )
        expected = self._trial.expected
        sides = self._trial.sides()
        costs = self._trial.costs
        stage = progress.stage("checking the bundle against torch", len(sides) * sum(costs))
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL), stage as advance:
            runners = [StepRunner("torch", lambda: nullcontext(expected.__getitem__))]
            runners += [StepRunner(name, side, lambda step: advance(costs[step])) for name, side in sides.items()]
            self._results = Comparator.run(runners, data_loader=list(map(feed, range(len(expected)))))

    def save(self, file: Path) -> None:
        """Both sides' tensors, for `polygraphy run --load-outputs` and `RunResults.load`."""
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
            file.write_text(self._results.to_json())

    def error_by_output(self) -> dict[str, float]:
        """The largest relative error of each, by its full name."""
        _, worst = measure(self._pairs())
        return {self._trial.full_name(each.step, each.output): each.rel_error for each in _worst_of_each_output(worst)}

    def report(self) -> Report:
        trial = self._trial
        pairs = self._pairs()
        figures, worst = measure(pairs)
        failures = self._failures()
        worst = _worst_of_each_output(worst)
        mismatches = [each for each in worst if (each.step, each.output) in failures]
        mean_tolerance = self._tolerances.mean
        is_off_on_average = mean_tolerance is not None and figures.mean_rel_error > mean_tolerance
        if is_off_on_average and figures.worst and not failures:
            failures = [(figures.worst.step, figures.worst.output)]
        first_output = (0, next(iter(trial.expected[0])))
        step, output = min(failures, key=lambda each: each[0], default=first_output)
        divergence = Divergence(step)
        by_layer: dict[str, float] = {}
        if self._source is not None:
            load = partial(live_model, self._placement.bundle.manifest, self._source)
            observations, tapped = trial.look_inside(load, step, output)
            # A fault may be small beside a hidden state's scale, which a few huge features set.
            layer, module, by_layer = explain(observations, tapped, self._tolerance(step, output) / 4)
            divergence = Divergence(step, layer, module)
        by_step = [0.0] * len(trial.expected)
        for element in worst:
            by_step[element.step] = max(by_step[element.step], element.rel_error)
        return Report(
            **{**msgspec.structs.asdict(figures), "passed": figures.passed and not failures},
            backend=self._placement.name,
            against=self._against,
            outputs=sum(map(len, trial.expected)),
            steps=len(trial.expected),
            least_tolerance=min(pair.tolerance for pair in pairs),
            mean_tolerance=mean_tolerance,
            first_divergence=divergence if failures else None,
            error_by_step=by_step,
            error_by_layer=by_layer,
            worst_mismatch=mismatches[0] if mismatches else None,
            worst_elements=worst[:_LISTED],
            diverging_tokens=trial.diverging_tokens(pairs)[:_LISTED],
            prompts=trial.prompts,
        )

    def _tolerance(self, step: int, output: str) -> float:
        return self._tolerances.of(self._trial.full_name(step, output))

    def _pairs(self) -> list[Pair]:
        return [
            Pair(step, name, expected, found[step][name], self._tolerance(step, name), self._trial.is_logits(name))
            for _, found in list(self._results)[1:]
            for step, outputs in enumerate(self._trial.expected)
            for name, expected in outputs.items()
        ]

    def _failures(self) -> list[tuple[int, str]]:
        """The step and the name of each output that Polygraphy finds out of tolerance."""
        failures = []
        (_, torch_steps), *sides = self._results
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
            for step, expected in enumerate(torch_steps):
                allowed = {name: allowance(array, self._tolerance(step, name)) for name, array in expected.items()}
                if not allowed:
                    continue
                compare = SimpleCompareFunc(atol=allowed, rtol=MASK_TOLERANCE, infinities_compare_equal=True)
                for _, found in sides:
                    failures += [(step, name) for name, passed in compare(found[step], expected).items() if not passed]
        return failures


def _worst_of_each_output(elements: list[Element]) -> list[Element]:
    """Over all the ways in which the bundle was run. The largest error comes first."""
    worst: dict[tuple[int, str], Element] = {}
    for element in sorted(elements, key=lambda each: -each.rel_error):
        worst.setdefault((element.step, element.output), element)
    return list(worst.values())


def _rounds_a_merge(manifest: Manifest, model: Any) -> bool:
    """Whether the bundle's weights are rounded sums, of which the live model keeps the terms apart."""
    from twostroke.exporter.loading.merge import has_adapters

    return manifest.dtype != "fp32" and not isinstance(manifest, ModuleManifest) and has_adapters(model)


def live_model(manifest: Manifest, source: Any) -> Any:
    """The bundle's source as torch runs it, with any adapter unmerged."""
    with needs_extra("export"):
        import torch

        from twostroke.exporter.loading.compiled import uncompiled
        from twostroke.exporter.module import Named
        from twostroke.exporter.quiet import quiet
        from twostroke.exporter.source import TORCH_DTYPES, load_model
    if isinstance(manifest, ModuleManifest):
        if not isinstance(source, torch.nn.Module):
            raise TwostrokeError("a module is compared from Python: twostroke.parity.check(bundle, against=module).")
        return Named(uncompiled(source), list(manifest.inputs), TORCH_DTYPES[manifest.dtype])
    headless = isinstance(manifest, EncoderManifest) and not manifest.encoding.head
    with quiet():
        model = load_model(source, manifest.dtype, headless=headless, merged=False)
    if model.can_generate() != isinstance(manifest, DecoderManifest):
        raise TwostrokeError("only one of the model and the bundle generates, so it is not the bundle's source.")
    return model
