"""Serving on Ray. What starts Ray is in the `inside_` files, which run in a network namespace."""

import os

import pytest

from tests.helpers import python
from tests.server.ray.namespace import run_inside
from twostroke import TwostrokeError
from twostroke.server.ray.affinity import conversation_id
from twostroke.server.ray.sizing import Replicas, share_of_cores
from twostroke.server.settings import KEY_VARIABLE, Settings

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
COMPLETIONS = "/v1/completions"
SYSTEM = {"role": "system", "content": "Be brief."}
LATER = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]


@pytest.fixture(autouse=True)
def ray_cannot_start_here(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the command sets Ray's variables
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started outside a namespace"))


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.full
def test_a_cluster_that_the_command_starts(exported):
    run_inside("inside_own_cluster.py", exported())


@pytest.mark.full
def test_a_cluster_of_two_nodes(exported):
    on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}
    run_inside("inside_two_nodes.py", exported(), RAY_worker_niceness="0", **on_loopback)


@pytest.mark.parametrize(
    ("route", "first", "later", "other"),
    [
        (CHAT, [SYSTEM, user("a")], [SYSTEM, user([{"type": "text", "text": "a"}]), *LATER], [SYSTEM, user("b")]),
        (RESPONSES, "a", [user("a"), *LATER], "b"),
        (COMPLETIONS, "a" * 300, ["a" * 300 + "more"], "b" * 300),
        (COMPLETIONS, [1] * 70, [[1] * 70 + [2]], [2] * 70),
    ],
)
def test_a_conversation_keeps_its_id_and_shares_it_with_no_other(route, first, later, other):
    field = {CHAT: "messages", RESPONSES: "input", COMPLETIONS: "prompt"}[route]

    def identify(value, tenant="one", **more):
        return conversation_id(tenant, {field: value, **more}, route)

    assert identify(first) == identify(later)
    assert len({identify(first), identify(other), identify(first, "two"), identify(first, cache_salt="s")}) == 4
    assert identify(first, prompt_cache_key="k") == identify(other, prompt_cache_key="k")
    for malformed in None, 1, [], [[]], [None], {}, [{"content": [1, {"text": 2}]}], [[{}]]:
        assert identify(malformed, model=malformed)


@pytest.mark.parametrize(
    ("nodes", "replicas", "on_gpu", "share"),
    [
        ([{"CPU": 16}], 3, False, 5),
        ([{"CPU": 8}, {"CPU": 8}], 3, False, 4),
        ([{}, {"CPU": 8}], 1, False, 8),
        ([{"CPU": 2}], 5, False, 1),
        ([{"CPU": 64}, {"CPU": 24, "GPU": 4}], 2, True, 6),
        ([{"CPU": 64}], 2, True, 1),
    ],
)
def test_a_replicas_share_of_the_cores_fits_the_nodes(nodes, replicas, on_gpu, share):
    assert share_of_cores(nodes, replicas, on_gpu) == share


def test_a_replica_of_a_gpu_bundle_takes_one_gpu(exported):
    from twostroke.server.ray.deployment import replica_resources

    def gpus(bundle, **options):
        settings = Settings(bundles=(str(bundle),), load_options={"threads": 2, **options})
        return replica_resources(settings, Replicas(1, 1))["num_gpus"]

    for_gpu = exported(target="cuda", dtype="fp16")
    assert [gpus(for_gpu), gpus(for_gpu, device="cpu"), gpus(exported())] == [1, 0, 0]


def test_mistakes_are_named_before_ray_starts(tiny, cli):
    for arguments, words in (
        (["--replicas", 0], "a number from 1"),
        (["--replicas", "3-2"], "rising range"),
        (["--replicas", 2, "--host", "0.0.0.0"], "needs a key"),
        (["--replicas", 2, "--device", "cuda:1"], "CUDA_VISIBLE_DEVICES"),
        (["--replicas", 2, "--threads", 0], "threads must be a whole number from 1"),
        (["--replicas", 2, "--threads", 5000], "from 1 to 4,096"),
        (["--replicas", 2, "--max-batch", -1], "max_batch must be a whole number from 1"),
        (["--ray-address", "local"], "HOST:PORT or auto"),
        (["--ray-address", "ray://127.0.0.1:1"], "HOST:PORT or auto"),
    ):
        status, _, err = cli("serve", tiny, "--port", 0, *arguments)
        assert status == 1, err
        assert words in err, err


def test_a_serve_config_holds_no_key_and_its_gateway_wants_one(tiny):
    from twostroke.server.ray.builder import Gateway, build

    with pytest.raises(TwostrokeError, match=KEY_VARIABLE) as raised:
        build({"bundles": [str(tiny)], "api_keys": ["hunter2"]})
    assert "hunter2" not in str(raised.value)
    os.environ.pop(KEY_VARIABLE, None)
    with pytest.raises(TwostrokeError, match="allow_keyless"):
        Gateway(None, Settings(bundles=()))


def test_replicas_name_their_extra(tiny):
    code = "sys.modules['ray'] = None; from twostroke.cli import main; sys.exit(main(sys.argv[1:]))"
    run = python(code, "serve", tiny, "--replicas", "2")
    assert run.returncode == 1
    assert ".[ray]" in run.stderr
