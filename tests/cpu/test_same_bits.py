"""On the kernels, a token's logits do not depend on how its sequence was chunked, batched, reused or guessed."""

import numpy as np
import pytest

import twostroke
from tests.families import EVERY_FAMILY, family
from tests.helpers import lengths, tokens
from twostroke.export import export_model


def assert_same_bits(path):
    model, ids = twostroke.load(path, threads=2), tokens(90)
    whole = model.forward(ids)
    np.testing.assert_array_equal(model.forward(ids[:37]), whole[:37])
    with model.prefill([tokens(7), ids[:51], tokens(1)]) as state:  # its prefix is reused
        for index in range(51, 90):
            np.testing.assert_array_equal(state.logits[1], whole[index - 1])
            state.step([5, ids[index], 6])
    options = {"logprobs": True, "logit_bias": {7: 4.0, 8: 4.0}, **lengths(20)}
    assert model.generate(ids, prompt_lookup_num_tokens=4, **options) == model.generate(ids, **options)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_every_family(exported, name):
    assert_same_bits(exported(name))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {"quantize": "int8", "max_loss": 10}),
        pytest.param("llama", {"quantize": "int4", "max_loss": 10}, marks=pytest.mark.full),
        pytest.param("llama", {"dtype": "bf16"}, marks=pytest.mark.full),
        pytest.param("gpt2", {"dtype": "fp16", "quantize": "int4", "max_loss": 10}, marks=pytest.mark.full),
    ],
)
def test_every_dtype_and_scheme(tmp_path, name, settings):
    assert_same_bits(export_model(family(name), tmp_path, "cpu", progress=False, **settings))
