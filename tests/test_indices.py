"""An index that torch rejects is an error in a bundle, and one that it takes gives its answer."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import twostroke
from tests.layers import Call
from twostroke import RequestError, TwostrokeError
from twostroke.export import export_module
from twostroke.parity import check


def written(x, index):
    x = x.clone()
    x[:, index] = 7
    return x


def gathered_without_gradients(x, index):
    with torch.enable_grad():
        return x.gather(1, index[None])


# Of x, [rows, columns], and an index into its columns, [1]. The key starts with the operator's name.
QUICK = {
    "embedding": lambda x, index: functional.embedding(index, x.T),
    "index_select": lambda x, index: x.index_select(-1, index.int()),
    "gather": lambda x, index: x.gather(1, index[None]),
    "scatter": lambda x, index: x.clone().scatter_(1, index[None], 7),
    "one_hot": lambda x, index: functional.one_hot(index, 5) * x[0, 0],
    "index": lambda x, index: x[:, index],
}
REST = {
    "embedding_bag": lambda x, index: functional.embedding_bag(index, x.T, torch.zeros_like(index)),
    "embedding-in-bags": lambda x, index: functional.embedding_bag(index[None], x.T),
    "embedding_bag-offsets": lambda x, index: functional.embedding_bag(torch.arange(4), x.T, index),
    "gather-in-a-subgraph": gathered_without_gradients,
    "scatter_add": lambda x, index: x.scatter_add(1, index[None], x[:1, :1]),
    "scatter_reduce": lambda x, index: x.scatter_reduce(1, index[None], x[:1, :1], "amax"),
    "index_add": lambda x, index: x.index_add(1, index, x[:, :1]),
    "index_copy": lambda x, index: x.index_copy(1, index, x[:, :1]),
    "index_fill": lambda x, index: x.index_fill(1, index, 7),
    "index_put": written,
    "index-on-two-axes": lambda x, index: x[index, index],
    "take": lambda x, index: x[0].take(index),
    "cross_entropy_loss": lambda x, index: functional.cross_entropy(x[:1], index, reduction="sum"),
}


class Lookups(nn.Module):
    """Each function reads its own element of `indices`."""

    def __init__(self, functions):
        super().__init__()
        self.functions = list(functions.values())

    def forward(self, x, indices):
        return [function(x, indices[number : number + 1]) for number, function in enumerate(self.functions)]


def assert_takes_what_torch_takes(functions, folder, target):
    module = Lookups(functions)
    example = {"x": torch.randn(3, 5), "indices": torch.arange(len(functions)) % 2}
    path = export_module(module, example, folder, target, dtype="fp32", dynamic_axes={"x": [0, 1]})
    assert check(path, against=module).passed
    with twostroke.load(path) as exported:
        for number, name in enumerate(functions):
            for index in -100, -8, -7, -1, 0, 4, 6, 7, 2**30:
                feed = {"x": torch.randn(4, 7), "indices": torch.zeros(len(functions), dtype=torch.long)}
                feed["indices"][number] = index
                try:
                    expected = module(**feed)
                except (IndexError, RuntimeError):
                    with pytest.raises(RequestError, match=f"out of range for {name.split('-')[0]} in forward"):
                        exported(**feed)
                else:
                    for found, wanted in zip(exported(**feed).values(), expected, strict=True):
                        np.testing.assert_allclose(found, wanted, atol=1e-5, err_msg=f"{name} at {index}")


@pytest.mark.parametrize("functions", [QUICK, pytest.param(REST, marks=pytest.mark.full)], ids=["quick", "rest"])
def test_a_bundle_takes_the_indices_that_torch_takes(tmp_path, functions):
    assert_takes_what_torch_takes(functions, tmp_path, "cpu")


def test_so_does_an_engine(gpu, tmp_path):
    assert_takes_what_torch_takes(QUICK, tmp_path, "tensorrt")


def test_the_error_names_the_layer_and_its_range(tmp_path):
    module = nn.Sequential()
    module.words = nn.Embedding(20, 4)
    path = export_module(module, {"input": torch.randint(20, (2, 3))}, tmp_path, "cpu")
    with pytest.raises(RequestError, match="embedding in words, which takes 0 to 19"):
        twostroke.load(path)(input=[[3, -1]])
    session = onnxruntime.InferenceSession(path / "model.onnx")
    assert [output.name for output in session.get_outputs()] == ["output"]
    with pytest.raises(Exception, match="embedding in words"):
        session.run(None, {"input": np.array([[3, -1]])})


def test_a_bad_index_at_export_is_named(tmp_path):
    good, bad = {"input": torch.tensor([1, 2])}, {"input": torch.tensor([1, 20])}
    with pytest.raises(TwostrokeError, match="example inputs: index out of range"):
        export_module(nn.Embedding(20, 4), bad, tmp_path, "cpu")
    with pytest.raises(TwostrokeError, match=r"check_inputs\[1\]: index out of range"):
        export_module(nn.Embedding(20, 4), good, tmp_path, "cpu", check_inputs=[good, bad])


def test_a_single_index_is_checked_too(tmp_path):
    module = Call(nn.Identity(), lambda _, x, index: x[index])
    path = export_module(module, {"x": torch.randn(3, 4), "mask": torch.tensor(1)}, tmp_path, "cpu")
    exported = twostroke.load(path)
    assert exported(x=np.eye(2), mask=-1)["output"].tolist() == [0, 1]
    with pytest.raises(RequestError, match=r"out of range .*idx=2"):
        exported(x=np.eye(2), mask=2)
