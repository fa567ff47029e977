"""`--replicas 2`, on a cluster that the command starts. These share it, and the last one stops it."""

import re
import signal
import subprocess
from pathlib import Path

import grpc
import openai
import pytest

import twostroke
from tests.server.ray.namespace import files_with, folder_inside
from tests.server.running import HELLO, command, eventually
from twostroke.server.settings import KEY_VARIABLE

FOLDER = folder_inside()
ADDRESS = "192.0.2.1"  # reserved for documentation
KEYS = "hunter2-flag", "hunter2-variable"


@pytest.fixture(scope="module")
def server():
    # Left to itself, Ray would take this for the machine's address on a network. It leads nowhere but to lo.
    subprocess.run(["ip", "address", "add", f"{ADDRESS}/32", "dev", "lo"], check=True)
    subprocess.run(["ip", "route", "add", "default", "dev", "lo", "src", ADDRESS], check=True)
    arguments = [FOLDER / "tiny", "--replicas", 2, "--threads", 1, "--api-key", KEYS[0], "--max-body-bytes", 2000]
    with command(FOLDER / "log", *arguments, key=KEYS[0], env={KEY_VARIABLE: KEYS[1]}) as clients:
        yield clients


def test_answers_are_the_python_apis(server):
    with twostroke.load(FOLDER / "tiny", threads=1) as model:
        expected = model.chat(HELLO, max_new_tokens=12, do_sample=False).text
    fields = {"model": "tiny", "messages": HELLO, "max_tokens": 12, "temperature": 0}
    assert server.client.chat.completions.create(**fields).choices[0].message.content == expected
    chunks = server.client.chat.completions.create(**fields, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert [card.id for card in server.client.models.list()] == ["tiny"]
    assert server.http.get("/health").json() == {"status": "ok", "replicas": 2}
    eventually(lambda: server.metric("twostroke_time_to_first_token_seconds_count") == 2)
    assert server.metric("twostroke_requests_total", replica="gateway", status="200") == 2


def test_refusals_are_those_of_one_machine(server):
    for route, status in ("/health", 200), ("/metrics", 401), ("/v1/models", 401):
        assert server.http.get(route, headers={"authorization": ""}).status_code == status
    assert server.http.post("/v1/completions", json={"prompt": "a" * 2000}).status_code == 413
    assert server.http.get("/v1/models/other").json()["error"]["code"] == "model_not_found"
    with pytest.raises(openai.BadRequestError) as raised:
        server.client.completions.create(model="tiny", prompt="secret", stream=True, extra_body={"draft_model": "x"})
    assert raised.value.param == "draft_model"


def test_one_keys_prompts_are_not_reused_for_anothers(server):
    def cached(key, prompt):
        answer = server.client_with(key).completions.create(model="tiny", prompt=prompt, max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens

    prompts = [[first, *range(10, 49)] for first in range(50, 66)]  # enough that the two keys meet on a replica
    assert not any(cached(key, prompt) for prompt in prompts for key in KEYS)
    assert any(cached(KEYS[0], prompt) for prompt in prompts[-4:])


def test_each_port_is_on_loopback_or_wants_rays_token(server):
    listeners = subprocess.check_output(["ss", "-Hltunp"], text=True).splitlines()
    assert len(listeners) > 5
    for line in listeners:
        host, _, port = line.split()[4].rpartition(":")
        if host not in ("127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"):
            assert "ray::ServeRepl" in line
            with grpc.insecure_channel(f"{ADDRESS}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
                with pytest.raises(grpc.RpcError) as raised:
                    channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=60)
                assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_the_process_that_asks_cloud_metadata_never_started(server):
    logs = {path.name for path in (FOLDER / "ray/session_latest/logs").iterdir()}
    assert "raylet.out" in logs
    assert not {"dashboard.log", "dashboard.err"} & logs


def test_sigterm_finishes_what_is_running_and_leaves_no_process_key_or_prompt(server):
    server.http.get("/v1/models?prompt=my-secret")
    child = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split()[0]
    inherited = Path(f"/proc/{child}/environ").read_text()
    assert "hunter2" not in inherited
    token = re.search(r"RAY_AUTH_TOKEN=(\w+)", inherited)[1]
    fields = {"n": 8, "max_tokens": 100, "stream": True, "extra_body": {"ignore_eos": True}}
    chunks = server.client.chat.completions.create(model="tiny", messages=HELLO, **fields)
    next(chunks)
    server.process.send_signal(signal.SIGTERM)
    assert sum(chunk.choices[0].finish_reason == "length" for chunk in chunks) == 8
    assert server.process.wait(120) == 0
    eventually(lambda: len(list(Path("/proc").glob("[0-9]*"))) == 2)  # the shell and pytest
    assert files_with(FOLDER / "ray", "Replica")
    for text in "hunter2", token, "my-secret", "brown fox":
        assert text not in (FOLDER / "log").read_text()
        assert not files_with(FOLDER / "ray", text)
