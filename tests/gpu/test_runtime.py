"""What the GPU backends promise beyond the conformance suite, over the stand-ins."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import tensorrt_rtx as trt

import twostroke
from tests.families import family
from tests.gpu import engine, plugins
from tests.gpu.driver import STREAM
from tests.helpers import assert_close, edit_graph, lengths, python, tokens, torch_logits
from tests.test_parity import swap_keys_and_values
from twostroke import TwostrokeError
from twostroke.doctor import best_target
from twostroke.parity import check
from twostroke.runtime.backends.gpu import Device
from twostroke.runtime.backends.onnxruntime.session import CPU, CUDA
from twostroke.runtime.backends.tensorrt import library, pool, staging
from twostroke.runtime.batch import Batch, Chunk

PROMPTS = [tokens(5), tokens(20), tokens(1)]
SAMPLED = {"do_sample": True, "seed": 3, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}


@pytest.fixture
def path(exported):
    return exported("llama", "tensorrt")


@pytest.mark.parametrize("more", [{}, {"presence_penalty": 0.7, "frequency_penalty": -0.5, "logit_bias": {9: 4}}])
def test_the_device_samples_the_tokens_that_the_host_does(gpu, path, exported, more):
    prompts, options = [*PROMPTS, tokens(9), tokens(2)], SAMPLED | lengths(12) | more
    with twostroke.load(path, max_batch=3) as model:
        assert model.generate(prompts, **options) == twostroke.load(exported()).generate(prompts, **options)


def test_a_steady_step_is_one_replay_that_allocates_nothing_and_moves_no_logits(gpu, path):
    driver = gpu.driver
    with twostroke.load(path) as model:
        model.generate(PROMPTS, **SAMPLED, **lengths(3))
        model.generate(PROMPTS[0], **lengths(3))
        steps = []  # the driver's counts before each

        def launch(*arguments, launch=model._engine.core.backend.launch):
            steps.append((driver.allocations, driver.replays, len(driver.transfers)))
            return launch(*arguments)

        with mock.patch.object(model._engine.core.backend, "launch", launch):
            model.generate(PROMPTS[0], **SAMPLED, **lengths(40))
        (allocations, replays, transfers), remaining = steps[2], len(steps) - 2
        del driver.transfers[:transfers]
        assert (driver.allocations, driver.replays - replays) == (allocations, remaining)
        block = model._engine.core.backend._staging._block.nbytes
        assert block <= 8448
        assert max(size for size in driver.transfers if size != block) <= 16
        # Up and down, a row of the table for each new page, and the download of the step that was still running.
        assert len(driver.transfers) <= 2 * remaining + 3 + 1


def test_the_pool_grows_under_live_sequences(gpu, path, exported, monkeypatch):
    monkeypatch.setattr(pool, "_FIRST_PAGES", 2)
    with twostroke.load(path) as model:
        assert model.generate(PROMPTS, **lengths(30)) == twostroke.load(exported()).generate(PROMPTS, **lengths(30))
        assert 8 <= model._engine.core.backend.pools.pages.size <= 20


def test_running_out_of_memory_says_what_to_lower_and_the_model_goes_on(gpu, path, monkeypatch):
    monkeypatch.setattr(pool, "_FIRST_PAGES", 2)
    with twostroke.load(path) as model:
        expected = model.generate(tokens(3), **lengths(5))
        gpu.driver.total = sum(each.size for each in gpu.driver.device_memory.values()) + 80_000
        with pytest.raises(TwostrokeError, match="no memory left"):
            model.generate(tokens(100))
        assert model.generate(tokens(3), **lengths(5)) == expected
        gpu.driver.total = 2**32
        assert_close(model.forward(tokens(100)), torch_logits(family("llama"), tokens(100)))


@pytest.mark.parametrize("free_bytes_lie", [False, True])
def test_a_pool_that_cannot_grow_evicts_idle_pages_and_goes_on(gpu, path, exported, monkeypatch, free_bytes_lie):
    monkeypatch.setattr(pool, "_FIRST_PAGES", 6)
    rounds = [[tokens(17 + 3 * turn + row)[::-1] for row in range(3)] for turn in range(3)]
    expected = [twostroke.load(exported()).generate(prompts, **lengths(20)) for prompts in rounds]
    with twostroke.load(path) as model:
        gpu.driver.total = sum(each.size for each in gpu.driver.device_memory.values())
        if free_bytes_lie:  # as when another process takes them first
            monkeypatch.setattr(Device, "free_bytes", lambda _: 2**32)
        assert [model.generate(prompts, **lengths(20)) for prompts in rounds] == expected
        assert model._engine.core.backend.pools.pages.size == 6


def test_beams_that_a_short_pool_cannot_hold_fail_and_run_once_memory_is_back(gpu, path, exported, monkeypatch):
    monkeypatch.setattr(pool, "_FIRST_PAGES", 5)
    options = lengths(24) | {"num_beams": 3}
    with twostroke.load(path) as model, model.prefill([tokens(2)]):  # with a state open, it is never without requests
        gpu.driver.total = sum(each.size for each in gpu.driver.device_memory.values())
        with pytest.raises(TwostrokeError, match="no memory left"):
            model.generate(tokens(30), **options)
        gpu.driver.total = 2**32
        expected = twostroke.load(exported()).generate(tokens(30), **options)
        assert model.generate(tokens(30), **options).token_ids == expected.token_ids


def test_rtx_compiles_nothing_again_at_the_next_load(gpu, path):
    for _ in range(2):
        before = engine.RuntimeCache._compiled
        with twostroke.load(path) as model:
            model.generate([tokens(77), tokens(4)], **lengths(3))
        compiled = engine.RuntimeCache._compiled - before
    assert before > 0
    assert compiled == 0


@pytest.mark.parametrize("ending", ["close", "drop", "failed load"])
def test_everything_is_given_back(gpu, path, ending):
    driver = gpu.driver
    twostroke.load(path).close()
    gc.collect()
    held = [set(each) for each in (driver.device_memory, driver.pinned_memory, driver.graphs)]
    if ending == "failed load":
        with pytest.raises(TwostrokeError, match="cache_bytes"):
            twostroke.load(path, cache_bytes=1)
    else:
        with ThreadPoolExecutor(1) as worker:  # loaded on one thread, used on a second, and closed on the first
            model = twostroke.load(path)
            assert worker.submit(lambda: (model.generate(PROMPTS, **lengths(3)), driver.depth)).result()[1] == 0
        if ending == "close":
            model.close()
        else:
            model = None
            gc.collect()
    assert [set(each) for each in (driver.device_memory, driver.pinned_memory, driver.graphs)] == held
    assert driver.depth == 0


def test_a_fault_in_a_kernel_ends_the_model(gpu, path):
    with twostroke.load(path) as model:
        gpu.driver.has_faulted = True
        with pytest.raises(TwostrokeError, match=r"illegal memory access.*Restart the process"):
            model.generate(PROMPTS)
        gpu.driver.has_faulted = False
        with pytest.raises(TwostrokeError, match="closed"):
            model.generate(PROMPTS)


def test_a_graph_that_cannot_be_captured_says_so(gpu, path):
    with twostroke.load(path) as model:
        expected = model.generate(tokens(3), **lengths(4))
    gpu.driver.can_capture = False
    with twostroke.load(path) as model, pytest.warns(UserWarning, match="without a CUDA graph"):
        assert model.generate(tokens(3), **lengths(4)) == expected


@pytest.mark.parametrize(
    ("chunk", "words"),
    [
        (Chunk([320], 0, [0], [0]), "token id"),
        (Chunk([1], 0, [10**6], [0]), "page"),
        (Chunk([1], 16, [0], [0]), "sequence length"),
        (Chunk([1], 0, [0], [1]), "logit index"),
    ],
)
def test_a_bad_batch_is_stopped_before_the_launch(gpu, path, chunk, words):
    with twostroke.load(path) as model, pytest.raises(TwostrokeError, match=words):
        model._engine.core.backend.run(Batch.pack([chunk]))


def test_a_false_from_tensorrt_raises_with_its_reason(gpu, path, monkeypatch):
    with twostroke.load(path) as model:
        monkeypatch.setattr(engine.Context, "set_input_shape", lambda self, *_: self._verdict(False, "its own words"))
        with pytest.raises(TwostrokeError, match="its own words"):
            model.generate([1])


@pytest.mark.full
def test_engines_that_fail_parity_are_not_published(gpu, path, tmp_path):
    bundle = shutil.copytree(path, tmp_path / "bundle")
    edit_graph(bundle, "decode.onnx", swap_keys_and_values)
    before = set(gpu.cache.glob("engines-*"))
    for attempt in (lambda: twostroke.build(bundle, tmp_path / "out"), lambda: twostroke.load(bundle)):
        with pytest.raises(TwostrokeError, match="does not give torch's answers"):
            attempt()
    assert set(gpu.cache.glob("engines-*")) == before
    assert not (tmp_path / "out").exists()
    assert check(bundle, family("llama")).first_divergence.module == "model.layers.1.self_attn"
    with pytest.raises(TwostrokeError, match="does not give torch's answers"):
        twostroke.load(bundle)


def test_a_sampler_that_disagrees_with_the_host_is_not_used(gpu, path, monkeypatch):
    monkeypatch.setattr(staging.Staging, "_seen_row", lambda *_: -1)
    with pytest.raises(TwostrokeError, match="chooses other tokens"):
        twostroke.load(path, max_batch=1, max_length=7)


def test_shipped_engines_are_checked_at_their_first_load_and_fit_only_their_bundle(
    machine, path, exported, tmp_path, capsys
):
    with machine.own_cache():
        out = twostroke.build(path, tmp_path / "out", attention="native", max_batch=2, max_length=30)
    with machine.plugged_in():
        for first in (True, False):
            capsys.readouterr()
            with twostroke.load(path, engines=out) as model:
                assert ("checking" in capsys.readouterr().err, model.max_length) == (first, 30)
        assert check(path, engines=out).backend == "tensorrt on Stand-in"
        with pytest.raises(TwostrokeError, match="max_batch=2"):
            twostroke.load(path, engines=out, max_batch=3)
        with pytest.raises(TwostrokeError, match="another bundle"):
            twostroke.load(exported("gemma2", "tensorrt"), engines=out)
        (out / "decode.engine").write_bytes(b"cut")
        with pytest.raises(TwostrokeError, match="truncated or changed"):
            twostroke.load(path, engines=out)


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "fp16"), ("qwen3_moe", "bf16")])
def test_16_bit_engines_pass_parity_in_16_bit_arithmetic(gpu, exported, name, dtype):
    report = check(exported(name, "tensorrt", dtype))
    assert report.passed
    assert report.max_rel_error > 1e-4


def test_the_plugin_is_right_when_past_and_present_are_apart(gpu, path):
    library.load_tensorrt().use_kernels(90)
    driver, plugin = gpu.driver, plugins.create_plugin(scale=1.0, window=0, softcap=0.0, causal=1, cached=1)
    with driver.active():
        blocks = [driver.mem_alloc(4 * 16 * 32) for _ in range(4)]
    caches = [np.asarray(block).view(np.float32).reshape(1, 16, 1, 32) for block in blocks]
    caches[0][0, 0], caches[1][0, 0] = 0, 3
    new, output = np.ones((1, 1, 32), np.float32), np.empty((1, 1, 32), np.float32)
    inputs = [0 * new, new, new, np.int32([0, 1]), *caches[:2], np.int32([1]), np.int32([[0]])]
    with pytest.warns(UserWarning, match="copies the cache"), driver.active():
        driver.submit(STREAM, lambda: plugins.enqueue(plugin, inputs, [output, *caches[2:]], STREAM))
    assert (output == 2).all()
    assert caches[3][0, :2, 0, 0].tolist() == [3, 1]
    assert np.isnan(caches[1][0, 1]).all()
    with driver.active():
        for block in blocks:
            block.free()


def test_the_plugin_does_not_index_by_the_builders_made_up_inputs(gpu):
    library.load_tensorrt().use_kernels(89)
    plugin = plugins.create_plugin(for_builder=True, scale=1.0, window=0, softcap=0.0, causal=1, cached=1)
    new, cache, wild = np.ones((1, 1, 32), np.float32), np.ones((1, 16, 1, 32), np.float32), np.int32([2**30])
    inputs = [new, new, new, np.repeat(wild, 2), cache, cache, wild, wild[None]]
    with mock.patch.object(gpu.driver, "submit") as submit:
        plugins.enqueue(plugin, inputs, [new.copy(), cache, cache], STREAM)
    submit.assert_not_called()


def test_the_cuda_target_never_runs_on_the_cpu_unasked(machine, exported):
    path = exported("llama", "cuda", "fp16")
    with pytest.raises(TwostrokeError, match=r"was not run.*onnxruntime-gpu"):
        twostroke.load(path)
    assert check(path, device="cpu").passed
    with machine.plugged_in():
        machine.provider_of = lambda op_type: CPU if op_type == "GroupQueryAttention" else CUDA
        with pytest.raises(TwostrokeError, match="GroupQueryAttention on the CPU"):
            twostroke.load(path)
        machine.provider_of = lambda _: CUDA
        with twostroke.load(path) as model:
            assert_close(model.forward(tokens(9)), torch_logits(family("llama"), tokens(9)), 1e-2)


def test_doctor_and_the_default_target_follow_the_machine(machine, cli):
    assert "pycuda is not installed" in cli("doctor")[1]
    assert best_target() == "cpu"
    with machine.plugged_in():
        assert "Stand-in, sm_89" in cli("doctor")[1]
        assert best_target() == "tensorrt"


def test_importing_and_running_on_the_cpu_touch_no_gpu_package(exported):
    code = "import twostroke.cli; twostroke.load(sys.argv[1]).generate([1])\n"
    code += "assert not {'pycuda', 'cuda', 'tensorrt', 'tensorrt_rtx'} & set(sys.modules)"
    assert python(code, exported()).returncode == 0


@pytest.mark.parametrize(
    ("stand_in", "real"),
    [
        (engine.Engine, trt.ICudaEngine),
        (engine.Context, trt.IExecutionContext),
        (engine.RuntimeConfig, trt.IRuntimeConfig),
        (engine.Runtime, trt.Runtime),
    ],
)
def test_the_stand_ins_offer_nothing_that_tensorrt_lacks(stand_in, real):
    assert {name for name in dir(stand_in) if not name.startswith("_")} <= set(dir(real))
