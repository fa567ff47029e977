"""twostroke-generate on shipped kernels: its decode rate beside Python's, and its start beside llama.cpp's.

Run `make cpp` first. The arguments choose among: start, decode.
"""

import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import twostroke
from benchmarks.engines import THREADS, lengths
from benchmarks.harness import MODELS, print_table, prompts, spread
from benchmarks.llama_cpp_files import FOLDER, gguf_of, source
from benchmarks.store import STORE, bundle_of

PROGRAM = "build/cpp/twostroke-generate"
PROMPT = "The quick brown fox jumps over the lazy dog, and then"
START_ROUNDS = 41
DECODE_ROUNDS = 5
PROMPT_TOKENS = 4
NEW_TOKENS = 64

# For each model, its name, and llama.cpp's type for each of our precisions. The first is the checkpoint's.
FILES = {
    MODELS[0]: ("GPT-2", {"fp32": "F32", "int8": "Q8_0", "int4": "Q4_0"}),
    MODELS[1]: ("SmolLM2-135M", {"fp32": "BF16", "int8": "Q8_0", "int4": "Q4_0"}),
}


def our_command(bundle):
    engines = twostroke.build(bundle, STORE / f"{bundle.name}-kernels")
    return [PROGRAM, bundle, "--engines", engines, "--threads", str(THREADS), "--no-do-sample"]


def llama_simple():
    """llama.cpp's own smallest program, on the library that llama-cpp-python compiled for this machine.

    It starts sooner than llama-cli: it has no warm-up, and its context is only as long as the run.
    """
    program = FOLDER / "llama-simple"
    if not program.exists():
        root = source()
        libraries = Path(find_spec("llama_cpp").origin).with_name("lib")
        headers = [f"-I{root / folder}" for folder in ("include", "ggml/include")]
        linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", "-lggml-base"]
        subprocess.run(
            ["c++", "-O2", *headers, root / "examples/simple/simple.cpp", *linking, "-o", program], check=True
        )
    return program


def first_token_ms(command):
    """From starting the process until it has printed more than the prompt."""
    settings = os.environ | {"OMP_THREAD_LIMIT": str(THREADS)}  # llama-simple has no flag for it
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=settings) as process:
        text = process.stdout.read(len(PROMPT) + 1)
        elapsed = time.perf_counter() - start
        process.stdout.read()
    assert process.returncode == 0, command
    assert text[:-1].decode() == PROMPT, text
    return 1e3 * elapsed


def compare_starts(command, gguf):
    ours = [*command, "--max-new-tokens", "1", PROMPT]
    theirs = [llama_simple(), "-m", gguf, "-n", "1", PROMPT]
    # The first round brings the files into memory, and has their digests and the kernels' verdict remembered.
    _, *rounds = [(first_token_ms(ours), first_token_ms(theirs)) for _ in range(1 + START_ROUNDS)]
    return side_by_side(rounds)


def in_cpp(command, batch, count):
    """The seconds that generating takes, by the program's own report, and the tokens."""
    limits = ["--min-new-tokens", str(count), "--max-new-tokens", str(count)]
    texts = [" ".join(map(str, prompt)) for prompt in batch]
    run = subprocess.run([*command, *limits, "--json", "--token-ids", *texts], capture_output=True, check=True)
    rate = float(re.search(rb"([\d.]+) tokens/s", run.stderr)[1])
    return len(batch) * count / rate, [row["token_ids"] for row in json.loads(run.stdout)]


def in_python(model, batch, count):
    start = time.perf_counter()
    results = model.generate(batch, do_sample=False, **lengths(count))
    return time.perf_counter() - start, [result.token_ids for result in results]


def decode_rate(generate, batch):
    """Tokens a second after the first, and the tokens."""
    prefill, _ = generate(batch, 1)
    whole, tokens = generate(batch, 1 + NEW_TOKENS)
    return len(batch) * NEW_TOKENS / (whole - prefill), tokens


def compare_decoding(command, model, size):
    batch = prompts(size, PROMPT_TOKENS)
    rounds = []
    for _ in range(DECODE_ROUNDS):
        ours, our_tokens = decode_rate(partial(in_cpp, command), batch)
        pythons, python_tokens = decode_rate(partial(in_python, model), batch)
        assert our_tokens == python_tokens
        rounds.append((ours, pythons))
    return side_by_side(rounds)


def side_by_side(rounds):
    ours, theirs = np.transpose(rounds)
    return spread(ours, 0), spread(theirs, 0), spread(ours / theirs, 2)


def main(parts):
    starts = []
    decodes = []
    for hub_id, (name, types) in FILES.items():
        for precision, weights in types.items():
            bundle = bundle_of(hub_id, precision)
            command = our_command(bundle)
            if "start" in parts:
                gguf = gguf_of(hub_id, types["fp32"], weights)
                starts.append((name, f"{precision}, {weights}", *compare_starts(command, gguf)))
            if "decode" in parts:
                with twostroke.load(bundle, threads=THREADS, prefix_reuse=False) as model:
                    decodes += [(name, precision, size, *compare_decoding(command, model, size)) for size in (1, 8)]
    if starts:
        print_table(("Model", "Weights", "First token, ms", "llama.cpp", "Ratio (at most 1.3)"), starts)
    if decodes:
        print_table(("Model", "Weights", "Batch", "Tokens/s", "From Python", "Ratio (at least 1)"), decodes)


if __name__ == "__main__":
    main(sys.argv[1:] or ("start", "decode"))
