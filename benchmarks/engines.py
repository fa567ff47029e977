"""Each engine under test, at its best settings, behind one call: prompts and a count in, new token ids out."""

import subprocess
import sys
from pathlib import Path

import numpy as np

THREADS = 2
STORE = Path("build/bench")  # converted models, kept between runs


class NotRunError(Exception):
    """The engine cannot run this model here."""


def converted(engine, model, command):
    """Converts in a process of its own, so that the converter's memory is not counted as the engine's."""
    out = STORE / f"{model.split('/')[-1]}-{engine}"
    if not out.exists():
        partial = out.with_name(f"{out.name}.partial")
        run = subprocess.run([sys.executable, "-m", *command(str(partial))], capture_output=True, text=True)
        if run.returncode:
            raise NotRunError(run.stderr.strip().splitlines()[-1])
        partial.rename(out)
    return out


def bundle_of(model):
    return converted("twostroke", model, lambda out: ["twostroke", "export", model, "-o", out, "--target", "cpu"])


def twostroke(model):
    import twostroke

    loaded = twostroke.load(bundle_of(model), threads=THREADS, prefix_reuse=False)

    def generate(prompts, count, beams=1):
        results = loaded.generate(prompts, max_new_tokens=count, min_new_tokens=count, num_beams=beams)
        return [each.token_ids for each in results]

    return generate


def transformers(model):
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    @torch.inference_mode()
    def generate(prompts, count, beams=1):
        ids, options = torch.tensor(prompts), {"max_new_tokens": count, "min_new_tokens": count, "num_beams": beams}
        output = loaded.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return output[:, ids.shape[1] :].tolist()

    return generate


def ctranslate2(model):
    import json

    import ctranslate2

    converter = ["ctranslate2.converters.transformers", "--model", model, "--quantization", "float32", "--force"]
    folder = converted("ctranslate2", model, lambda out: [*converter, "--output_dir", out])
    loaded = ctranslate2.Generator(str(folder), compute_type="float32", intra_threads=THREADS)
    vocabulary = json.loads((folder / "vocabulary.json").read_text())

    def generate(prompts, count, beams=1):
        pieces = [[vocabulary[token] for token in prompt] for prompt in prompts]
        results = loaded.generate_batch(
            pieces, max_length=count, min_length=count, beam_size=beams, include_prompt_in_result=False
        )
        return [each.sequences_ids[0] for each in results]

    return generate


def onnxruntime_genai(model):
    import json

    import onnxruntime_genai as genai

    builder = ["onnxruntime_genai.models.builder", "-m", model, "-p", "fp32", "-e", "cpu", "-c", str(STORE / "cache")]
    extras = ["--extra_options", "hf_token=false", "hf_remote=false", "prune_lm_head=true"]
    config = genai.Config(str(converted("genai", model, lambda out: [*builder, "-o", out, *extras])))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    loaded = genai.Model(config)

    def generate(prompts, count):
        length = len(prompts[0]) + count
        parameters = genai.GeneratorParams(loaded)
        parameters.set_search_options(max_length=length, min_length=length, batch_size=len(prompts), do_sample=False)
        generator = genai.Generator(loaded, parameters)
        generator.append_tokens(np.array(prompts, np.int32))
        while not generator.is_done():
            generator.generate_next_token()
        return [generator.get_sequence(row)[-count:].tolist() for row in range(len(prompts))]

    return generate


ENGINES = {
    "twostroke": twostroke,
    "CTranslate2": ctranslate2,
    "onnxruntime-genai": onnxruntime_genai,
    "transformers": transformers,
}
