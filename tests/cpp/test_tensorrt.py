"""twostroke-generate on shipped engines, over the stand-in GPU, with the C++ plugins and the kernels' own source."""

import json
import shutil
from itertools import product

import pytest

import twostroke
from benchmarks.gpu.bundles import OTHER_LAYERS
from benchmarks.gpu.cpp import check_tokens
from benchmarks.gpu.devices import WrongResultError
from tests.cpp.gpu_host import STEP_TOKENS, GpuHost
from tests.cpp.programs import flags, without_python
from tests.damage import DAMAGES
from tests.families import family
from tests.helpers import edit_json, lengths, reseal, stored_weight, tokens
from tests.test_quantization import move_a_logit, plant_an_honest_outlier
from tests.tiny import LENGTH, VOCAB, tiny_model
from twostroke.cuda_driver import driver_cuda
from twostroke.export import export_model
from twostroke.parity import check

PROMPTS = [tokens(1), tokens(7), tokens(2 * STEP_TOKENS + 8)]  # three rows, so that a CUDA graph has a filler
SAMPLED = {"do_sample": True, "seed": 7, "temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.01}


@pytest.fixture(scope="module")
def host(tensorrt_root, build, tmp_path_factory):
    """One that remembers its checks from test to test."""
    return GpuHost(build, tmp_path_factory.mktemp("cache"))


@pytest.fixture
def new_host(tensorrt_root, build, tmp_path_factory):
    return GpuHost(build, tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def ship(host, machine, tmp_path_factory):
    def build(path, **options):
        with machine.own_cache(), host.building():
            return twostroke.build(path, tmp_path_factory.mktemp("engines"), **{"sm": 89, "max_batch": 4} | options)

    return build


@pytest.fixture(scope="module")
def llama(exported):
    return exported("llama", "tensorrt")


@pytest.fixture(scope="module")
def engines(ship, llama):
    return ship(llama)


@pytest.fixture
def copied(engines, tmp_path):
    return shutil.copytree(engines, tmp_path / "engines")


def from_python(path, prompts, options):
    with twostroke.load(path, "onnxruntime", device="cpu") as model:
        return [list(result.token_ids) for result in model.generate(prompts, **options)]


def edit_index(folder, part, **changes):
    index = json.loads((folder / "engines.json").read_text())
    edit_json(folder / "engines.json", **{part: index[part] | changes})


@pytest.mark.parametrize(
    "options",
    [
        {},
        SAMPLED,
        {"repetition_penalty": 1.7, "frequency_penalty": 0.5, "logit_bias": {5: 3.0}, "no_repeat_ngram_size": 2},
        # The host chooses these: the first always, and the second for the last token alone.
        SAMPLED | {"suppress_tokens": list(range(3, VOCAB, 9)), "logit_bias": {5: 3.0}},
        {"forced_eos_token_id": 9, "repetition_penalty": 1.7},
    ],
    ids=["greedy", "seeded", "penalties", "many bans", "forced"],
)
def test_unequal_prompts_give_pythons_tokens(host, llama, engines, options):
    options = options | lengths(10)
    assert host.generate(llama, engines, PROMPTS, options) == from_python(llama, PROMPTS, options)


def test_rows_end_apart_and_a_later_group_moves_the_cache(host, llama, engines):
    prompts = [*(tokens(3, seed) for seed in range(4)), tokens(50), tokens(40)]
    endless = from_python(llama, prompts, lengths(8))
    options = {"max_new_tokens": 8, "eos_token_id": [endless[0][2], endless[1][4], endless[3][5]]}
    expected = from_python(llama, prompts, options)
    assert len(set(map(len, expected[:4]))) > 2
    assert host.generate(llama, engines, prompts, options) == expected


@pytest.mark.parametrize(
    ("name", "layout", "kernels"),
    [
        ("gemma3_text", "shared", {"attention"}),
        ("qwen3_5_text", "split", {"attention", "convolution", "gated delta"}),
        ("mixtral", "split", {"attention", "experts"}),
        pytest.param("mamba2", "shared", {"convolution", "gated delta"}, marks=pytest.mark.full),
        pytest.param("mistral", "split", {"attention"}, marks=pytest.mark.full),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_so_do_windows_recurrent_layers_and_experts(host, ship, exported, name, layout, kernels):
    path = exported(name, "tensorrt")
    prompts = [tokens(1), tokens(7), tokens(5 * STEP_TOKENS + 9)]
    found = host.generate(path, ship(path, engines=layout), prompts, lengths(9))
    assert found == from_python(path, prompts, lengths(9))
    assert host.counts.keys() & {"attention", "convolution", "gated delta", "experts"} == kernels


@pytest.mark.full
def test_so_does_a_quantized_model_with_sinks_which_is_held_to_its_mean_error(host, ship, tmp_path):
    source = tiny_model("gpt_oss", hidden_size=64, intermediate_size=64)
    path = export_model(source, tmp_path, "tensorrt", dtype="fp32", quantize="int8", progress=False)
    engines = ship(path)
    assert host.generate(path, engines, PROMPTS, lengths(9)) == from_python(path, PROMPTS, lengths(9))
    plan = json.loads((engines / "engines.json").read_text())["for_cpp"]["check"]
    edit_index(engines, "for_cpp", check=plan | {"mean_tolerance": plan["mean_tolerance"] / 10})
    assert "its mean error is" in host.error(path, engines)


@pytest.mark.full
def test_one_large_error_at_export_excuses_no_other_row(host, ship, tmp_path):
    path = export_model(family("llama"), tmp_path, "tensorrt", dtype="fp32", quantize="int8", progress=False)
    plant_an_honest_outlier(path)
    assert host.generate(path, ship(path), PROMPTS, lengths(1)) == from_python(path, PROMPTS, lengths(1))
    move_a_logit(path, sequence=1, share=0.8)
    assert "at token 0 of the reference's sequence 1" in host.error(path, ship(path))


def test_a_16_bit_model_passes_its_check(host, ship, exported):
    path = exported("llama", "tensorrt", "fp16")
    assert host.generate(path, ship(path), PROMPTS, lengths(1)) == from_python(path, PROMPTS, lengths(1))


def test_a_windows_pages_do_not_grow_with_the_length(host, ship, exported):
    path = exported("phi3", "tensorrt")  # every layer has a window
    engines = ship(path)
    host.generate(path, engines, [tokens(1)], lengths(1))
    peaks = []
    for length in LENGTH // 2, LENGTH - 2:
        host.generate(path, engines, [tokens(length)], lengths(2))
        peaks.append(host.counts["most bytes"])
    assert peaks[0] == peaks[1]


def test_a_decode_step_is_one_replay_that_allocates_nothing_and_downloads_only_tokens(host, llama, engines):
    host.generate(llama, engines, PROMPTS, lengths(1))
    counts = []
    for new_tokens in 4, 9:
        host.generate(llama, engines, PROMPTS, SAMPLED | lengths(new_tokens))
        counts.append(host.counts)
    events = ("replays", "bytes downloaded", "captures", "enqueues", "allocations")
    assert [counts[1][event] - counts[0][event] for event in events] == [5, 5 * 4 * len(PROMPTS), 0, 0, 0]


def test_without_a_graph_it_warns_and_goes_on(host, llama, engines):
    run = host.run(llama, engines, PROMPTS, lengths(4), fault="no capture")
    assert [row["token_ids"] for row in json.loads(run.stdout)] == from_python(llama, PROMPTS, lengths(4))
    assert "warning: decoding runs without a CUDA graph" in run.stderr


def test_when_memory_is_short_fewer_run_at_once_until_one_does_not_fit(host, llama, engines):
    prompts = [tokens(60, seed) for seed in range(3)]
    expected = host.generate(llama, engines, prompts, lengths(3))
    host.generate(llama, engines, prompts[:1], lengths(3))
    one = host.counts["most bytes"]
    assert host.generate(llama, engines, prompts, lengths(3), memory=one * 11 // 10) == expected
    assert "no memory for the cache of" in host.error(llama, engines, *flags(**lengths(150)), memory=one * 11 // 10)
    assert "the GPU is out of memory" in host.error(llama, engines, memory=10_000)


def test_the_check_is_paritys_and_a_pass_is_remembered(new_host, llama, engines, gpu):
    enqueues = []
    for _ in range(2):
        new_host.generate(llama, engines, [tokens(5)], lengths(1))
        enqueues.append(new_host.counts["enqueues"])
    assert enqueues[0] > enqueues[1] == 1
    plan = json.loads((engines / "engines.json").read_text())["for_cpp"]["check"]
    assert {each for rows in plan["tolerances"] for each in rows} == {check(llama).tolerance}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        *((fault, "does not give torch's answers") for fault in ("a scale 1% off", "decoding forgets")),
        *((fault, "chooses other tokens") for fault in ("no bias", "no penalty", "no ban", "another seed")),
    ],
)
def test_a_gpu_that_fails_the_check_is_never_used(new_host, llama, engines, fault, words):
    for _ in range(2):
        assert words in new_host.error(llama, engines, fault=fault)


def test_a_pass_does_not_count_for_other_engines(host, ship, llama, engines, tmp_path):
    host.generate(llama, engines, [tokens(5)], lengths(1))
    assert "torch's answers" in host.error(llama, ship(llama, engines="shared"), fault="a scale 1% off")
    changed = shutil.copytree(llama, tmp_path / "bundle")
    stored_weight(changed, "lm_head")[:] = float("nan")
    reseal(changed)
    assert "built for another bundle" in host.error(changed, engines)
    assert "nan, and torch's is" in host.error(changed, ship(changed))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"fault": "no GPU"}, "CUDA finds no GPU (CUDA_ERROR_NO_DEVICE)"),
        ({"sm": 75}, "needs sm_80 or later"),
        ({"sm": 90}, "are for sm_89, not Stand-in, sm_90"),
        ({"cuda": 12}, "is for CUDA 13, and this machine's driver runs only CUDA 12"),
        ({"fault": "no context"}, "the GPU is out of memory"),
        *(({"fault": f"enqueue {n}"}, "TensorRT could not run its engine: A layer failed.") for n in (1, 2)),
        ({"fault": "bad address"}, "CUDA could not finish a step"),
        ({"fault": "NaN"}, "NaN or infinite logits"),
    ],
    ids=lambda each: str(*each.values()) if isinstance(each, dict) else "",
)
def test_a_failure_of_cuda_or_tensorrt_is_one_error(host, llama, engines, settings, words):
    host.generate(llama, engines, [tokens(5)], lengths(1))
    assert words in host.error(llama, engines, *flags(**lengths(4)), **settings)


def test_after_a_failed_step_the_model_goes_on_from_any_thread(host, build, llama, engines):
    (expected,) = host.generate(llama, engines, [[5, 6]], lengths(4))
    run = build.run(llama, engines, program="stand_in/twice", **host.environment(fault="enqueue 2"))
    failure, second = run.stdout.splitlines()
    assert "A layer failed" in failure
    assert list(map(int, second.split())) == expected


def test_a_failure_inside_a_capture_ends_it(host, llama, engines):
    expected = host.generate(llama, engines, [tokens(5)], lengths(4))
    assert host.generate(llama, engines, [tokens(5)], lengths(4), fault="enqueue 3") == expected
    assert "replays" not in host.counts


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *product(["decode.engine", "kernels-sm89.so"], [*DAMAGES, "missing"]),
        *product(["engines.json"], ["truncated", "empty", "missing"]),
    ],
)
def test_a_damaged_folder_is_refused(host, llama, copied, name, damage):
    file = copied / name
    if damage == "missing":
        file.unlink()
    else:
        file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert str(copied) in host.error(llama, copied)


@pytest.mark.parametrize(
    ("part", "changes", "words"),
    [
        ("spec", {"tensorrt": "tensorrt_rtx 1.7.1.116"}, "built with tensorrt_rtx 1.7.1.116, and this is tensorrt"),
        ("for_cpp", {"kernels_header": "0"}, "another twostroke release"),
        ("for_cpp", {"table_width": 11}, "give page_table its shape: It is outside the profile."),
    ],
    ids=["tensorrt", "release", "profile"],
)
def test_a_folder_for_something_else_is_refused(host, llama, copied, part, changes, words):
    edit_index(copied, part, **changes)
    assert words in host.error(llama, copied)


def test_engines_for_any_card_take_its_familys_kernels(host, ship, llama):
    engines = ship(llama, sm=None)
    assert host.generate(llama, engines, PROMPTS[:1], lengths(2), sm=86) == from_python(llama, PROMPTS[:1], lengths(2))
    assert "holds no kernels for sm_90" in host.error(llama, engines, sm=90)


def test_what_the_engines_cannot_do_is_refused(host, build, llama, engines):
    assert "built for max_batch=4" in host.error(llama, engines, "--max-batch", "5")
    assert "there is no GPU 1" in host.error(llama, engines, "--device", "1")
    assert "needs its engines" in build.error(llama, "--token-ids", "5")


@pytest.mark.skipif(driver_cuda() is not None, reason="this machine has NVIDIA's driver")
def test_with_no_driver_a_cpu_bundle_still_runs(build, exported, llama, engines):
    assert "cannot load NVIDIA's driver" in build.error(llama, "--engines", engines, "--token-ids", "5")
    (row,) = build.generate(exported(), PROMPTS[:1], **lengths(2))
    assert [row["token_ids"]] == from_python(exported(), PROMPTS[:1], lengths(2))


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["llama", *OTHER_LAYERS])
def test_the_gpu_checks_section_passes(new_host, build, machine, model_type):
    with machine.own_cache(), new_host.building():
        check_tokens(build.program, without_python(**new_host.environment()), model_type, 89)


@pytest.mark.full
def test_and_fails_without_a_cuda_graph(new_host, build, machine):
    with machine.own_cache(), new_host.building(), pytest.raises(WrongResultError, match="CUDA graph"):
        check_tokens(build.program, without_python(**new_host.environment(fault="no capture")), "llama", 89)
