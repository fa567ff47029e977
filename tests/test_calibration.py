"""Quantizing in little memory, and on another device, gives what doing it plainly gives."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from tests.other_device import OTHER, OtherDevice
from tests.tiny import tiny_model
from twostroke.bundle.manifest import Bundle
from twostroke.bundle.targets import TARGETS
from twostroke.export import export_model
from twostroke.exporter.graphs import Job
from twostroke.exporter.quantize import blocks, calibrate, device, feedback, problem, rounding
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
    monkeypatch.setattr("twostroke.exporter.quantize.samples.ENOUGH_SEEN", 200)
    monkeypatch.setattr("twostroke.exporter.quantize.samples._HELD_OUT", 120)


@pytest.fixture
def gpu(monkeypatch):
    return lambda: monkeypatch.setattr(device, "find_gpu", lambda: OTHER)


def matrix_and_inputs(tokens):
    torch.manual_seed(0)
    inputs = (torch.randn(tokens, 24) @ torch.randn(24, 96) + torch.randn(tokens, 96) + 1) * torch.randn(96).exp()
    return torch.randn(50, 96).bfloat16().T, inputs


def rounded_on(where, tokens=300):
    task = problem.Problem(*matrix_and_inputs(tokens), torch.float32, where)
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


@pytest.mark.parametrize("tokens", [300, 25], ids=["whole", "by strips"])
def test_feedback_is_gptq_as_published(monkeypatch, tokens):
    monkeypatch.setattr(feedback, "_STRIP", 40)
    weight, inputs = (each.double() for each in matrix_and_inputs(tokens))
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
def test_products_in_bf16_move_the_statistics_a_little_and_the_yardstick_not_at_all(tmp_path, monkeypatch):
    model = source("qwen2").bfloat16()
    monkeypatch.setattr(blocks, "has_bf16_instructions", lambda: False)
    exact = calibrated(model, range(100), tmp_path)
    monkeypatch.setattr(blocks, "has_bf16_instructions", lambda: True)
    fast = calibrated(model, range(100), tmp_path)
    assert np.array_equal(fast.answers[0][:], exact.answers[0][:])
    inputs = [each.read_inputs("lm_head").float() for each in (fast, exact)]
    assert 0 < (inputs[0] - inputs[1]).norm() < 0.03 * inputs[1].norm()
    for name, weights in exact.weights.items():
        assert 0.8 < fast.weights[name].sum() / weights.sum() < 1.25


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
def test_calibration_on_another_device_equals_the_cpus(tmp_path, monkeypatch, capsys, gpu, name, dtype):
    monkeypatch.setattr(blocks, "has_bf16_instructions", lambda: False)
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


@pytest.mark.parametrize("tokens", [300, 25], ids=["whole", "by strips"])
def test_rounding_on_another_device_equals_the_cpus(monkeypatch, tokens):
    monkeypatch.setattr(feedback, "_STRIP", 40)
    with OtherDevice() as other:
        found = rounded_on(OTHER, tokens)
    assert other.products
    torch.testing.assert_close(found, rounded_on(device.CPU, tokens), rtol=1e-5, atol=1e-4)


def test_feedback_by_strips_is_stable_on_inputs_that_are_dead_or_nearly_all_alike():
    torch.manual_seed(0)
    inputs = 100 * torch.randn(64, 1) + torch.randn(64, 2048)
    inputs[:, ::7] = 0
    weight = torch.randn(2048, 8)
    scales, _ = rounding.search_scales(weight, GRID, torch.ones(2048), torch.float32)
    found = feedback.Feedback(inputs).round(weight, GRID, scales)
    nearest = rounding.round_to_nearest(weight, GRID, scales)
    errors = [(inputs @ (each * scales.repeat_interleave(32, 0) - weight)).norm() for each in (found, nearest)]
    assert errors[0] < 0.2 * errors[1]
    assert torch.equal(found[::7], nearest[::7])


@pytest.mark.full
def test_a_mixture_is_exported_with_every_step_on_another_device(tmp_path, monkeypatch, capsys, gpu):
    run = device.Devices.run
    steps = []

    def run_on_the_other(devices, work):
        with OtherDevice() as other:
            steps.append(other)
            return run(devices, work)

    gpu()
    monkeypatch.setattr(device.Devices, "run", run_on_the_other)
    model = tiny_model("mixtral", num_local_experts=2, intermediate_size=64, num_hidden_layers=1).bfloat16()
    path = export_model(model, tmp_path, "cpu", quantize="int4", tokenizer=False, progress=False)
    assert Bundle.open(path).manifest.quantization.size_ratio < 0.25
    assert all(step.peak for step in steps)
    assert not capsys.readouterr().err


def test_products_are_in_full_precision_whatever_the_caller_set():
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    torch.set_float32_matmul_precision("medium")
    try:
        during = device.Devices(Progress()).run(lambda _: [setting.fp32_precision for setting in settings])
        after = [setting.fp32_precision for setting in settings]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (during, after) == (["ieee", "ieee"], ["tf32", "bf16"])
