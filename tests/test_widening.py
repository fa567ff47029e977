"""A 16-bit model computes in fp32, and is never held in fp32."""

import copy

import pytest
import torch
from torch.profiler import profile

from tests.helpers import tokens
from tests.mixtures import FORMS
from twostroke.exporter import narrow
from twostroke.exporter.eager import computing_in_fp32
from twostroke.exporter.narrow import as_fp32, held


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.setattr(narrow, "_STRIP", 1)  # 64 outputs at a time
    return torch.randn(150, 16, generator=torch.Generator().manual_seed(0)).bfloat16()


def numbers_widened(run):
    with profile(record_shapes=True) as recorded:
        run()
    copies = [each for each in recorded.events() if each.name == "aten::copy_"]
    return [torch.Size(each.input_shapes[0]).numel() for each in copies if "BFloat16" in each.input_dtypes[1]]


@pytest.mark.parametrize("form", FORMS)
def test_a_pass_widens_no_expert_twice(form):
    model = FORMS[form]().bfloat16()
    model.set_experts_implementation("eager")
    ids = torch.tensor([tokens(40)])
    with computing_in_fp32(model) as twin:
        assert 0.3 < sum(numbers_widened(lambda: twin(ids, use_cache=False))) / model.num_parameters() < 1.1
        torch.testing.assert_close(twin(ids, use_cache=False).logits, copy.deepcopy(model).float()(ids).logits)


USES = {
    "linear": lambda w: torch.nn.functional.linear(torch.ones(1, 3, 16), w, w[:, 0]),
    "on the right": lambda w: torch.ones(3, 150) @ w,
    "on the left": lambda w: w @ torch.ones(16, 2),
    "embedding": lambda w: torch.nn.functional.embedding(torch.tensor([[4, 149]]), w),
    "views": lambda w: w[10:].view(2, 70, 16).mT[1].reshape(-1).chunk(4)[3] * 0.22,
    "joined": lambda w: torch.cat([w[5:], w.clone()]) * 0.22,
    "joined to fp32": lambda w: torch.stack([w, torch.full((150, 16), 0.22)]),
    "bits": lambda w: w.view(torch.int32),
    "numpy": lambda w: torch.from_numpy(w[3].numpy()),
    "copied": lambda w: copy.deepcopy(w[7:].T) * 0.22,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_it_is_the_fp32_tensor_to_every_operator(stored, use, mode):
    weight = as_fp32(stored.new_empty(152, 16)[2:].copy_(stored))  # which does not start its memory
    with mode():
        torch.testing.assert_close(USES[use](weight), USES[use](stored.float()))


def test_a_product_and_its_gradient_widen_a_strip_at_a_time(stored):
    rows = torch.ones(3, 16, requires_grad=True)
    assert numbers_widened(lambda: rows @ as_fp32(stored).T) == [64 * 16, 64 * 16, 22 * 16]
    (rows @ as_fp32(stored).T).sum().backward()
    torch.testing.assert_close(rows.grad[0], stored.float().sum(0))


def test_a_write_reaches_every_view_and_never_the_stored_tensor(stored):
    before = stored.clone()
    weight = as_fp32(stored)
    column = weight[:, 1]
    weight.data[3].add_(1e-4)
    assert column[3] == before[3, 1].float() + 1e-4
    assert torch.equal(stored, before)


def test_a_parameter_takes_new_data(stored):
    layer = torch.nn.Linear(16, 150, bias=False)
    layer.weight = weight = torch.nn.Parameter(as_fp32(stored), requires_grad=False)
    assert held(layer.cpu().float().weight).data_ptr() == stored.data_ptr()
    weight.data = torch.ones(2, 16)
    assert layer(torch.ones(16)).tolist() == [16, 16]
    layer.weight = torch.nn.Parameter(as_fp32(stored), requires_grad=False)
    assert torch.equal(layer.double().weight, stored.double())
