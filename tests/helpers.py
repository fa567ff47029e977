import json
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch

from tests.tiny import VOCAB
from twostroke.bundle.integrity import seal
from twostroke.bundle.manifest import Manifest, read_json

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def tokens(count, seed=0):
    return np.random.default_rng([seed, count]).integers(3, VOCAB, count).tolist()


@torch.no_grad()
def torch_logits(model, token_ids):
    model.set_attn_implementation("eager")
    return model(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0].float().numpy()


def torch_generate(model, prompt, **options):
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def assert_close(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def reseal(bundle):
    """Makes the manifest agree with files that a test has changed, so that only running them can find the fault."""
    seal(bundle, read_json(bundle / "manifest.json", Manifest, bundle))


def edit_graph(bundle, file, change):
    model = ir.load(bundle / file)
    change(model.graph)
    ir.save(model, bundle / file)
    reseal(bundle)


def stored_weight(bundle, part):
    """The first fp32 weight whose name holds `part`, mapped for writing."""
    initializers = ir.load(max(bundle.glob("*.onnx"))).graph.initializers
    tensor = next(value.const_value for name, value in initializers.items() if part in name)
    return np.memmap(bundle / "weights.bin", np.float32, "r+", tensor.offset, tuple(tensor.shape))


def python(code, *arguments, without=(), **options):
    """Runs code in a new interpreter, in which the packages `without` cannot be imported."""
    code = f"import sys; sys.modules.update(dict.fromkeys({list(without)}))\n{code}"
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)


def lengths(count):
    return {"max_new_tokens": count, "min_new_tokens": count}


@contextmanager
def watching(model):
    """Yields a list that gains each batch that the model's backend runs."""
    backend, batches = model._engine.backend, []

    def watched(method):
        return lambda batch, *rest: (batch is (batches or [None])[-1] or batches.append(batch), method(batch, *rest))[1]

    with mock.patch.multiple(backend, forward=watched(backend.forward), choose=watched(backend.choose)):
        yield batches


def computed(batches):
    return sum(len(batch.token_ids) for batch in batches)
