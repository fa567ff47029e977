"""Fills a folder with everything that a bundle holds, but for its manifest."""

import threading
from importlib.metadata import version
from pathlib import Path

from transformers import PreTrainedModel

from twostroke.bundle import names
from twostroke.bundle.manifest import FORMAT, FORMAT_VERSION, DType, Manifest, Target, write_json
from twostroke.errors import UnsupportedModelError
from twostroke.export.cases import choose_cases
from twostroke.export.eager import record_reference
from twostroke.export.graphs import OPSETS, write_graphs
from twostroke.export.lowering.paged_attention import HEAD_SIZES, PAGE_SIZE
from twostroke.export.probe import probe
from twostroke.export.source import Source, load_model, narrow_dtype, quiet
from twostroke.export.text_files import TextModel, generation_defaults, load_text_model
from twostroke.export.trace import trace
from twostroke.progress import Progress

_ONE_AT_A_TIME = threading.Lock()  # transformers' registries and torch's tracer are global


def write_bundle(
    source: Source, tokenizer: object, target: Target, dtype: DType | None, folder: Path, progress: Progress
) -> Manifest:
    with _ONE_AT_A_TIME, quiet():
        progress("loading the model")
        dtype = dtype or ("fp32" if target == "cpu" else narrow_dtype(source))
        model = load_model(source, dtype, progress)
        write_json(folder / names.GENERATION_CONFIG, generation_defaults(source, model))
        if text := load_text_model(source, model, tokenizer):
            text.tokenizer.save(str(folder / names.TOKENIZER), pretty=False)
        else:
            progress("found no tokenizer, so the bundle will take token ids only")
        try:
            return _write_model(model, text, target, dtype, folder, progress)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(
                f"cannot export {model.config.model_type}: {error}. docs/models.md lists what is supported."
            ) from error


def _write_model(
    model: PreTrainedModel, text: TextModel | None, target: Target, dtype: DType, folder: Path, progress: Progress
) -> Manifest:
    anatomy = probe(model)
    if target == "tensorrt" and (odd := {layer.head_size for layer in anatomy.layers} - set(HEAD_SIZES)):
        raise UnsupportedModelError(f"its head size is {min(odd)}, and the tensorrt target takes {HEAD_SIZES}")
    if anatomy.length.reason:
        progress(f"the bundle will hold {anatomy.length.tokens:,} tokens: {anatomy.length.reason}")
    progress("recording torch's logits")
    cases = choose_cases(anatomy.vocab_size, anatomy.length.tokens, anatomy.layers, text.tokenizer if text else None)
    record_reference(model, cases).save(folder / names.REFERENCE)
    traced = trace(model, anatomy, OPSETS[target], progress)
    progress(f"writing the graphs for {target}, in {dtype}")
    digest = write_graphs(traced, anatomy, target, folder)
    return Manifest(
        format=FORMAT,
        format_version=FORMAT_VERSION,
        # The generation defaults are left out: their owner may edit them.
        files={f.name: f.stat().st_size for f in sorted(folder.iterdir()) if f.name != names.GENERATION_CONFIG},
        task="generation",
        model_type=model.config.model_type,
        target=target,
        dtype=dtype,
        vocab_size=anatomy.vocab_size,
        max_length=anatomy.length.tokens,
        max_length_reason=anatomy.length.reason,
        page_size=PAGE_SIZE if target == "tensorrt" else None,
        layers=anatomy.layers,
        weights_sha256=digest,
        chat_templates=text.chat_templates if text else {},
        special_tokens=text.special_tokens if text else {},
        versions={package: version(package) for package in ("twostroke", "torch", "transformers")},
    )
