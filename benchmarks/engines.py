"""Each engine under test, at its best settings, behind one interface."""

import json
import sys
import time
from types import MappingProxyType

import numpy as np

from benchmarks.store import STORE, NotRunError, bundle_of, converted, downloaded

THREADS = 2
TOP_K = 50
TOP_P = 0.9


def lengths(count):
    """The options that make an answer exactly that long."""
    return {"max_new_tokens": count, "min_new_tokens": count}


def _search_options(count, sample, beams):
    """In transformers' words, which are ours too."""
    search = {"do_sample": True, "top_k": TOP_K, "top_p": TOP_P} if sample else {"num_beams": beams}
    return search | lengths(count)


class Engine:
    """`generate` gives each prompt's new token ids, and calls `tick` whenever every row has got one more."""

    precisions = ("fp32",)

    def __init__(self, model, precision="fp32", **settings):
        if precision not in self.precisions:
            raise NotRunError(f"it has no {precision}")
        self.load(self.convert(model, precision, **settings), precision, **settings)

    @staticmethod
    def convert(model, precision, **settings):
        """What `load` takes. It is made on first use, and kept."""
        return model

    def __call__(self, method, *arguments, **options):
        return getattr(self, method)(*arguments, **options)

    def timed(self, prompts, count, sample=False):
        """Milliseconds until every row has its first token, and for the median step after that; and the tokens."""
        ticks = [time.perf_counter()]
        tokens = self.generate(prompts, count, lambda: ticks.append(time.perf_counter()), sample=sample)
        assert np.shape(tokens) == (len(prompts), count), "it did other work than it was asked for"
        steps = 1e3 * np.diff(ticks)
        return steps[0], float(np.median(steps[1:])), tokens

    def logprobs(self, ids):
        """Of each token after the first."""
        logits = self.logits(ids[:-1]).astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        return logits[np.arange(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(axis=1))


class Twostroke(Engine):
    precisions = ("fp32", "int8", "int4")

    convert = staticmethod(bundle_of)

    def load(self, bundle, precision):
        import twostroke

        self.model = twostroke.load(bundle, threads=THREADS, prefix_reuse=False)

    def generate(self, prompts, count, tick=lambda: None, sample=False, beams=1):
        backend = self.model._engine.core.backend

        def run(batch, choices):
            outputs = type(backend).run(backend, batch, choices)
            if len(choices) == len(prompts):
                tick()
            return outputs

        backend.run = run
        return [each.token_ids for each in self.model.generate(prompts, **_search_options(count, sample, beams))]

    def logits(self, ids):
        return self.model.forward(ids)


class Transformers(Engine):
    precisions = ("fp32", "bf16")

    def load(self, model, precision):
        import torch
        from transformers import AutoModelForCausalLM, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        torch.set_num_threads(THREADS)
        torch.set_grad_enabled(False)
        self.torch = torch
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def generate(self, prompts, count, tick=lambda: None, sample=False, beams=1):
        def on_step(_, scores):
            tick()
            return scores

        ids = self.torch.tensor(prompts)
        options = _search_options(count, sample, beams) | {"logits_processor": [on_step]}
        with self.torch.inference_mode():
            return self.model.generate(ids, attention_mask=self.torch.ones_like(ids), **options)[:, -count:].tolist()

    def logits(self, ids):
        return self.model(self.torch.tensor([ids])).logits[0].float().numpy()


class CTranslate2(Engine):
    kinds = MappingProxyType({"fp32": "float32", "int8": "int8"})
    precisions = tuple(kinds)

    @staticmethod
    def convert(model, precision):
        kind = CTranslate2.kinds[precision]
        converter = ["ctranslate2.converters.transformers", "--model", model, "--quantization", kind, "--force"]
        return converted(f"ctranslate2-{precision}", model, lambda out: [*converter, "--output_dir", out])

    def load(self, folder, precision):
        sys.modules.setdefault("torch", None)  # which it imports only for its converters
        sys.modules.setdefault("transformers", None)
        import ctranslate2

        self.model = ctranslate2.Generator(str(folder), compute_type=self.kinds[precision], intra_threads=THREADS)
        self.vocabulary = json.loads((folder / "vocabulary.json").read_text())

    def generate(self, prompts, count, tick=lambda: None, sample=False, beams=1):
        def on_token(step):
            if step.batch_id == len(prompts) - 1:
                tick()
            return False  # go on

        pieces = [[self.vocabulary[token] for token in prompt] for prompt in prompts]
        options = {"sampling_topk": TOP_K, "sampling_topp": TOP_P} if sample else {"beam_size": beams}
        if beams == 1:
            options["callback"] = on_token
        results = self.model.generate_batch(
            pieces, max_length=count, min_length=count, include_prompt_in_result=False, **options
        )
        return [each.sequences_ids[0] for each in results]

    def logits(self, ids):
        return np.array(self.model.forward_batch([ids]))[0]


class Genai(Engine):
    precisions = ("fp32", "int8", "int4")

    @staticmethod
    def convert(model, precision):
        builder = ["onnxruntime_genai.models.builder", "-p", precision, "-e", "cpu", "-c", str(STORE / "cache")]
        extras = ["--extra_options", "hf_token=false", "hf_remote=false", "prune_lm_head=true"]
        if precision != "fp32":
            extras.append("accuracy_level=4")

        def command(out):
            return [*builder, "-i", downloaded(model), "-o", out, *extras]

        return converted(f"genai-{precision}", model, command)

    def load(self, folder, precision):
        import onnxruntime_genai as genai

        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
        self.genai = genai
        self.model = genai.Model(config)

    def start(self, length, batch, **options):
        parameters = self.genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=length, min_length=length, batch_size=batch, **options)
        return self.genai.Generator(self.model, parameters)

    def generate(self, prompts, count, tick=lambda: None, sample=False):
        options = {"top_k": TOP_K, "top_p": TOP_P, "temperature": 1.0} if sample else {}
        generator = self.start(len(prompts[0]) + count, len(prompts), do_sample=sample, **options)
        generator.append_tokens(np.array(prompts, np.int32))
        while not generator.is_done():
            generator.generate_next_token()
            tick()
        return [generator.get_sequence(row)[-count:].tolist() for row in range(len(prompts))]

    def logits(self, ids):
        generator = self.start(len(ids) + 1, 1)
        rows = []
        for token in ids:
            generator.append_tokens(np.int32([token]))
            rows.append(generator.get_output("logits").ravel())
        return np.stack(rows)
