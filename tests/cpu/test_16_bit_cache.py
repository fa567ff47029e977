"""A quantized decoder's KV cache has 16 bits, if its loss was measured with that."""

import numpy as np
import pytest

import twostroke
from tests.families import family
from tests.helpers import lengths, tokens
from twostroke.bundle.manifest import Bundle
from twostroke.cpu_kernels import library, page_words
from twostroke.export import export_model
from twostroke.runtime.backends.onnxruntime.page_pool import PagePool


def quantized(out, name):
    return export_model(family(name), out, "cpu", quantize="int8", max_loss=10, progress=False)


def has_bits(pool, path, bits):
    head_size = Bundle.open(path).manifest.layers[0].head_size
    return {tensor.shape[-1] for tensor in pool.tensors} == {page_words(head_size, bits)}


def test_it_is_measured_and_served_with_forks_windows_and_a_ceiling(tmp_path, monkeypatch):
    shapes = []

    def spy(pool, *arguments, real=PagePool.__init__):
        real(pool, *arguments)
        shapes.append(pool.tensors[0].shape[1:])

    monkeypatch.setattr(PagePool, "__init__", spy)
    path = quantized(tmp_path, "gemma2")
    ceiling = 200_000
    model = twostroke.load(path, threads=1, cache_bytes=ceiling)
    pool = model._engine.core.backend.cache
    assert has_bits(pool, path, 16)
    assert 0.9 * ceiling < sum(tensor.nbytes for tensor in pool.tensors) <= ceiling
    assert shapes[0] != shapes[-1]  # the unquantized graphs are checked in fp32
    assert shapes[-3:] == [shapes[-1]] * 3  # the loss, the errors that parity is held to, and the load

    ids = tokens(41)
    beam = model.generate(ids, num_beams=3, **lengths(9))  # which forks in the middle of a word of values
    whole = twostroke.load(path, threads=1, prefix_reuse=False).forward([*ids, *beam.token_ids])
    with model.prefill([ids]) as state:
        state.reorder([0, 0])
        for index, token in enumerate(beam.token_ids):
            state.step([5, token])
            np.testing.assert_array_equal(state.logits[1], whole[len(ids) + index])


@pytest.mark.full
def test_an_export_without_the_kernels_leaves_it_in_fp32(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv(library.SWITCH, "0")
        path = quantized(tmp_path, "gpt2")
    assert has_bits(twostroke.load(path)._engine.core.backend.cache, path, 32)


def test_an_unquantized_bundle_keeps_fp32(exported):
    assert has_bits(twostroke.load(exported())._engine.core.backend.cache, exported(), 32)
