"""Quantizing in little memory, and on another device, gives what doing it plainly gives."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from tests.other_device import OTHER, OtherDevice
from tests.tiny import tiny_model
from twostroke.bundle.targets import TARGETS
from twostroke.exporter.graphs import Job
from twostroke.exporter.quantize import calibrate, device, feedback, problem, rounding
from twostroke.exporter.quantize.samples import Reach
from twostroke.exporter.quantize.scratch import Scratch, StoredRows
from twostroke.progress import Progress

GRID = rounding.Grid(4, 32, signed_scales=True)


def calibrated(model, positions, folder, progress=None):
    job = Job(folder, TARGETS["cpu"], "fp32", progress or Progress(shown=False))
    return calibrate.calibrate(model, None, None, Reach(positions), True, job)


def source(name, **settings):
    model = tiny_model(name, **settings)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    return model


@pytest.fixture
def few_tokens(monkeypatch):
    monkeypatch.setattr("twostroke.exporter.quantize.samples._ENOUGH_SEEN", 200)
    monkeypatch.setattr("twostroke.exporter.quantize.samples._HELD_OUT", 120)


@pytest.fixture
def gpu(monkeypatch):
    return lambda: monkeypatch.setattr(device, "find_gpu", lambda: OTHER)


def matrix_and_inputs():
    torch.manual_seed(0)
    inputs = (torch.randn(300, 24) @ torch.randn(24, 96) + torch.randn(300, 96) + 1) * torch.randn(96).exp()
    return torch.randn(50, 96).bfloat16().T, inputs


def rounded_on(where):
    task = problem.Problem(*matrix_and_inputs(), torch.float32, where)
    exact = *task.centre(), task.balance()
    rounded = task.round(GRID)
    return rounded.levels, rounded.scales, *exact


def assert_same_calibration(found, expected):
    assert found.inputs.keys() == expected.inputs.keys() == found.weights.keys() | found.routes.keys()
    for name in expected.inputs:
        torch.testing.assert_close(found.read_inputs(name), expected.read_inputs(name), rtol=0.01, atol=1e-4)
    torch.testing.assert_close(found.weights, expected.weights, rtol=1e-3, atol=1e-8)
    torch.testing.assert_close(found.routes, expected.routes)
    np.testing.assert_allclose(found.answers[0][:], expected.answers[0][:], rtol=2e-3, atol=1e-4)


def test_feedback_is_gptq_as_published(monkeypatch):
    monkeypatch.setattr(feedback, "_STRIP", 40)
    weight, inputs = (each.double() for each in matrix_and_inputs())
    scales = weight.unflatten(0, (-1, GRID.block)).abs().amax(1) / 7
    found = feedback.Feedback(inputs).round(weight, GRID, scales)

    hessian = inputs.T @ inputs
    inverse = torch.linalg.inv(0.7 * hessian + 0.3 * hessian.diag().diag())
    expected = torch.empty_like(found)
    for index in hessian.diag().argsort(descending=True):
        step = scales[index // GRID.block]
        expected[index] = (weight[index] / step).round().clamp(-8, 7)
        share = inverse[:, index] / inverse[index, index]
        weight = weight - share.outer(weight[index] - expected[index] * step)
        inverse = inverse - share.outer(inverse[index])
    assert torch.equal(found, expected)


def test_a_matrix_is_rounded_in_slices_as_it_is_whole(monkeypatch):
    whole = rounded_on(device.CPU)
    monkeypatch.setattr(problem, "_SLICE", 96 * 16)
    monkeypatch.setattr(rounding, "_TILE", 1)
    torch.testing.assert_close(rounded_on(device.CPU), whole, rtol=1e-5, atol=1e-4)


def test_any_rows_are_read_back_and_the_folder_stays_empty(tmp_path):
    rows = np.arange(60, dtype=np.float16).reshape(20, 3)
    scratch = Scratch(tmp_path)
    stored = StoredRows([scratch.put(piece) for piece in np.split(rows, [7, 8])])
    for part in slice(None), slice(3, 5), slice(6, 9), slice(8, 128):
        assert np.array_equal(stored[part], rows[part])
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("few_tokens")
def test_logits_come_some_rows_at_a_time_through_what_follows_the_head(tmp_path, monkeypatch):
    model = source("gemma2", final_logit_softcapping=2.0)
    monkeypatch.setattr(calibrate, "_MOST_LOGITS", 20 * model.config.vocab_size)
    rows = []
    hook = model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    calibration = calibrated(model, range(110), tmp_path)
    hook.remove()
    assert max(rows) == 20
    expected = model(torch.tensor([calibration.held_out[0].ids])).logits[0].detach()
    np.testing.assert_allclose(calibration.answers[0][:], expected - expected.amax(-1, keepdim=True), atol=2e-3)


@pytest.mark.usefixtures("few_tokens")
def test_layers_that_read_the_same_rows_share_one_copy(tmp_path):
    inputs = calibrated(source("llama"), range(100), tmp_path).inputs
    query, value, output = (inputs[f"model.layers.0.self_attn.{name}_proj"] for name in "qvo")
    assert query == value != output


@pytest.mark.usefixtures("few_tokens")
def test_the_progress_of_calibration_moves_with_each_block_and_ends_at_the_total(tmp_path):
    amounts = []

    class Counting(Progress):
        @contextmanager
        def stage(self, title, total):
            yield lambda amount: amounts.append(amount / total)

    calibrated(source("llama"), range(100), tmp_path, Counting())
    assert sum(amounts) == pytest.approx(1)
    assert max(amounts) < 0.1


@pytest.mark.usefixtures("few_tokens")
@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("mixtral", torch.float32), ("mamba2", None)])
def test_calibration_on_another_device_equals_the_cpus(tmp_path, capsys, gpu, name, dtype):
    model = source(name).to(dtype)
    expected = calibrated(model, range(100), tmp_path)
    gpu()
    with OtherDevice() as other:
        found = calibrated(model, range(100), tmp_path)
    assert other.products
    assert not capsys.readouterr().err
    assert_same_calibration(found, expected)


@pytest.mark.usefixtures("few_tokens")
def test_a_device_needs_room_for_one_block_and_the_cpu_takes_over_from_a_smaller_one(tmp_path, capsys, gpu):
    deep = source("llama", num_hidden_layers=4)
    expected = calibrated(deep, range(100), tmp_path)
    gpu()
    with OtherDevice() as one_block:
        calibrated(source("llama", num_hidden_layers=1), range(100), tmp_path)
    for share, is_too_small in (1.1, False), (0.9, True):
        with OtherDevice(capacity=share * one_block.peak):
            found = calibrated(deep, range(100), tmp_path)
        assert ("the CPU takes it over (" in capsys.readouterr().err) == is_too_small
        assert_same_calibration(found, expected)


def test_rounding_on_another_device_equals_the_cpus():
    with OtherDevice() as other:
        found = rounded_on(OTHER)
    assert other.products
    torch.testing.assert_close(found, rounded_on(device.CPU), rtol=1e-5, atol=1e-4)


def test_products_are_in_full_precision_whatever_the_caller_set():
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    torch.set_float32_matmul_precision("medium")
    try:
        during = device.Devices(Progress()).run(lambda _: [setting.fp32_precision for setting in settings])
        after = [setting.fp32_precision for setting in settings]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (during, after) == (["ieee", "ieee"], ["tf32", "bf16"])
