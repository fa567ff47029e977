import inspect
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import twostroke
from examples import input_method
from examples.input_method import EXPERTS, PARTS, CrossAttentionFusion, InputMethod, inputs
from tests.helpers import stored_weight
from twostroke import RequestError, UnsupportedModelError
from twostroke.export import export_module
from twostroke.parity import check


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)
        self.count = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return self.function(self, self.linear(x))


X = {"x": torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))}


@pytest.mark.full
@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.__name__)
@torch.no_grad()
def test_the_input_method_and_its_parts_match_torch(tmp_path, part):
    torch.manual_seed(0)
    module = part().eval()
    exported = twostroke.load(export_module(module, inputs(part, 3, 10), tmp_path, "cpu"), threads=1)
    for batch, length in (1, 1), (48, 21):
        expected = module(**(given := inputs(part, batch, length, seed=1)))
        expected = expected if isinstance(expected, dict) else {"output": expected}
        found = exported(**{name: tensor.numpy() for name, tensor in given.items()})
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(
                found[name], expected[name], rtol=0, atol=1e-3 if part is InputMethod else 1e-4, equal_nan=False
            )
    assert "chosen" not in found or len(np.unique(found["chosen"])) == EXPERTS


@pytest.mark.full
def test_the_example_prints_its_table(capsys):
    input_method.main(PARTS[1:2])
    assert float(capsys.readouterr().out.splitlines()[-1].split("|")[2]) < 1e-4


@pytest.mark.parametrize(
    ("target", "dtype"),
    [pytest.param("tensorrt", "fp32", marks=pytest.mark.full), ("tensorrt", "fp16"), ("cuda", "fp16")],
)
@torch.no_grad()
def test_gpu_targets(gpu, tmp_path, target, dtype):
    module, given = CrossAttentionFusion(), inputs(CrossAttentionFusion, 5, 9, seed=1)
    path = export_module(module, inputs(CrossAttentionFusion, 3, 4), tmp_path, target, dtype=dtype)
    with twostroke.load(path, max_batch=7) as exported:
        assert twostroke.compare(exported(**given)["output"], module(**given), 1e-4 if dtype == "fp32" else 5e-3)
        if target == "tensorrt":
            with pytest.raises(RequestError, match="larger max_batch"):
                exported(**inputs(CrossAttentionFusion, 8, 9))


@pytest.mark.full
def test_the_whole_input_method_builds_an_engine(machine, tmp_path):
    with machine.own_cache():
        assert (
            twostroke.build(export_module(InputMethod(), inputs(InputMethod, 3, 10), tmp_path, "tensorrt"))
            / "model.engine"
        ).exists()


def test_axes_are_inferred_from_a_batch_of_one_or_stated(tmp_path):
    module = Lambda(lambda _, y: (y, {"total": y.sum(1)})).train()
    inferred = twostroke.load(export_module(module, {"x": X["x"][:1]}, tmp_path / "inferred", "cpu"))
    assert {name: y.shape for name, y in inferred(x=np.ones((7, 2, 4))).items()} == {
        "output.0": (7, 2, 4),
        "output.1.total": (7, 4),
    }
    assert module.training
    stated = twostroke.load(export_module(module, X, tmp_path / "stated", "cpu", dynamic_axes={"x": {0: "batch"}}))
    with pytest.raises(RequestError, match=r"takes \[batch=7, 5, 4\]"):
        stated(x=np.ones((7, 2, 4)))


def test_bad_inputs_are_named(tmp_path):
    part = input_method.ContextEncoder
    exported, given = twostroke.load(export_module(part(), inputs(part, 3, 10), tmp_path, "cpu")), inputs(part, 2, 5)
    for wrong, words in [
        ({"text": given["text"]}, "text, text_mask, pinyin"),
        (given | {"text_mask": np.ones((2, 6), int)}, "text_mask has the shape"),
        (given | {"text": given["text"] + 0.5}, "do not fit"),
        (inputs(part, 2, 129), "from 1 to 128"),
    ]:
        with pytest.raises(RequestError, match=words):
            exported(**wrong)
    assert exported(**given | {"text_mask": given["text_mask"].bool()})["context"].shape == (2, 29, 512)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _, y: y if y.sum() > 0 else -y, "torch.where"),
        (lambda _, y: y * 2 if y.max().item() > 1 else y, "torch.where"),
        (lambda _, y: sum(y for _ in range(int(y.abs().max()) + 1)), "for a loop"),
        (lambda _, y: torch.from_numpy(y.detach().numpy() + 1), r"\.numpy\(\)"),
        (lambda _, y: y if y.shape[1] < 300 else -y, "x_1 is 300"),
        (lambda _, y: -y if y.shape[0] == 77 else y, "x_0 is 77"),
        (lambda _, y: -y if y.shape[0] == 1 and y.shape[1] > 20 else y, "x_0 is 1"),
        (lambda _, y: -y if y.shape[0] * y.shape[1] == 64 else y, "x_0 is 2 and x_1 is 32"),
    ],
)
def test_what_cannot_be_traced_faithfully_names_the_line(tmp_path, function, words):
    module = Lambda(function)
    with pytest.raises(UnsupportedModelError, match=words) as caught:
        export_module(module, X, tmp_path / "bundle", "cpu")
    assert f"{__file__}, line {inspect.getsourcelines(function)[1]} " in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_a_module_that_changes_its_own_state_is_refused_and_left_as_it_was(tmp_path):
    module = Lambda(lambda self, y: y + self.count.add_(1))
    with pytest.raises(UnsupportedModelError, match=r"its own state at .*test_modules\.py, line"):
        export_module(module, X, tmp_path, "cpu")
    assert module.count == 0


def test_an_example_of_zeros_does_not_blind_the_check(tmp_path):
    module = Lambda(lambda _, y: y)
    module.linear = nn.Linear(4, 40)
    export_module(module, {"x": torch.zeros(3, 4)}, tmp_path, "cpu")
    stored_weight(tmp_path, "linear.weight")[:] = 7
    assert check(tmp_path).first_divergence


@pytest.mark.parametrize(
    "options", [{"dynamic_axes": {"x": 0}}, {"dynamic_axes": {"y": [0]}}, {"check_inputs": [{"y": X["x"]}]}]
)
def test_bad_options_are_named(tmp_path, options):
    with pytest.raises(twostroke.TwostrokeError, match=next(iter(options))):
        export_module(Lambda(lambda _, y: y), X, tmp_path, "cpu", **options)


def test_a_stated_axis_that_the_code_fixes_names_the_line(tmp_path):
    with pytest.raises(UnsupportedModelError, match=r"fixes axis 1 of x at 5, at .*test_modules\.py"):
        export_module(
            Lambda(lambda _, y: sum(y[:, i] for i in range(y.shape[1]))), X, tmp_path, "cpu", dynamic_axes={"x": [1]}
        )


def test_an_infinite_mask_is_pointed_out(tmp_path, capsys):
    export_module(Lambda(lambda _, y: y.masked_fill(y > 9, -torch.inf).softmax(-1)), X, tmp_path, "cpu")
    assert f"infinite constant at {__file__}" in capsys.readouterr().err


def test_parity_names_the_submodule(tmp_path):
    module = nn.Sequential(*(input_method.ResidualBlock() for _ in range(3)))
    export_module(module, {"input": torch.randn(2, 512)}, tmp_path / "sound", "cpu")
    assert check(tmp_path / "sound", against=module).passed
    bundle = shutil.copytree(tmp_path / "sound", tmp_path / "bundle")
    stored_weight(bundle, "1.body.3.weight")[2, 3] += 1
    first = check(bundle, against=module).first_divergence
    assert (first.layer, first.module) == (1, "1.body.3")
