"""Runs a bundle beside its reference, and lets Polygraphy's comparator give the verdict."""

import os
from functools import partial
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
from twostroke.runtime.backends import backend_name, open_backend, serves_with_one_graph
from twostroke.runtime.batch import Limits

if TYPE_CHECKING:
    from twostroke.export.source import Source

FP32_TOLERANCE = 1e-4  # of a row's largest logit; docs/parity.md gives the reasons


def check(path: str | os.PathLike[str], against: "Source | None" = None, backend: str | None = None) -> Report:
    """Compares a bundle with the logits that it keeps from torch, or with those of the model `against`."""
    bundle = Bundle.open(path)
    backend = backend_name(bundle, backend)
    bundle.generation_config()  # a bundle that cannot be loaded does not pass
    intact = weights_digest(bundle.path) == bundle.manifest.weights_sha256
    if against is None:
        report = compare_with_reference(bundle, backend)
    else:
        name = str(against) if isinstance(against, str | os.PathLike) else type(against).__name__
        report = compare_with_reference(bundle, backend, _live_reference(bundle, against), name)
    return msgspec.structs.replace(report, weights_intact=intact, passed=report.passed and intact)


def compare_with_reference(
    bundle: Bundle, backend: str, reference: Reference | None = None, against: str = "the bundle's torch logits"
) -> Report:
    reference = reference or Reference.load(bundle.path / names.REFERENCE)
    cases, steps = reference.cases, plan_steps(reference.cases)
    limits = Limits(max_batch=len(cases), max_length=max(len(case.token_ids) for case in cases))
    runners = [ReferenceRunner(reference)]
    for both_graphs in (True, False) if serves_with_one_graph(bundle) else (True,):
        opener = partial(open_backend, bundle, backend, limits, both_graphs=both_graphs)
        runners.append(BackendRunner("both graphs" if both_graphs else "as served", opener, cases))

    tolerance = FP32_TOLERANCE + float(np.median(reference.torch_errors))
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
        rows=len(allowed),
        passed=not failed,
        backend=backend,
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
