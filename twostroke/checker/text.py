"""Compares a bundle's token ids and text with those that it keeps from transformers, and with a live tokenizer's."""

from collections.abc import Sequence
from typing import Any

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, DecoderManifest, TransformerManifest, read_json
from twostroke.checker.report import TextReport
from twostroke.text.cases import TextCase, differences
from twostroke.text.chat import ChatEncoder
from twostroke.text.codec import Codec


def compare_text(bundle: Bundle, against: Any = None, prompts: Sequence[object] = ()) -> TextReport:
    codec = Codec.of(bundle)
    if codec is None:
        return TextReport()
    manifest = bundle.manifest_as(TransformerManifest)
    chat = ChatEncoder.of(manifest, codec)
    cases: list[TextCase] = []
    references = []
    found = []
    if names.TEXT_CASES in manifest.files:
        cases += read_json(bundle.file(names.TEXT_CASES), list[TextCase], bundle.path / names.TEXT_CASES)
        references.append("the recorded ones")
    if against is not None and not manifest.text.replaces_sources:
        from twostroke.exporter.quiet import quiet
        from twostroke.exporter.text_cases import record_cases
        from twostroke.exporter.tokenizer_source import source_tokenizer

        with quiet():
            original = source_tokenizer(against)
            if original is not None:
                texts = [prompt for prompt in prompts if isinstance(prompt, str)]
                cases += record_cases(original, codec, chat if isinstance(manifest, DecoderManifest) else None, texts)
                references.append("those of the model's tokenizer")
                if original.get_vocab() != codec.tokenizer.get_vocab():
                    found.append("the tokenizer has another vocabulary")
    found += differences(cases, codec, chat)
    return TextReport(" and ".join(references), len(cases), found)
