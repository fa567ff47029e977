"""The reference computes a 16-bit model in fp32, and never holds more of it in fp32 than it must."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import tokens
from tests.mixtures import FORMS
from twostroke.exporter.eager import computing_in_fp32


class CountWidened(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and args[0].dtype == torch.bfloat16:
            self.numbers += args[0].numel()
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("form", FORMS)
def test_a_pass_widens_no_expert_twice(form):
    model = FORMS[form]().bfloat16()
    model.set_experts_implementation("eager")
    ids = torch.tensor([tokens(40)])
    with computing_in_fp32(model) as twin, CountWidened() as count:
        found = twin(ids, use_cache=False).logits
    assert count.numbers < 1.1 * model.num_parameters()
    with torch.no_grad():
        torch.testing.assert_close(found, copy.deepcopy(model).float()(ids, use_cache=False).logits)
