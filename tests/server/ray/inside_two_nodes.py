"""`--ray-address`, and then the example config, on one cluster of two nodes. These run in order."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle, product, repeat
from pathlib import Path

import httpx2
import openai
import pytest
import ray
import yaml
from ray.cluster_utils import Cluster

import twostroke
from tests.server.ray.namespace import files_with, folder_inside
from tests.server.running import HELLO, Clients, command, eventually, serving
from twostroke.server.ray.cluster import without_api_server
from twostroke.server.settings import KEY_VARIABLE

FOLDER = folder_inside()
TINY = FOLDER / "tiny"
GATE = FOLDER / "gate"
KEY = "hunter2-node"
BATCH = 4
QUEUE = 10
LONG = {"prompt": "the", "max_tokens": 150, "ignore_eos": True}
PATIENCE = 240


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, without_api_server():
        patch.setenv(KEY_VARIABLE, KEY)
        nodes = Cluster()
        for _ in range(2):
            nodes.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
    ray.init(nodes.address, log_to_driver=False)
    yield nodes
    ray.shutdown()
    nodes.shutdown()


@pytest.fixture(scope="module")
def server(cluster):
    arguments = ["--replicas", 2, "--ray-address", cluster.address, "--max-batch", BATCH, "--max-queue", QUEUE]
    with command(FOLDER / "log", TINY, *arguments) as clients:
        yield clients


@pytest.fixture(scope="module")
def model():
    with twostroke.load(TINY, threads=1) as loaded:
        yield loaded


def serve_details():
    """What Ray's dashboard shows."""
    return ray.get(ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve").get_serve_instance_details.remote())


def replicas():
    """Serve's record of each one that is running."""
    (application,) = serve_details()["applications"].values()
    return [each for each in application["deployments"]["Replica"]["replicas"] if each["state"] == "RUNNING"]


def inside(replica, function):
    """Calls it in the replica's process, with its Service and its model."""

    def call(actor):
        service = actor._replica_impl._user_callable_wrapper.user_callable._service
        return function(service, service.models.decoders[0].model)

    return ray.get(ray.get_actor(replica["actor_name"], "serve").__ray_call__.remote(call), timeout=60)


def queues():
    return [inside(each, lambda service, _: service.queued) for each in replicas()]


@contextmanager
def gated(gate=GATE):
    """Each replica takes three more steps, and then none until the block ends."""

    def hold(_, model):
        backend = model._engine.core.backend
        steps = []

        def run(*arguments):
            steps.append(None)
            while len(steps) > 3 and gate.exists():
                time.sleep(0.02)
            return type(backend).run(backend, *arguments)

        backend.run = run

    gate.touch()
    for replica in replicas():
        inside(replica, hold)
    try:
        yield
    finally:
        gate.unlink()


def streamed(server, prompt):
    fields = {"max_tokens": 20, "temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
    # Strict validation refuses the null finish_reason that OpenAI's own chunks have.
    client = server.client.with_options(timeout=PATIENCE, _extra_kwargs={"_strict_response_validation": False})
    return "".join(chunk.choices[0].text for chunk in client.completions.create(model="tiny", prompt=prompt, **fields))


def expected(model, prompt):
    return model.generate(prompt, max_new_tokens=20, do_sample=False, eos_token_id=[]).text


def test_both_nodes_give_the_python_apis_answers(server, model):
    assert len({each["node_id"] for each in replicas()}) == 2
    assert [inside(each, lambda service, _: service.settings.load_options["threads"]) for each in replicas()] == [1, 1]
    for first in range(20, 36):
        assert streamed(server, [first, 7, 8]) == expected(model, [first, 7, 8])
    for replica in replicas():
        assert server.metric("twostroke_tokens_total", replica=replica["replica_id"], kind="completion") > 0
    text = model.chat(HELLO, max_new_tokens=16, do_sample=False).text
    fields = {"model": "tiny", "input": HELLO, "max_output_tokens": 16, "temperature": 0}
    assert server.client.responses.create(**fields).output_text == text
    assert list(server.client.responses.create(**fields, stream=True))[-1].response.output_text == text


def test_rays_record_of_the_command_has_no_arguments(server):
    commands = {job["DriverPid"]: job["Entrypoint"] for job in ray._private.state.jobs()}
    assert commands[server.process.pid] == "twostroke serve"


def test_no_web_page_can_drive_it(server):
    for headers in {"origin": "https://page.example"}, {"host": "page.example"}:
        assert server.http.post("/v1/completions", json=LONG, headers=headers).status_code == 403


def turn_of(route, conversation, turn):
    if route == "completions":
        return {"prompt": [20 + conversation, *range(10, 80 + 20 * turn)], "max_tokens": 1}
    messages = [{"role": "user", "content": f"{conversation} {route[0]} the quick brown fox"}]
    messages += [{"role": "assistant", "content": "jumps"}, {"role": "user", "content": "over"}] * turn
    return (
        {"input": messages, "max_output_tokens": 1} if route == "responses" else {"messages": messages, "max_tokens": 1}
    )


@pytest.mark.parametrize("route", ["chat/completions", "responses", "completions"])
def test_conversations_get_more_prefix_hits_than_by_round_robin(server, route):
    def cached(servers):
        total = 0
        # Three conversations at a time, which one replica's small cache holds wherever the hash puts them.
        for first, turn in product((0, 3, 6), range(3)):
            for conversation in range(first, first + 3):
                answer = next(servers).http.post(f"/v1/{route}", json=turn_of(route, conversation, turn))
                usage = answer.raise_for_status().json()["usage"]
                details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
                total += details["cached_tokens"] if turn else 0
        return total

    with serving(TINY) as first, serving(TINY) as second, serving(TINY) as alone:
        round_robin = cached(cycle([first, second]))
        best = cached(repeat(alone))
    routed = cached(repeat(server))
    print(f"{route}: {routed} cached tokens, {round_robin} by round robin, {best} on one server")
    assert routed > (round_robin + best) / 2  # which routing at random does not reach


def test_a_full_replica_overflows_then_comes_429_and_clients_that_leave_free_everything(server):
    with gated():
        with ExitStack() as connections:
            for count in range(QUEUE):
                connections.enter_context(server.send_only("/v1/completions", LONG | {"stream": count % 2 == 0}))
            eventually(lambda: queues() == [BATCH, BATCH])
            eventually(lambda: server.metric("twostroke_queue_size", replica="gateway") == QUEUE)
            refused = server.http.post("/v1/completions", json=LONG)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert server.http.get("/health").status_code == 200
        eventually(lambda: queues() == [0, 0])  # with the gate shut, so not by running to their end
        assert server.metric("twostroke_requests_total", replica="gateway", status="499") == QUEUE
    eventually(lambda: [inside(each, lambda _, model: model.status().cache_used) for each in replicas()] == [0, 0])


def assert_replaced(server, replica):
    def is_replaced():
        running = {each["replica_id"] for each in replicas()}
        time.sleep(0.5)
        return len(running) == 2 and replica["replica_id"] not in running

    eventually(is_replaced, PATIENCE)
    eventually(lambda: server.http.get("/health").json().get("replicas") == 2)


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(server, model):
    prompts = [[first, 9] for first in range(40, 46)]  # more than one replica takes
    victim = replicas()[0]
    with ThreadPoolExecutor(len(prompts)) as pool, gated():
        answers = [pool.submit(streamed, server, prompt) for prompt in prompts]
        eventually(lambda: sum(queues()) == len(prompts))
        own = inside(victim, lambda service, _: service.queued)
        os.kill(victim["pid"], signal.SIGKILL)
        eventually(lambda: sum(answer.done() for answer in answers) == own)
    failures = [answer.exception() for answer in answers if answer.exception()]
    print(f"{len(failures)} of {len(prompts)} failed; the killed replica had {own}")
    assert 0 < len(failures) == own < len(prompts)
    assert all(isinstance(error, openai.APIError) and "Send it again" in str(error) for error in failures)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert (streamed(server, prompt) if answer.exception() else answer.result()) == expected(model, prompt)
    assert_replaced(server, victim)


def test_a_replica_whose_engine_died_is_replaced(server):
    victim = replicas()[0]
    inside(victim, lambda _, model: setattr(model._engine.core.scheduler, "schedule", None))
    bodies = ({"prompt": [first, 3], "max_tokens": 1} for first in range(10, 70))
    assert any(server.http.post("/v1/completions", json=body).status_code == 503 for body in bodies)
    assert_replaced(server, victim)


def test_sigterm_removes_the_application_and_leaves_the_cluster(server):
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(120) == 0
    eventually(lambda: ray.available_resources().get("CPU") == 2)
    assert not ray.util.list_named_actors(all_namespaces=True)  # nor Serve, which the command started


def test_a_replica_that_cannot_load_ends_the_command_with_its_reason(cluster):
    arguments = [TINY, "--port", "0", "--ray-address", cluster.address, "--threads", "1", "--max-length", "9999"]
    run = subprocess.run([sys.executable, "-m", "twostroke", "serve", *arguments], capture_output=True, text=True)
    assert run.returncode == 1
    assert "error: a replica could not start: max_length is 9,999" in run.stderr


def test_the_example_config_deploys_with_the_nodes_key_and_scales_with_the_queue(cluster, model):
    config = yaml.safe_load((Path(__file__).parents[3] / "examples/ray_serve.yaml").read_text())
    config["proxy_location"] = "HeadOnly"  # these nodes share their ports
    arguments = config["applications"][0]["args"]
    arguments |= {"bundles": [str(TINY)], "replicas": "1-2", "load": {"threads": 1, "max_batch": 2}}
    file = FOLDER / "config.yaml"
    file.write_text(yaml.safe_dump(config))
    run = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", "--address", cluster.address, file]
    subprocess.run(run, check=True, timeout=PATIENCE)
    server = Clients(config["http_options"]["port"], KEY)

    def is_ready():
        time.sleep(0.5)
        try:
            return server.http.get("/health").is_success
        except httpx2.TransportError:
            return False

    eventually(is_ready, PATIENCE)
    assert streamed(server, "my secret") == expected(model, "my secret")
    assert server.http.get("/v1/models?prompt=my-secret", headers={"authorization": ""}).status_code == 401
    assert len(replicas()) == 1
    with gated():
        with ExitStack() as connections:
            for _ in range(8):
                connections.enter_context(server.send_only("/v1/completions", LONG))
            eventually(lambda: is_ready() and len(replicas()) == 2, PATIENCE)
        eventually(lambda: queues() == [0, 0])
    assert KEY not in str(serve_details())
    for text in KEY, "my secret", "my-secret", "brown fox":
        assert not files_with(FOLDER / "ray", text)
