"""cuda bundles on onnxruntime's real CUDA provider. No kernel runs, so this shows types and placement, not numbers."""

from functools import partial
from itertools import cycle

import onnx_ir as ir
import pytest
import torch
from torch import nn

from tests import mixtures
from tests import test_encoders as encoders
from tests.cuda.provider import Provider
from tests.families import FAMILIES, family
from tests.tiny import tiny_model
from tests.tiny_encoders import tiny_encoder
from twostroke.bundle.manifest import Bundle
from twostroke.bundle.targets import CUDA
from twostroke.export import export_model, export_module
from twostroke.exporter.lowering.precision import CUDA_BF16_OPERATORS

DTYPES = ("fp16", "bf16")
FORMS = [(dtype, scheme) for dtype in DTYPES for scheme in ("int8", "int4")]
# All that may be left to the CPU: arithmetic on shapes and on the sequences' lengths.
SHAPES = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Cast",
    "Concat",
    "Gather",
    "Slice",
    "Squeeze",
    "Unsqueeze",
    "Reshape",
    "ReduceMax",
}
PADDING = {"Range", "Min", "LessOrEqual", "NonZero", "Transpose"}
REAL_SCAN = {"mamba_head_dim": 64, "ssm_state_size": 256}  # the provider chooses its kernel by these


def cases(every, *quick):
    marked = [pytest.param(*each, marks=pytest.mark.full) for each in dict.fromkeys(every) if each not in quick]
    return [*quick, *marked]


@pytest.fixture(scope="session")
def provider(tmp_path_factory):
    provider = Provider(tmp_path_factory.mktemp("cuda"))
    yield provider
    provider.close()


def assert_stays_on_the_gpu(provider, path, uploads, on_the_cpu=SHAPES):
    """A tensor that went to the CPU and back would cost a download and a wait."""
    report = provider.call("step", path)
    assert set(report["on_the_cpu"]) <= on_the_cpu
    for name, counts in report["steps"].items():
        assert counts["uploads"] <= uploads, name
        assert counts["downloads"] == 1, name
        assert counts["waits"] <= 2, name
        assert counts["allocations"] == 0, name
        assert counts["products_summed_in_fp16"] == 0, name
    return report["steps"]


def assert_decodes_on_the_gpu(provider, path):
    # Four inputs and each sequence's last index. A Split may also send four small tables, without a wait.
    splits = sum(node.op_type == "Split" for node in ir.load(path / "prefill.onnx").graph)
    steps = assert_stays_on_the_gpu(provider, path, uploads=5 + 4 * splits)
    assert steps["a prompt"]["products"] > 0  # so the stub does see cuBLAS
    # Two sequences' recurrent states go into rows and back. The rest is less than any tensor of the KV cache.
    state_bytes = sum(tensor.entry_bytes for tensor in Bundle.open(path).manifest.state_of_kind("slot"))
    assert steps["decode"]["bytes_copied_on_the_card"] < 4096 + 4 * state_bytes


@pytest.mark.parametrize(
    ("name", "dtype"),
    cases([(name, dtype) for name in FAMILIES for dtype in DTYPES], ("llama", "fp16")),
)
def test_a_decoder(provider, exported, name, dtype):
    assert_decodes_on_the_gpu(provider, exported(name, "cuda", dtype))


@pytest.mark.full
@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        pytest.param(partial(tiny_model, "gpt_oss"), "bf16", {}, id="sinks"),
        pytest.param(partial(tiny_model, "gpt_oss"), "fp16", {"quantize": "int4", "max_loss": 9}, id="sinks in int4"),
        pytest.param(partial(tiny_model, "nemotron_h", **REAL_SCAN), "bf16", {}, id="squared ReLU, and a real scan"),
        pytest.param(mixtures.geglu, "fp16", {}, id="GEGLU"),
    ],
)
def test_a_decoder_with_other_experts(provider, tmp_path, make, dtype, options):
    path = export_model(make(), tmp_path, "cuda", dtype=dtype, tokenizer=False, **options)
    assert_decodes_on_the_gpu(provider, path)


@pytest.mark.parametrize(
    ("name", "dtype", "scheme"),
    cases(
        [(name, *form) for name in ("gpt2", "gemma2", "mixtral") for form in FORMS]
        + [(name, *form) for name, form in zip(FAMILIES, cycle(FORMS)) if not name.startswith("llama-")]
    ),
)
def test_a_quantized_decoder(provider, tmp_path, name, dtype, scheme):
    path = export_model(family(name), tmp_path, "cuda", dtype=dtype, quantize=scheme, max_loss=9, tokenizer=False)
    assert_decodes_on_the_gpu(provider, path)


@pytest.mark.full
def test_bf16_with_norms_in_fp32_and_a_tied_embedding_in_4_bits(provider, tmp_path, monkeypatch):
    monkeypatch.setattr("twostroke.exporter.quantize.rewrite.choose_for_8_bits", lambda *_: set())
    path = export_model(family("gemma2"), tmp_path, "cuda", dtype="bf16", quantize="int4", max_loss=9, tokenizer=False)
    assert "Floor" in [node.op_type for node in ir.load(path / "prefill.onnx").graph]
    assert_decodes_on_the_gpu(provider, path)


@pytest.mark.parametrize(
    ("name", "head", "dtype", "scheme"),
    cases(
        [(name, head, dtype, None) for name, head in zip(encoders.FAMILIES, cycle(encoders.HEADS)) for dtype in DTYPES]
        + [("gpt2", "", dtype, None) for dtype in DTYPES]
        + [("bert", "", *form) for form in FORMS],
        ("bert", "", "fp16", None),
    ),
)
def test_an_encoder(provider, tmp_path, name, head, dtype, scheme):
    """The stub cannot load the attention kernels that sum in fp16, so a step fails if it chooses them."""
    path = export_model(encoders.tiny(name, head), tmp_path, "cuda", dtype=dtype, quantize=scheme, tokenizer=False)
    assert_stays_on_the_gpu(provider, path, uploads=7, on_the_cpu=SHAPES | PADDING)


@pytest.mark.full
@pytest.mark.parametrize(("name", "dtype"), [("modernbert", "bf16"), ("mpnet", "fp16")])
def test_an_encoder_with_a_window_or_in_padded_batches(provider, tmp_path, name, dtype):
    path = export_model(tiny_encoder(name), tmp_path, "cuda", dtype=dtype, tokenizer=False)
    assert_stays_on_the_gpu(provider, path, uploads=7, on_the_cpu=SHAPES | PADDING)


class Gated(nn.Module):
    """The provider has few of these operators in bf16."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        y = nn.functional.leaky_relu(self.linear(x))
        return torch.where(y > 0, (y * y + 1).log(), y.cumsum(-1))


@pytest.mark.parametrize("dtype", ["bf16", pytest.param("fp16", marks=pytest.mark.full)])
def test_a_module(provider, tmp_path, dtype):
    torch.manual_seed(0)
    path = export_module(Gated(), {"x": torch.randn(3, 5, 8)}, tmp_path, "cuda", dtype=dtype)
    assert_stays_on_the_gpu(provider, path, uploads=1)


def test_the_first_load_runs_its_check_and_refuses_a_gpu_that_computes_nothing(provider, exported):
    assert "does not give torch's answers" in provider.call("refusal", exported("llama", "cuda", "fp16"))


def test_the_provider_has_every_bf16_kernel_that_export_counts_on(provider):
    assert not provider.call("has_bf16_kernel", "Floor", CUDA.opset)
    assert [name for name in CUDA_BF16_OPERATORS if not provider.call("has_bf16_kernel", name, CUDA.opset)] == []
