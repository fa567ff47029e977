"""Speed, quality, start-up and memory beside other engines. Usage: python -m benchmarks.peers [MODEL ...]"""

import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.engines import STORE, THREADS, CTranslate2, Genai, Transformers, Twostroke, bundle_of
from benchmarks.harness import MODELS, Worker, print_table, prompts, spread
from benchmarks.llama_cpp_engine import LlamaCpp
from benchmarks.transformers_onnx import TransformersOnnx

ENGINES = {
    "twostroke": Twostroke,
    "llama.cpp": LlamaCpp,
    "CTranslate2": CTranslate2,
    "onnxruntime-genai": Genai,
    "transformers' ONNX": TransformersOnnx,
    "transformers": Transformers,
}
ROUNDS = int(os.environ.get("ROUNDS", "3"))
# Batch, prompt, new tokens, and whether they are sampled.
WORK = [
    (1, 128, 64, False),
    (8, 128, 64, False),
    (1, 896, 12, False),
    (8, 896, 22, False),  # enough that the first rows still decode when the last prompt is in
    (1, 128, 12, True),
    (8, 128, 12, True),
]
CHART = Path("docs/benchmark.svg")


def measure(workers):
    """Milliseconds, by phase and work, then by engine; and the memory's bandwidth as each round starts."""
    from twostroke.bench import host_bandwidth  # not at the top, where every worker would import it

    times, bandwidths = defaultdict(lambda: defaultdict(list)), []
    for round_ in range(ROUNDS):
        time.sleep(0.1)  # the last engine's threads stop spinning
        bandwidths.append(host_bandwidth(THREADS))
        for batch, length, count, sample in WORK:
            for name, worker in workers.items():
                if name.startswith("transformers") and batch * length > 1024:
                    continue  # half a minute a run, and never close to the fastest
                if not round_:
                    worker.timed("generate", prompts(batch, 8), 2, sample=sample)
                prefill, decode, _ = worker.timed("timed", prompts(batch, length, round_), count, sample)[1]
                times["decode", f"{batch} × {length}{', top-p' * sample}"][name].append(decode)
                if not sample:
                    times["prefill", f"{batch} × {length}"][name].append(prefill)
    return dict(sorted(times.items(), key=lambda item: item[0][0])), np.array(bandwidths)


def ratio(times):
    """Our speed over the fastest peer's."""
    return min(np.median(each) for name, each in times.items() if name != "twostroke") / np.median(times["twostroke"])


def first_token_seconds(name, model, precision):
    """From the start of a process. The worker has run, so the files are in the page cache."""
    engine = ENGINES[name]
    code = f"from {engine.__module__} import {engine.__name__} as E; E({model!r}, {precision!r}).generate([[5] * 8], 1)"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"{code}; import os; os._exit(0)"], check=True, capture_output=True)
    return time.perf_counter() - start


def chart(ratios):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, 2, figsize=(9, 2.8), sharey=True, sharex=True, layout="constrained")
    for axis, phase in zip(axes, ("prefill", "decode"), strict=True):
        for row, values in enumerate(ratios[phase].values()):
            axis.plot(values, [row] * len(values), "o", color="#4a7fb5", alpha=0.7)
        axis.axvline(1, color="black", linewidth=1)
        axis.set(title=phase, xlabel="twostroke's speed over the fastest peer's")
        axis.set_yticks(range(len(ratios[phase])), ratios[phase])
    axes[0].invert_yaxis()
    pyplot.rcParams["svg.fonttype"] = "none"
    figure.savefig(CHART, metadata={"Date": None})


def main(models):
    from benchmarks.quality import read_texts
    from twostroke.checker.loss import text_losses

    rows, ratios, notes = [], defaultdict(lambda: defaultdict(list)), []
    for model in models:
        short = model.split("/")[-1].split("-")[0]
        text = read_texts(bundle_of(model))["mixed"]
        for precision in ("fp32", "int8", "int4"):
            started = {name: Worker(engine, model, precision) for name, engine in ENGINES.items()}
            workers = {name: worker for name, worker in started.items() if not worker.failure}
            notes += [
                f"{n} was not run on {short} in {precision}: {w.failure}" for n, w in started.items() if w.failure
            ]

            def row(what, cells, last="", label=f"{short} {precision}"):
                rows.append([label, what, *(cells.get(name, "not run") for name in ENGINES), last])
                print(*rows[-1], sep=" | ", file=sys.stderr)

            for worker in workers.values():
                worker.timed("generate", prompts(1, 128), 4)
            memory = {name: f"{worker.peak_mb():.0f}" for name, worker in workers.items()}
            times, bandwidths = measure(workers)
            for (phase, work), cells in times.items():
                ratios[phase][f"{short} {precision}"].append(ratio(cells))
                digits = int(phase == "decode")
                row(f"{phase} ms, {work}", {n: spread(x, digits) for n, x in cells.items()}, f"**{ratio(cells):.2f}**")
            if precision == "fp32":
                expected = workers["transformers"].timed("logits", text)[1]
                row("export s", {name: export_seconds(name, model) for name in workers})
            losses = {n: text_losses(text, w.timed("logits", text)[1], expected) for n, w in workers.items()}
            row("KL; perplexity ×", {name: f"{x.mean:.4f}; {x.perplexity_ratio:.3f}" for name, x in losses.items()})
            row("peak MB, 1 × 128", memory)
            for worker in started.values():
                worker.close()
            starts = np.array(
                [[first_token_seconds(name, model, precision) for name in workers] for _ in range(ROUNDS)]
            )
            row("start to first token s", {name: spread(each, 2) for name, each in zip(workers, starts.T, strict=True)})
            size = (bundle_of(model, precision) / "weights.bin").stat().st_size
            shares = 1e5 * size / bandwidths / times["decode", "1 × 128"]["twostroke"]
            blank = dict.fromkeys(ENGINES, "")
            row(f"decode, % of {np.median(bandwidths) / 1e9:.0f} GB/s", blank | {"twostroke": spread(shares, 0)})
    print_table(["Model", "Batch × prompt", *ENGINES, "× fastest peer"], rows)
    for phase, by_model in ratios.items():
        values = np.concatenate(list(by_model.values()))
        print(f"{phase}: geometric mean {np.exp(np.log(values).mean()):.2f}, least {values.min():.2f}")
    print(*notes, sep="\n")
    chart(ratios)


def export_seconds(name, model):
    """As recorded when the model was converted."""
    suffix = {"twostroke": "twostroke-fp32", "llama.cpp": "fp32.gguf", "CTranslate2": "ctranslate2-fp32"}
    suffix |= {"onnxruntime-genai": "genai-fp32", "transformers' ONNX": "transformers-onnx"}
    record = STORE / f"{model.split('/')[-1]}-{suffix.get(name)}.seconds"
    return record.read_text() if record.exists() else ""


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
