"""Proves that a bundle's answers are torch's. docs/parity.md gives the method."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from twostroke.bundle import names
from twostroke.bundle.integrity import changed_files, pinned
from twostroke.bundle.manifest import DecoderManifest, Manifest, ModuleManifest
from twostroke.checker.answers import compare_answers
from twostroke.checker.comparison import Comparison
from twostroke.checker.figures import Figures, compare
from twostroke.checker.page import render
from twostroke.checker.report import Report
from twostroke.checker.text import compare_text
from twostroke.deploy import PathLike, place
from twostroke.errors import TwostrokeError, needs_extra
from twostroke.runtime.prompts import Prompt
from twostroke.user_cache import sha256_of

__all__ = ["Figures", "Report", "assert_parity", "check", "compare"]


def check(
    path: PathLike,
    against: Any = None,
    backend: str | None = None,
    *,
    base: PathLike | None = None,
    prompts: Sequence[Prompt] = (),
    report: PathLike | None = None,
    save_outputs: PathLike | None = None,
    device: str | int | None = None,
    engines: PathLike | None = None,
) -> Report:
    """Compares a bundle with the outputs that it keeps from torch.

    Args:
        against: Anything that export takes, to run instead. A failure then names the module.
        base: The base model of a saved adapter, as for export.
        prompts: With `against`, compare on these in place of the bundle's own sequences.
        report: An HTML file to write.
        save_outputs: A JSON file to write both sides' tensors to, in Polygraphy's format.
    """
    prompts = [prompts] if isinstance(prompts, str) else prompts
    with pinned(path) as bundle:
        if isinstance(bundle.manifest, DecoderManifest):
            bundle.generation_config()  # a bundle that cannot be loaded does not pass
        placement, _ = place(bundle, backend, device, engines, None, None, checked=False)
        against = _recognised(against, base, bundle.manifest)
        comparison = Comparison(placement, against, prompts)
        result = comparison.report()
        text = compare_text(bundle, against, prompts)
        answers = compare_answers(bundle, against)
        changed = changed_files(bundle, sha256_of)
    result = msgspec.structs.replace(
        result,
        passed=result.passed and not changed and not text.differences and not answers,
        weights_intact=names.WEIGHTS not in changed,
        changed_files=tuple(changed),
        text=text,
        answers_difference=answers,
    )
    try:
        if report is not None:
            Path(report).expanduser().write_text(render(result), encoding="utf-8")
        if save_outputs is not None:
            comparison.save(Path(save_outputs).expanduser())
    except OSError as error:
        raise TwostrokeError(f"cannot write {error.filename}: {error.strerror}.\n{result}") from error
    return result


def _recognised(against: Any, base: PathLike | None, manifest: Manifest) -> Any:
    if against is None or isinstance(manifest, ModuleManifest):
        if base is not None:
            raise TwostrokeError("--base (base=) is for a saved PEFT adapter. Name that with --against.")
        return against
    with needs_extra("export"):
        from twostroke.exporter.quiet import quiet
        from twostroke.exporter.source import recognise
    with quiet():
        return recognise(against, base)


def assert_parity(*arguments: Any, **options: Any) -> Report:
    """As `check`, for a test: it raises AssertionError with the report."""
    __tracebackhide__ = True
    report = check(*arguments, **options)
    if not report.passed:
        raise AssertionError(str(report))
    return report
