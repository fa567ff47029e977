"""Compares what `embed` and `predict` do after the graph with what torch does: pooling, its layers, the activation."""

from typing import Any

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, EncoderManifest
from twostroke.bundle.reference import AnswerCases, relative_error
from twostroke.checker.figures import FP32_TOLERANCE
from twostroke.runtime.answers import Answers


def compare_answers(bundle: Bundle, against: Any = None) -> str | None:
    """A clause, if they differ. With `against`, they are also compared with that model's own saved modules."""
    if names.ANSWER_CASES not in bundle.manifest.files:
        return None
    references = {"the recorded ones": AnswerCases.load(bundle.file(names.ANSWER_CASES))}
    if against is not None:
        from twostroke.exporter.sentence_answers import record_answers
        from twostroke.exporter.source import sentence_files_of

        files = sentence_files_of(against)
        manifest = bundle.manifest_as(EncoderManifest)
        if files.pooling is not None and manifest.encoding.pooling is not None:
            references["those of the model's modules"] = record_answers(manifest, files)
    answers = Answers(bundle)
    for name, cases in references.items():
        found = answers.of(cases.outputs, cases.unpooled.tolist())
        if found.shape != cases.answers.shape:
            return f"the answers after pooling have {found.shape[1]} numbers, and {name} have {cases.answers.shape[1]}"
        error = relative_error(found, cases.answers)
        if error > FP32_TOLERANCE:
            return f"the answers after pooling and activation are {error:.1e} from {name}"
    return None
