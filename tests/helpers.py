import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.tiny import VOCAB
from twostroke.bundle.integrity import seal
from twostroke.bundle.manifest import Bundle, Manifest, read_json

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


def assert_state_is_the_graphs(path):
    """The manifest lists every state tensor of both graphs, with its names, dtype and shape."""
    manifest = Bundle.open(path).manifest
    dtypes = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
    inputs = {}
    outputs = {}
    for tensor in manifest.state:
        if tensor.kind == "slot":
            shape = tensor.slot_shape("slots" if manifest.page_size else "sequences")
        elif manifest.page_size:
            shape = tensor.paged_shape("window_pages" if tensor.window else "pages", manifest.page_size)
        else:
            shape = tensor.dense_shape("sequences", "capacity")
        inputs[tensor.input] = outputs[tensor.output] = (dtypes[tensor.dtype], ir.Shape(shape))
    for file in manifest.graphs:
        graph = ir.load(path / file).graph
        assert {x.name: (x.dtype, x.shape) for x in graph.inputs if x.dtype != ir.DataType.INT32} == inputs
        assert {x.name: (x.dtype, x.shape) for x in graph.outputs if x.name != "logits"} == outputs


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


def sentencepiece_of(pieces, merges=()):
    """A tokenizer that drops the first token's leading space, and spells what it lacks as bytes."""
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(merges), byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def spying(owner, method):
    """Records the calls of a class's method, and still makes them."""
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


@contextmanager
def watching(model):
    """Yields a list that gains each batch that the model's backend runs."""
    backend, batches = model._engine.core.backend, []

    def run(batch, choices=(), run=backend.run):
        batches.append(batch)
        return run(batch, choices)

    def launch(batch, *more):
        batches.append(batch)
        return type(backend).launch(backend, batch, *more)

    with mock.patch.object(backend, "run", run), mock.patch.object(backend, "launch", launch, create=True):
        yield batches


@contextmanager
def paused(model, arrivals):
    """Yields a logits processor for a request that the block starts in another thread.

    The block ends once that request's first step is under way. The step ends once so many more messages have arrived.
    """
    started = threading.Event()

    def pause(_, logits):
        deadline = time.monotonic() + 60
        if not started.is_set():
            started.set()
            while model._engine._worker.inbox.qsize() < arrivals and time.monotonic() < deadline:
                time.sleep(0.001)
        return logits

    yield pause
    assert started.wait(60)


def pages_used(model):
    """Once the worker has seen all that was sent to it."""
    model.forward([1])
    return model._engine.core.scheduler.pages.used


def computed(batches):
    return sum(len(batch.token_ids) for batch in batches)
