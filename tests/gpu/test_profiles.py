"""What real engines ask of the card, at a real model's context and head shapes."""

import math
import re

import pytest

from tests.gpu.test_engines import builds_in
from tests.tiny import tiny_model
from twostroke.bundle.manifest import Bundle
from twostroke.export import export_model
from twostroke.progress import Progress
from twostroke.runtime.backends.gpu import find_gpu
from twostroke.runtime.backends.tensorrt import library, store
from twostroke.runtime.batch import Limits

MB = 2**20
CARD = 4096 * MB
CONTEXT = 131_072
LLAMA_8B_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def cache_bytes(profile, which):
    return sum(2 * math.prod(shapes[which]) for name, shapes in profile.items() if name.startswith("past_"))


@pytest.fixture
def log(gpu, monkeypatch):
    messages = []
    monkeypatch.setattr(type(library.load_tensorrt().logger), "log", lambda *call: messages.append(call[-1]))
    return messages


@pytest.mark.full
def test_a_long_context_needs_little_to_build_and_to_run(gpu, log, tmp_path):
    model = tiny_model("llama", max_position_embeddings=CONTEXT, **LLAMA_8B_HEADS)
    bundle = Bundle.open(export_model(model, tmp_path / "bundle", "tensorrt", dtype="bf16", progress=False))
    gpu.driver.total = CARD
    spec = store.choose_spec(bundle, find_gpu(), Limits(8, CONTEXT))
    engines = store.cached_engines(bundle, spec, find_gpu(), lambda _: None, Progress())

    for build in builds_in(gpu, engines.path).values():
        (profile,) = build.profiles
        assert cache_bytes(profile, 1) <= 2 * MB  # eight whole sequences would be 8,192 MB
        assert CARD - 16 * MB <= cache_bytes(profile, 2) <= CARD - bundle.manifest.files["weights.bin"]
        assert profile["page_table"][2] == (8, CONTEXT // 16)
    scratch = [int(size) for size in re.findall(r"Total Activation Memory: (\d+)", "\n".join(log))]
    assert len(scratch) == 2
    assert max(scratch) <= 128 * MB  # so it holds no copy of the cache, and no [tokens, keys] scores
