"""Runs a bundle beside its reference, and lets Polygraphy's comparator give the verdict."""

import os
from contextlib import closing
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from polygraphy.comparator import Comparator, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, weights_digest
from twostroke.bundle.reference import Reference, logit_scale
from twostroke.errors import TwostrokeError, needs_export_extra
from twostroke.parity.report import Divergence, Report, Row, measure
from twostroke.parity.runners import BackendRunner, ReferenceRunner, feed
from twostroke.parity.steps import compared_tokens, plan_steps, row_name
from twostroke.runtime.batch import Batch, Chunk, Limits
from twostroke.runtime.placement import Placement
from twostroke.runtime.sampling import Choice, candidates, constrain

if TYPE_CHECKING:
    from twostroke.export.source import Source

FP32_TOLERANCE = 1e-4  # of a row's largest logit; docs/parity.md gives the reasons
GPU_MARGIN = 3  # times torch's own worst error in the bundle's dtype


def check_placement(placement: Placement, against: "Source | None") -> Report:
    bundle = placement.bundle
    bundle.generation_config()  # a bundle that cannot be loaded does not pass
    intact = weights_digest(bundle.path) == bundle.manifest.weights_sha256
    if against is None:
        report = compare_with_reference(placement)
    else:
        name = str(against) if isinstance(against, str | os.PathLike) else type(against).__name__
        report = compare_with_reference(placement, _live_reference(bundle, against), name)
    return msgspec.structs.replace(report, weights_intact=intact, passed=report.passed and intact)


def check_token_choice(placement: Placement) -> None:
    """A backend that chooses tokens where its logits are must choose among the host's candidates."""
    batch = Batch.pack([Chunk([0], 0, [0], [0])])
    with closing(placement.open(Limits(max_batch=1, max_length=1))) as backend:
        logits = backend.forward(batch)[0].copy()
        history = [int(logits.argmax())]
        for choice in (
            Choice(history),
            Choice(history, repetition_penalty=9.0, banned=[1]),
            *(Choice(history, seed, temperature=2.0, top_k=40, top_p=0.6, min_p=0.01) for seed in range(4)),
        ):
            constrain(scores := logits.copy(), choice)
            warps = (choice.temperature, choice.top_k, choice.top_p + 0.01, choice.min_p / 2)  # a margin for rounding
            if (
                backend.choose(batch, [choice])[0]
                not in candidates(scores, *(warps if choice.temperature else (1, 1, 1, 0)))[0]
            ):
                raise TwostrokeError(f"{placement.name} chooses other tokens than the host does, so it is not used.")


def compare_with_reference(
    placement: Placement, reference: Reference | None = None, against: str = "the bundle's torch logits"
) -> Report:
    reference = reference or Reference.load(placement.bundle.path / names.REFERENCE)
    cases = reference.cases
    limits = Limits(max_batch=len(cases), max_length=max(len(case.token_ids) for case in cases))
    if placement.engines:
        spec = placement.engines.spec
        limits = Limits(min(limits.max_batch, spec.max_batch), min(limits.max_length, spec.max_length))
    steps = plan_steps(cases, limits)
    runners = [ReferenceRunner(reference)]
    runners += [BackendRunner(name, way, cases, limits) for name, way in placement.ways_to_open(limits).items()]

    errors = reference.torch_errors
    tolerance = FP32_TOLERANCE + float(GPU_MARGIN * errors.max() if placement.gpu else np.median(errors))
    allowed = {
        row_name(index, token): tolerance * float(scale)
        for index, (case, logits) in enumerate(zip(cases, reference.logits, strict=True))
        for token, scale in zip(case.logit_indices, logit_scale(logits), strict=True)
    }
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        results = Comparator.run(runners, data_loader=[feed(step) for step in steps])
        (accuracy,) = Comparator.compare_accuracy(
            results,
            comparisons=[(index, 0) for index in range(1, len(runners))],
            compare_func=SimpleCompareFunc(atol=allowed, rtol=0, infinities_compare_equal=True),
        )
    failed = [step for _, run in accuracy.items() for step, verdicts in enumerate(run) if not all(verdicts.values())]

    (_, expected), *runs = results
    rows = [
        Row(step, span.case, token, expected[step][name], found[step][name])
        for _, found in runs
        for step, spans in enumerate(steps)
        for span in spans
        for token in compared_tokens(cases[span.case], span)
        if (name := row_name(span.case, token))
    ]
    return Report(
        **msgspec.structs.asdict(measure(rows, tolerance)),
        rows=len(rows) // len(runs),
        passed=not failed,
        backend=placement.name,
        against=against,
        steps=len(steps),
        tolerance=tolerance,
        weights_intact=True,
        first_divergence=Divergence(min(failed)) if failed else None,
    )


def _live_reference(bundle: Bundle, source: "Source") -> Reference:
    with needs_export_extra():
        from twostroke.export.eager import record_reference
        from twostroke.export.length import stated_length
        from twostroke.export.source import load_model, quiet, readable_tokens
    manifest = bundle.manifest
    with quiet():
        model = load_model(source, manifest.dtype)
        if readable_tokens(model) >= manifest.vocab_size:
            if (length := stated_length(model).tokens) < manifest.max_length:
                raise TwostrokeError(f"the model holds {length:,} tokens and the bundle more, so it is not its source.")
            reference = record_reference(model, Reference.load(bundle.path / names.REFERENCE).cases)
            if reference.logits[0].shape[1] == manifest.vocab_size:
                return reference
    raise TwostrokeError(
        f"the model's vocabulary is not the bundle's {manifest.vocab_size:,}, so it is not its source."
    )
