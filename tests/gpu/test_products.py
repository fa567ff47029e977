"""fp16 products in real engines: they sum in fp32, and read 16-bit tensors."""

import pytest
import torch

from examples.input_method import CrossAttentionFusion, inputs
from tests.gpu.listing import built_products
from tests.helpers import GPT2
from tests.test_encoders import tiny
from twostroke.export import export_model, export_module


def assert_sum_16_bits_in_fp32(engines, count):
    assert engines
    for products in engines:
        assert len(products) == count
        for product in products:
            assert product.sums_in_fp32, product
            assert product.inputs | product.constants == {"Half"}, product


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("llama", 2),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [("gpt2", 2), ("qwen2", 2), ("gemma2", 2), (GPT2, 12)]
        ),
    ],
)
def test_a_decoder_has_four_in_a_block_and_its_head(machine, exported, name, blocks):
    assert_sum_16_bits_in_fp32(built_products(machine, exported(name, "tensorrt", "fp16")), 4 * blocks + 1)


@pytest.mark.full
def test_an_encoder_has_four_in_a_block(machine, tmp_path):
    path = export_model(tiny("bert"), tmp_path, "tensorrt", dtype="fp16", tokenizer=False)
    assert_sum_16_bits_in_fp32(built_products(machine, path), 4 * 2)


@pytest.mark.full
def test_a_modules_products_of_two_activations_do_too(machine, tmp_path):
    torch.manual_seed(0)
    path = export_module(CrossAttentionFusion(), inputs(CrossAttentionFusion, 3, 4), tmp_path, "tensorrt", dtype="fp16")
    assert_sum_16_bits_in_fp32(built_products(machine, path), 5)  # Q, K and V as one, scores, values and the output
