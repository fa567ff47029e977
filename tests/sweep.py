"""Exports a tiny model of every causal type that transformers lists, and writes the table in docs/models.md.

A bundle that export published is judged again here, apart from export's own check: on other tokens, at the full length
that it claims, and through generation. Each result is saved as it comes, in build/sweep.json.

    python -m tests.sweep             every type, afresh
    python -m tests.sweep --resume    those with no saved result
    python -m tests.sweep TYPE ...    those types again

The table is written, and the targets are checked, whenever every type has a saved result.
"""

import argparse
import gc
import multiprocessing
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import twostroke
from tests.helpers import torch_logits
from tests.shortcuts import list_translations_once, tracing_once
from tests.tiny import VOCAB, tiny_model, tiny_multimodal
from twostroke.errors import summary
from twostroke.export import export_model
from twostroke.exporter.probe import probe_decoder
from twostroke.exporter.quiet import quiet
from twostroke.exporter.source import load_model
from twostroke.runtime.cores import usable_cores

ROOT = Path(__file__).parent.parent
MARK = "writes what follows. -->\n"  # ends the comment that stands before a page's table

VERDICTS = ("WRONG", "matched", "refused", "not tried")
FOOTNOTES = {
    "refused": ("†", "Its usual checkpoints are refused all the same. Only a decoder that was saved alone matches."),
    "encoder": ("‡", "Its usual checkpoints are [encoders](encoders.md), and do not generate."),
}


class Sweep(msgspec.Struct, frozen=True):
    """What differs between this sweep and that of the encoders."""

    kind: str  # of the types, in words
    types: list[str]
    judge: Callable  # gives a type's name and its Result
    usage: str
    docs: Path
    saved: Path
    least_matched: int
    most_not_tried: int


class Outcome(msgspec.Struct, frozen=True):
    verdict: str
    detail: str = ""
    batching: str = ""  # an encoder's


class Result(msgspec.Struct, frozen=True):
    cpu: Outcome
    tensorrt: Outcome | None = None  # only for a type that matched on the CPU, as is `usually`
    usually: str | None = None  # a key of FOOTNOTES
    transformers_version: str = transformers.__version__

    @property
    def is_wrong(self):
        return any(outcome and outcome.verdict == "WRONG" for outcome in (self.cpu, self.tensorrt))


def judge(model_type):
    with quiet(), tracing_once():
        try:
            model = tiny_model(model_type)
            torch_logits(model, list(range(3, 11)))
        except Exception as error:
            return model_type, Result(Outcome("not tried", summary(error)))
        model.generation_config = transformers.GenerationConfig()  # plain greedy decoding, with no end token
        cpu = judge_target(model, "cpu", compare)
        if cpu.verdict != "matched":
            return model_type, Result(cpu)
        return model_type, Result(cpu, judge_target(model, "tensorrt", compare), usual_checkpoint(model_type))


def judge_target(model, target, compare):
    """The tensorrt graphs run on onnxruntime, through the function bodies that define the plugins."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = export_model(model, Path(folder, "bundle"), target, dtype="fp32", tokenizer=False, progress=False)
            with twostroke.load(path, backend="onnxruntime", device="cpu", threads=1) as loaded:
                return compare(loaded, model)
        except twostroke.UnsupportedModelError as error:
            return Outcome("refused", summary(error))
        except Exception as error:  # whatever cannot be served must be refused by name
            return Outcome("WRONG", f"{type(error).__name__}: {summary(error)}")


def compare(loaded, model):
    return Outcome("matched" if matches(loaded, model) else "WRONG", loaded.bundle.manifest.max_length_reason or "")


def matches(loaded, model):
    tokens = np.random.default_rng(1).integers(3, VOCAB, min(loaded.max_length, 600)).tolist()
    expected = torch_logits(model, tokens)
    is_close = np.abs(loaded.forward(tokens) - expected).max() <= 1e-4 * np.abs(expected).max()

    prompt = tokens[:5]
    new = loaded.generate(prompt, max_new_tokens=min(24, loaded.max_length - 5)).token_ids
    scores = torch_logits(model, prompt + new[:-1])[4:]
    never_generated = loaded.bundle.manifest.refused_token
    if never_generated is not None:
        scores[:, never_generated] = -np.inf
    return is_close and new == scores.argmax(-1).tolist()


class _Chosen(BaseException):
    """Stops a load where the weights would be read. It holds the class that would read them."""


def usual_checkpoint(model_type):
    """What export makes of a checkpoint with the type's default config, unless that is a model that generates."""

    def stop(kind, *_, **__):
        raise _Chosen(kind)

    config = transformers.CONFIG_MAPPING[model_type]()
    no_weights = mock.patch.object(transformers.PreTrainedModel, "from_pretrained", classmethod(stop))
    try:
        with tempfile.TemporaryDirectory() as folder, no_weights:
            config.save_pretrained(folder)
            load_model(folder, "fp32")
    except twostroke.UnsupportedModelError:
        return "refused"
    except _Chosen as chosen:
        if not chosen.args[0].can_generate():
            return "encoder"
    if not getattr(config, "is_decoder", True):  # a tiny model's config says that it is
        try:
            probe_decoder(load_model(tiny_model(model_type, is_decoder=False), "fp32"))
        except twostroke.UnsupportedModelError:
            return "refused"
    return "refused" if is_refused_with_its_towers(model_type) else None


def is_refused_with_its_towers(model_type):
    """A multimodal checkpoint is saved whole, and under other names than those of its text model."""
    if model_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return False
    with tempfile.TemporaryDirectory() as folder:
        tiny_multimodal(model_type).save_pretrained(folder)
        try:
            probe_decoder(load_model(folder, "fp32"))
        except twostroke.TwostrokeError:
            return True
    return False


def feature(refusal):
    """A refusal without the names and figures that are particular to one type."""
    text = re.sub(r"^cannot export \S+: |\.$|\. (Only|Export|Keep|Generate|It cannot) .*| \(.*?\)+", "", refusal)
    text = re.sub(r" at \S+, line \d+|, and the \w+ target takes$", "", text)
    text = re.sub(r"^\S+ (?=is an encoder|has no head)", "it ", text)
    return re.sub(r"the experts in \S+", "its experts", text)


def cells(result):
    """The first two of its row in the table."""
    cpu = result.cpu
    first = cpu.verdict.capitalize()
    if cpu.batching:
        first += f" ({cpu.batching})"
    if cpu.detail and cpu.verdict != "not tried":
        first += f"{' up to a limit' * (cpu.verdict == 'matched')}: {feature(cpu.detail)}"
    if result.tensorrt is None:
        return first, ""
    if result.tensorrt.verdict == "refused":
        return first, f"Refused: {feature(result.tensorrt.detail)}"
    return first, result.tensorrt.verdict.capitalize()


def table(sweep, results):
    rows = defaultdict(list)
    for model_type, result in sorted(results.items()):
        mark = FOOTNOTES[result.usually][0] if result.usually else ""
        rows[VERDICTS.index(result.cpu.verdict), *cells(result)].append(model_type + mark)
    count = Counter(result.cpu.verdict for result in results.values())
    wrong = sum(result.is_wrong for result in results.values())
    on_both = sum(bool(result.tensorrt) and result.tensorrt.verdict == "matched" for result in results.values())
    lines = [
        f"Of the {len(results)} {sweep.kind} types in transformers {transformers.__version__}, "
        f"**{count['matched']} matched**, {count['refused']} were refused and {wrong} were wrong.",
        f"Not tried, because the tiny model does not run in torch on token ids alone: {count['not tried']}.",
        f"The `tensorrt` graphs of {on_both} matched too.",
        "",
        "| `cpu` | `tensorrt` | Types |",
        "|---|---|---|",
    ]
    for (_, cpu, tensorrt), types in sorted(rows.items(), key=lambda row: (row[0][0], -len(row[1]))):
        lines.append(f"| {cpu} | {tensorrt} | {', '.join(types)} |")
    for usually, (mark, note) in FOOTNOTES.items():
        if any(result.usually == usually for result in results.values()):
            lines += ["", f"{mark} {note}"]
    return "\n".join(lines) + "\n"


def missed_targets(sweep, results):
    count = Counter(result.cpu.verdict for result in results.values())
    missed = []
    if count["matched"] < sweep.least_matched:
        missed.append(f"{count['matched']} matched, and the target is at least {sweep.least_matched}")
    if count["not tried"] > sweep.most_not_tried:
        missed.append(f"{count['not tried']} were not tried, and the target is at most {sweep.most_not_tried}")
    return missed


def saved_results(sweep):
    if not sweep.saved.exists():
        return {}
    saved = msgspec.json.decode(sweep.saved.read_bytes(), type=dict[str, Result])
    return {name: result for name, result in saved.items() if result.transformers_version == transformers.__version__}


def save(sweep, results):
    sweep.saved.parent.mkdir(exist_ok=True)
    draft = sweep.saved.with_suffix(".part")
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    draft.replace(sweep.saved)


def judge_all(judge, model_types, jobs):
    """Yields each type and its result, as they come. The workers are forked, so that torch is imported once."""
    torch.set_num_threads(1)
    list_translations_once()
    gc.set_threshold(100_000)  # tracing makes millions of short-lived objects
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"))
    try:
        for judged in as_completed([pool.submit(run_in_worker, judge, each) for each in model_types]):
            yield judged.result()
    finally:
        pool.shutdown(cancel_futures=True)


def run_in_worker(judge, model_type):
    gc.collect()
    gc.freeze()  # every export collects garbage, and would go through all that has been imported so far
    return judge(model_type)


def main(sweep, arguments):
    parser = argparse.ArgumentParser(description=sweep.usage, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="processes (default: %(default)s)")
    options = parser.parse_args(arguments)
    if unknown := set(options.types) - set(sweep.types):
        parser.error(f"transformers has no {sweep.kind} type {', '.join(sorted(unknown))}")

    results = saved_results(sweep) if options.types or options.resume else {}
    chosen = options.types or [each for each in sweep.types if each not in results]
    for model_type, result in judge_all(sweep.judge, chosen, options.jobs):
        outcomes = [
            " ".join(filter(None, msgspec.structs.astuple(each))) for each in (result.cpu, result.tensorrt) if each
        ]
        print(model_type, *outcomes, f"usually: {result.usually}" if result.usually else "", sep="\t", flush=True)
        results[model_type] = result
        save(sweep, results)

    failures = [f"{model_type} is wrong" for model_type, result in results.items() if result.is_wrong]
    if set(results) == set(sweep.types):
        sweep.docs.write_text(sweep.docs.read_text().partition(MARK)[0] + MARK + "\n" + table(sweep, results))
        failures += missed_targets(sweep, results)
    return "\n".join(failures) or None


DECODERS = Sweep(
    kind="causal",
    types=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    judge=judge,
    usage=__doc__,
    docs=ROOT / "docs" / "models.md",
    saved=ROOT / "build" / "sweep.json",
    least_matched=145,
    most_not_tried=8,
)

if __name__ == "__main__":
    sys.exit(main(DECODERS, sys.argv[1:]))
