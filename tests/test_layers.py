"""Each of torch.nn's common layers is right at sizes that it was not traced at, or is refused by name."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import twostroke
from tests.layers import LAYERS, Call, make, rows
from twostroke import UnsupportedModelError
from twostroke.export import export_module
from twostroke.exporter import stand_ins

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

QUICK = ["encoder-layer", "lstm", "gru-with-state", "adaptive-max-pool", "bag-padding"]
REFUSED = {"lstm-projected": "LSTM has a proj_size", "lstm-packed": "LSTM.*pack_padded_sequence", "rrelu": "rrelu"}


def case(name):
    return pytest.param(name, marks=() if name in QUICK else pytest.mark.full)


def assert_matches_torch(name, folder, batch=2, length=5, target="cpu", dtype="fp32"):
    module, draw = make(name), LAYERS[name][1]
    path = export_module(module, draw(batch, length), folder, target, dtype=dtype, progress=False)
    with twostroke.load(path) as exported:
        for size in (1, 1), (3, 9), (4, 2), (1, 20):
            feed = draw(*size)
            expected = [each.detach() for each in tree_leaves(module(**feed)) if each is not None]
            for found, wanted in zip(exported(**feed).values(), expected, strict=True):
                assert twostroke.compare(found, wanted, 1e-4 if dtype == "fp32" else 5e-3), size


@pytest.mark.parametrize("name", [case(name) for name in LAYERS if name not in (*REFUSED, "encoder")])
def test_a_layer_is_right_at_other_sizes(tmp_path, name):
    assert_matches_torch(name, tmp_path)


@pytest.mark.parametrize(("name", "words"), REFUSED.items())
def test_a_layer_that_no_graph_holds_is_named(tmp_path, name, words):
    with pytest.raises(UnsupportedModelError, match=words):
        export_module(make(name), LAYERS[name][1](2, 5), tmp_path, "cpu")


@pytest.mark.full
@pytest.mark.parametrize(("name", "batch", "length"), [("encoder-layer", 8, 8), ("llama", 2, 2)])
def test_an_examples_sizes_may_coincide(tmp_path, name, batch, length):
    assert_matches_torch(name, tmp_path, batch, length)


@pytest.mark.full
@pytest.mark.parametrize("name", ["encoder-layer", "llama", "gru-with-state"])
def test_a_layer_runs_on_tensorrt(gpu, tmp_path, name):
    assert_matches_torch(name, tmp_path, target="tensorrt", dtype="fp16")


@pytest.mark.full
def test_an_encoders_padding_is_pointed_out(tmp_path, capsys):
    assert_matches_torch("encoder", tmp_path)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "at padded positions" in warning
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_length_that_a_loop_fixes_is_pointed_out(tmp_path, capsys):
    module = Call(nn.Linear(8, 2), lambda layer, x, _: sum(layer(x[:, step]) for step in range(x.shape[1])))
    export_module(module, rows(2, 3), tmp_path, "cpu", progress=False)
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"axis 1 of x is fixed at 3, at {__file__}" in warning


def test_what_the_conversion_assumes_of_a_size_is_checked(tmp_path, monkeypatch):
    """torch converts this pooling to the example's windows, and the usual trials are left out."""
    monkeypatch.setattr(stand_ins, "_STAND_INS", {})
    monkeypatch.setattr("twostroke.exporter.module_shapes.Shapes.trials", lambda _: [{}])
    with pytest.raises(twostroke.TwostrokeError, match=r"do not give torch's answers|could not run the graph"):
        export_module(nn.AdaptiveAvgPool2d(2), {"input": torch.randn(2, 3, 8, 8)}, tmp_path, "cpu")


def test_depth_and_size_past_the_machines_are_named(tmp_path):
    deep = linear = nn.Linear(4, 4)
    for _ in range(500):
        deep = nn.Sequential(deep)
    example, huge = {"input": torch.randn(2, 4)}, np.broadcast_to(np.ones(4, np.float32), (2**50, 4))
    with pytest.raises(UnsupportedModelError, match="recursion limit"):
        export_module(deep, example, tmp_path, "cpu")
    with pytest.raises(UnsupportedModelError, match="not enough memory"):
        export_module(linear, {"input": huge}, tmp_path, "cpu")
    with pytest.raises(twostroke.RequestError, match="not enough memory"):
        twostroke.load(export_module(linear, example, tmp_path, "cpu"))(input=huge)
