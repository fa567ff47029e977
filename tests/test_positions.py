"""Models that count their tokens themselves, start from an offset, or rotate with complex numbers."""

import numpy as np
import pytest
import torch

import twostroke
from tests.helpers import assert_close, computed, lengths, tokens, torch_logits, watching
from tests.test_refusals import assert_refused
from tests.tiny import LENGTH, WINDOW, tiny_model
from twostroke import RequestError
from twostroke.export import export_model

full = pytest.mark.full
PADDING = 2  # so that the offset is not 1, which other faults would give too


def loaded(source, folder, target="cpu"):
    path = export_model(source, folder, target, dtype="fp32", tokenizer=False, progress=False)
    return twostroke.load(path, "onnxruntime", device="cpu", threads=1)


def assert_every_token_has_its_position(model, source):
    """In a ragged batch, in decode steps, in a chunk that follows cached tokens, and up to the last."""
    longest = tokens(model.max_length)
    rows = [tokens(7), longest[:20], tokens(1)]
    with model.prefill(rows) as state:
        assert_close(state.logits, np.stack([torch_logits(source, row)[-1] for row in rows]))
        state.step([9] * len(rows))
        assert_close(state.logits, np.stack([torch_logits(source, [*row, 9])[-1] for row in rows]))

    expected = torch_logits(source, longest)
    with watching(model) as batches, model.prefill([longest[:-1]]) as state:
        assert_close(state.logits[0], expected[-2])
    assert computed(batches) < len(longest) - 1
    assert_close(model.forward(longest), expected)


def with_scaled_embeddings(scale):
    """`scale` takes the number of tokens, and gives a factor for each."""
    model = tiny_model("gpt2", n_layer=1)
    model.transformer.wte.register_forward_hook(lambda _, __, rows: rows * scale(rows.shape[1])[:, None])
    return model


@pytest.mark.parametrize(
    ("model_type", "target", "max_length"),
    [
        ("bart", "cpu", LENGTH),
        pytest.param("llama4_text", "tensorrt", 3 * WINDOW, marks=full),  # counts in some layers, rotates in others
        pytest.param("deepseek_v2", "cpu", LENGTH, marks=full),
    ],
)
def test_every_token_has_its_position(tmp_path, model_type, target, max_length):
    source = tiny_model(model_type)
    model = loaded(source, tmp_path, target)
    assert model.max_length == max_length
    assert_every_token_has_its_position(model, source)


@full
def test_a_count_that_matters_only_far_past_the_probe(tmp_path):
    source = with_scaled_embeddings(lambda count: 1 + torch.arange(3, count + 3) // 100)
    assert_every_token_has_its_position(loaded(source, tmp_path), source)


@pytest.mark.parametrize(
    "scale",
    [
        pytest.param(lambda count: torch.ones(count).cumsum(0), id="a running sum"),
        pytest.param(lambda count: 1 + torch.arange(0, 2 * count, 2) // 100, id="in twos", marks=full),
    ],
)
def test_other_ways_to_count_are_refused(tmp_path, scale):
    assert_refused(with_scaled_embeddings(scale), tmp_path, "counts positions itself, in a way that position_ids")


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    """Its likeliest token is always the padding token."""
    source = tiny_model("roberta", num_hidden_layers=1, pad_token_id=PADDING, eos_token_id=0)
    source.lm_head.bias.data[PADDING] = 12
    return loaded(source, tmp_path_factory.mktemp("roberta")), source


def test_positions_start_after_the_padding_token(roberta):
    model, source = roberta
    assert model.max_length == LENGTH - PADDING - 1
    assert_every_token_has_its_position(model, source)


def test_the_padding_token_is_never_read(roberta):
    model, _ = roberta
    with pytest.raises(RequestError, match="padding token"):
        model.generate([5, PADDING, 6])
    with pytest.raises(RequestError, match="padding token"):
        model.generate([], bos_token_id=PADDING)
    with model.prefill([[5]]) as state, pytest.raises(RequestError, match="padding token"):
        state.step([PADDING])


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 0}, {"num_beams": 2}], ids=str)
def test_the_padding_token_is_generated_only_as_an_end(roberta, options):
    model, source = roberta
    assert torch_logits(source, [5, 6])[-1].argmax() == PADDING
    assert PADDING not in model.generate([5, 6], **lengths(8), **options).token_ids
    assert model.generate([5, 6], eos_token_id=PADDING, max_new_tokens=8, **options).token_ids == [PADDING]


def test_another_offset_is_refused(tmp_path):
    def from_five(_, arguments, named):
        return arguments, {"position_ids": 5 + torch.arange(named["input_ids"].shape[1])[None]} | named

    model = tiny_model("gpt2")
    model.register_forward_pre_hook(from_five, with_kwargs=True)
    assert_refused(model, tmp_path, "position offset that is not RoBERTa's")
