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
        self._has_own_prompts = bool(prompts)
        self._rounds_a_merge = False
        self._against = "the bundle's torch outputs"
        kind = DecodingTrial if isinstance(manifest, DecoderManifest) else CallingTrial
        if against is None:
            self._trial = kind(placement, None, (), progress)
        else:
            self._against = type(against).__name__ if callable(against) else str(against)
            model = live_model(manifest, against)
            self._rounds_a_merge = _rounds_a_merge(manifest, model)
            try:
                self._trial = kind(placement, model, prompts, progress)
            except (IndexError, RuntimeError, TypeError) as error:
                raise TwostrokeError(
                    f"the model fails on the bundle's inputs ({summary(error)}). Is it the bundle's source, with the "
                    "same vocabulary and length?"
                ) from error
            del model
            release_memory()  # the model and the bundle are never in memory together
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

    def report(self) -> Report:
        trial = self._trial
        tolerance, mean_tolerance = tolerances(
            trial.torch_errors,
            self._placement.bundle.manifest.quantization,
            rounds_its_own_way=self._placement.gpu is not None or self._rounds_a_merge,
            has_own_prompts=self._has_own_prompts,
        )
        pairs = [
            Pair(step, name, expected, found[step][name], trial.is_logits(name))
            for _, found in list(self._results)[1:]
            for step, outputs in enumerate(trial.expected)
            for name, expected in outputs.items()
        ]
        figures, worst = measure(pairs, tolerance)
        failures = self._failures(tolerance)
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
            layer, module, by_layer = explain(observations, tapped, tolerance / 4)
            divergence = Divergence(step, layer, module)
        worst = _worst_of_each_output(worst)
        by_step = [0.0] * len(trial.expected)
        for element in worst:
            by_step[element.step] = max(by_step[element.step], element.rel_error)
        return Report(
            **{**msgspec.structs.asdict(figures), "passed": figures.passed and not failures},
            backend=self._placement.name,
            against=self._against,
            outputs=sum(map(len, trial.expected)),
            steps=len(trial.expected),
            mean_tolerance=mean_tolerance,
            first_divergence=divergence if failures else None,
            error_by_step=by_step,
            error_by_layer=by_layer,
            worst_elements=worst[:_LISTED],
            diverging_tokens=trial.diverging_tokens(pairs)[:_LISTED],
            prompts=trial.prompts,
        )

    def _failures(self, tolerance: float) -> list[tuple[int, str]]:
        """The step and the name of each output that Polygraphy finds out of tolerance."""

        def judge(found: Any, expected: Any) -> Any:
            allowed = {name: allowance(array, tolerance) for name, array in expected.items()}
            compare = SimpleCompareFunc(atol=allowed, rtol=MASK_TOLERANCE, infinities_compare_equal=True)
            return compare(found, expected) if allowed else {}

        with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
            comparisons = [(index, 0) for index in range(1, len(self._results))]
            (accuracy,) = Comparator.compare_accuracy(self._results, comparisons=comparisons, compare_func=judge)
        failures = []
        for _, steps in accuracy.items():
            for step, verdicts in enumerate(steps):
                failures += [(step, name) for name, passed in verdicts.items() if not passed]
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
