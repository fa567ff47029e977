"""The kernels' sections of `make gpu-check`, with the host build and torch's CPU tensors where the GPU would be."""

from dataclasses import replace
from itertools import islice, pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.bias import causal_lower_right

from benchmarks.gpu import attention_rivals, attention_speed, correctness, experts_speed, sampling_speed
from benchmarks.gpu.attention_workload import Heads, Row, Workload
from benchmarks.gpu.devices import WrongResultError
from benchmarks.gpu.machine import Machine, NotRunError
from tests.kernels.host import host_library

SHAPES = {"grouped": Heads(4, 2, 32), "plain": Heads(2, 2, 32)}
BATCHES = {
    "decode": [Row(1, 40)] * 2,
    "ragged": [Row(1, 40), Row(1, 3)],
    "guess": [Row(3, 40)],
    "mixed": [Row(1, 20), Row(17, 33)],
    "prompts": [Row(5, 5), Row(9, 9)],
    "prompt": [Row(18, 18)],
}


@pytest.fixture
def machine():
    """Its torch.cuda takes only what the real one does. A graph's work runs as it is captured, and a replay is 1 ms."""
    cuda = SimpleNamespace(
        **{name: mock.create_autospec(getattr(torch.cuda, name)) for name in ("CUDAGraph", "synchronize", "Event")},
        graph=mock.create_autospec(torch.cuda.graph),
    )
    cuda.graph.return_value = mock.MagicMock(**{"__exit__.return_value": False})
    cuda.Event.return_value.elapsed_time.return_value = 1.0
    machine = Machine(60)
    machine.torch, machine.where = SimpleNamespace(cuda=cuda), "cpu"
    machine.library, machine.l2_bytes = host_library(), 8192
    return machine


@pytest.fixture
def rivals(monkeypatch):
    """torch's reference attention plays each backend, and the operator for packed sequences, under its real schema."""

    def packed(query, key, value, query_offsets, key_offsets, most_queries, most_keys, dropout, is_causal, *_, **__):
        assert (query_offsets.dtype, key_offsets.dtype, dropout, is_causal) == (torch.int32, torch.int32, 0, True)
        assert (most_queries, most_keys) == (query_offsets.diff().max(), key_offsets.diff().max())
        outputs = []
        for new, own in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True):
            inputs = [each.transpose(0, 1) for each in (query[slice(*new)], key[slice(*own)], value[slice(*own)])]
            mask = causal_lower_right(inputs[0].shape[1], inputs[1].shape[1])._materialize()
            outputs.append(attention_rivals.scaled_dot_product_attention(*inputs, mask, enable_gqa=True))
        return torch.cat(outputs, 1).transpose(0, 1), *(torch.empty(0) for _ in range(4))

    monkeypatch.setattr(attention_rivals, "BACKENDS", dict.fromkeys(attention_rivals.BACKENDS, SDPBackend.MATH))
    with torch.library._scoped_library("aten", "IMPL") as operators:
        operators.impl("_flash_attention_forward", packed, "CPU")
        yield


@pytest.mark.parametrize(
    ("section", "sizes", "words"),
    [
        (attention_speed.decode, (SHAPES, BATCHES), "speed-up on the best"),
        (attention_speed.prefill, (SHAPES, BATCHES), "on cuDNN"),
        (sampling_speed.sampling, ([300],), "1.00 (target 3 MISSED)"),
    ],
    ids=["decode", "prefill", "sampling"],
)
def test_a_speed_section_checks_what_it_times(machine, rivals, capsys, section, sizes, words):
    machine.microseconds = lambda *works, is_warm=False: (works[-1](), 1.0)[1]
    for _, case in section(machine, *sizes):
        assert words in case()
    assert "without" not in capsys.readouterr().out

    machine.microseconds = lambda *works, is_warm=False: 1.0  # as if the graph had captured nothing
    for _, case in islice(section(machine, *sizes), 2):
        with pytest.raises(WrongResultError):
            case()


@pytest.mark.parametrize("shape", SHAPES.values(), ids=list(SHAPES))
@pytest.mark.parametrize("rows", BATCHES.values(), ids=list(BATCHES))
def test_every_form_of_every_rival_gives_the_answer(machine, rivals, shape, rows):
    workload = Workload(machine, shape, rows)
    workload.copies = 1
    for backend in attention_rivals.BACKENDS:
        for make in attention_rivals._forms(workload, backend):
            assert attention_rivals._time(workload, make()) == 100  # a tenth of a replay


def test_a_rival_that_refuses_or_is_wrong_is_named_and_left_out(machine, capsys):
    workload = Workload(machine, SHAPES["plain"], BATCHES["decode"])
    assert list(attention_rivals.time_rivals(workload)) == ["flash"]  # the one that the CPU has
    assert "without cuDNN: No viable backend" in capsys.readouterr().out
    workload.expected += 1
    assert not attention_rivals.time_rivals(workload)
    assert "without flash: it differs" in capsys.readouterr().out


def test_a_timing_goes_round_more_keys_than_l2_holds(machine):
    workload = Workload(machine, SHAPES["plain"], [Row(1, 16)])
    with mock.patch.object(machine.device, "launch", wraps=machine.device.launch) as launch:
        workload.time_ours()
    caches = {call.args[0].key_cache for call in launch.call_args_list}
    assert len(caches) * workload.cache_bytes >= 4 * machine.l2_bytes > workload.cache_bytes


def test_the_bandwidth_target_holds_from_a_large_cache_up(machine, monkeypatch):
    machine.microseconds = lambda *works, is_warm=False: (works[0](), 1.0)[1]
    monkeypatch.setattr(attention_speed, "LARGE_CACHE", 20_480)
    cases = attention_speed.decode(machine, {"": SHAPES["plain"]}, {"large": BATCHES["decode"], "": BATCHES["guess"]})
    assert ["rate 0.08 (target 0.85 MISSED)" in case() for _, case in cases] == [True, False]


def test_the_kernels_cases_run_on_the_machines_device(machine):
    some = list(correctness.kernels(machine))[:100:40]
    for _, case in some:
        case()
    machine.device.launch = lambda call: None
    with pytest.raises(WrongResultError):
        some[0][1]()


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("echo 9 checks passed", None),
        ("echo 9 checks passed; echo Invalid read; exit 1", WrongResultError),
        ("echo Device not supported; exit 1", NotRunError),
        ("echo ========= COMPUTE-SANITIZER; /bin/sleep 60", NotRunError),
        ("echo ========= Invalid read; /bin/sleep 60", WrongResultError),
    ],
)
def test_compute_sanitizers_verdict_is_passed_on(machine, tmp_path, monkeypatch, script, error):
    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    if "sleep" in script:
        monkeypatch.setattr(correctness, "TOOL_SECONDS", 1)
    _, case = next(correctness.compute_sanitizer(machine))
    if error is None:
        case()
    else:
        with pytest.raises(error):
            case()


def test_the_experts_are_timed_in_every_width_of_weights(machine):
    machine.microseconds = lambda *works: (works[-1](), 1.0)[1]
    layer = replace(experts_speed.LAYER, width=64, inner=64, experts=9)
    figures = [case() for _, case in experts_speed.experts(machine, layer, counts=[2])]
    assert len(figures) == 3
    assert all("share of a copy's rate" in each for each in figures)
