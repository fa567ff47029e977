"""Who gets in, what one client can cost, and how a server ends."""

import logging
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.helpers import python, tokens
from tests.server.running import HELLO, command, eventually, held, serving
from twostroke import TwostrokeError
from twostroke.server.settings import KEY_VARIABLE, Settings

SHORT = {"prompt": "the", "max_tokens": 1}
LONG = {"prompt": "the", "max_tokens": 150, "ignore_eos": True}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "page.example:8000"}, 403),
        ({"host": "localhost.page.example"}, 403),
        ({"host": "127.0.0.1.page.example"}, 403),
        ({"host": "[::1"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"host": "LOCALHOST:1"}, 200),
        ({"host": "[::1]:8000"}, 200),
    ],
)
def test_no_web_page_can_drive_a_keyless_server(server, headers, status):
    response = server.http.post("/v1/completions", json=SHORT, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_a_keyless_server_answers_to_the_names_that_it_was_given(tiny):
    with serving(tiny, allowed_hosts=("Models.internal",)) as server:
        assert server.http.get("/v1/models", headers={"host": "models.internal:80"}).is_success


def test_an_address_that_others_can_reach_needs_a_key_or_the_flag(tiny, cli):
    status, _, err = cli("serve", tiny, "--host", "0.0.0.0")
    assert status == 1
    assert "needs a key" in err
    for more in {"api_keys": ("k",)}, {"allow_keyless": True}:  # nothing is bound here
        assert Settings(bundles=(), host="0.0.0.0", **more).address() == (socket.AF_INET, "0.0.0.0")
    assert Settings(bundles=()).address()[1] == "127.0.0.1"


def test_mistakes_on_the_command_line_are_named_before_any_model_loads(tiny, cli, server, monkeypatch):
    monkeypatch.setattr("twostroke.server.models.load", None)
    for arguments, words in (
        ([tiny, "--api-key", ""], "key is empty"),
        ([tiny, "--port", server.port], "Change --host or --port"),
        ([tiny, tiny, "--port", 0], "both named tiny"),
        ([tiny, tiny.parent / "missing", "--port", 0], "does not exist"),
    ):
        status, _, err = cli("serve", *arguments)
        assert status == 1, err
        assert words in err, err
    monkeypatch.setenv(KEY_VARIABLE, "")
    assert "key is empty" in cli("serve", tiny)[2]


def test_each_key_gets_in_and_reuses_only_its_own_prompts(tiny):
    with serving(tiny, api_keys=("first", "second")) as server:

        def cached(key, **extra):
            answer = server.client_with(key).completions.create(
                model="tiny", prompt=tokens(40), max_tokens=1, extra_body=extra
            )
            return answer.usage.prompt_tokens_details.cached_tokens

        assert [cached("first"), cached("second"), cached("first"), cached("first", cache_salt="a")] == [0, 0, 39, 0]
        with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
            cached("firs")
        for route, status in ("/health", 200), ("/metrics", 401), ("/v1/models", 401), ("/health/../metrics", 401):
            assert server.http.get(route, headers={"authorization": ""}).status_code == status


def test_bodies_and_the_queue_have_limits(tiny):
    with serving(tiny, max_body_bytes=1000, max_queue=4, client_seconds=1) as server, ThreadPoolExecutor(1) as pool:
        post = server.http.post
        assert post("/v1/completions", json={"prompt": "a" * 1000}).status_code == 413
        chunked = iter([b'{"prompt": "', b"a" * 1000, b'"}'])
        assert post("/v1/completions", content=chunked, headers={"content-type": "application/json"}).status_code == 413
        assert post("/v1/completions", json=SHORT | {"n": 5}).status_code == 400  # it could never fit
        with held(server.models["tiny"].model):
            first = pool.submit(post, "/v1/completions", json=SHORT | {"n": 3})
            eventually(lambda: server.metric("twostroke_queue_size") == 3)
            refused = post("/v1/completions", json=SHORT | {"n": 2})
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert first.result().is_success
        with socket.create_connection(("127.0.0.1", server.port)) as slow:
            slow.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n")
            slow.sendall(b"Content-Length: 9\r\n\r\n{")
            assert b" 408 " in slow.recv(100)
        assert server.metric("twostroke_queue_size") == 0


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"prompt": tokens(9), "echo": True, "logprobs": 1}])
def test_a_client_that_leaves_frees_its_cache_at_once(tiny, fields):
    with serving(tiny) as server, held(server.models["tiny"].model) as steps:
        with server.send_only("/v1/completions", LONG | fields):
            steps.release(3)
            eventually(lambda: steps._value == 0 and server.metric("twostroke_kv_cache_used_tokens") > 0)
            assert server.metric("twostroke_sequences_running", model="tiny") == 1
        eventually(lambda: server.metric("twostroke_requests_total", status="499") == 1)
        steps.release(1)  # the one that was under way
        eventually(lambda: server.metric("twostroke_kv_cache_used_tokens") == 0)
        assert server.metric("twostroke_queue_size") == 0


def test_a_client_that_stops_reading_is_dropped_and_holds_up_nobody(tiny):
    body = LONG | {"stream": True, "n": 8, "logprobs": 20}
    with serving(tiny, client_seconds=1) as server, server.send_only("/v1/completions", body):
        assert server.http.post("/v1/completions", json=SHORT).is_success
        eventually(lambda: server.metric("twostroke_requests_total", status="499") == 1)
        assert server.metric("twostroke_queue_size") == 0
        assert server.metric("twostroke_tokens_total", kind="completion") < 8 * 150


def test_the_connection_of_a_client_that_stops_reading_is_not_kept_for_it(tiny):
    body = LONG | {"n": 2, "max_tokens": 50, "logprobs": 20}
    with serving(tiny, client_seconds=1) as server, server.send_only("/v1/completions", body):
        eventually(lambda: server.connections)
        eventually(lambda: not server.connections)  # or SIGTERM would wait for ever


def test_headers_have_a_limit_and_an_offer_to_upgrade_is_ignored(server):
    upgrade = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAA"}  # as Java sends
    assert server.http.post("/v1/completions", json=SHORT, headers=upgrade).is_success
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: " + b"a" * 20_000)
        assert b" 400 " in connection.recv(100)


def test_metrics_time_the_first_token_and_the_rest(tiny):
    with serving(tiny) as server:
        server.http.post("/v1/completions", json=LONG | {"n": 2, "max_tokens": 5, "prompt": tokens(7)})
        names = ("time_to_first_token_seconds_count", "time_between_tokens_seconds_count", "tokens_total")
        assert [server.metric(f"twostroke_{name}", model="tiny") for name in names] == [2, 8, 7 + 10]


def test_a_dead_engine_fails_its_streams_and_the_health_check_and_logs_no_prompt(tiny, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "twostroke.server")
    secret = [{"role": "user", "content": "my secret"}]
    with serving(tiny) as server:
        model = server.models["tiny"].model
        with monkeypatch.context() as patch:
            patch.setattr(model, "astream", lambda prompts, **_: {}[repr(prompts)])
            assert server.http.post("/v1/chat/completions", json={"messages": secret}).status_code == 500
        assert server.http.get("/health").status_code == 200
        with held(model) as steps:
            steps.release(4)
            chunks = server.client.chat.completions.create(model="tiny", messages=secret, stream=True, temperature=0)
            with ThreadPoolExecutor(1) as pool:
                second = pool.submit(
                    server.client.responses.create, model="tiny", input=secret, stream=True, temperature=0
                )
                eventually(lambda: not model._engine._worker.inbox.empty())
                steps.release(4)
            events = second.result()
            monkeypatch.setattr(model._engine.core.scheduler, "schedule", None)
        with pytest.raises(openai.APIError, match="closed"):
            list(chunks)
        assert list(events)[-1].type == "response.failed"
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert server.http.post("/v1/completions", json=SHORT).status_code == 503
    assert "KeyError" in caplog.text
    assert "secret" not in caplog.text


def test_the_command_prints_a_request_that_works_and_sigterm_finishes_what_is_running(exported, tmp_path):
    name = tmp_path / "it's a $(model)"
    name.symlink_to(exported())
    log = tmp_path / "log"
    with command(log, name, "--threads", 1, "--max-batch", 1, key="b", env={KEY_VARIABLE: "a, b"}) as server:
        paste = log.read_text()[log.read_text().index("curl") :]
        environment = {"OPENAI_API_KEY": "a", "PATH": "/usr/bin:/bin"}
        assert (
            "chat.completion"
            in subprocess.run(paste, shell=True, capture_output=True, text=True, env=environment).stdout
        )
        server.http.get("/v1/models?prompt=secret")
        fields = {"n": 6, "max_tokens": 100, "stream": True, "extra_body": {"ignore_eos": True}}
        chunks = server.client.chat.completions.create(model=name.name, messages=HELLO, **fields)
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        assert sum(chunk.choices[0].finish_reason == "length" for chunk in chunks) == 6
        assert server.process.wait(30) == 0
    assert log.read_text().count("POST /v1/chat/completions 200") == 2
    assert "secret" not in log.read_text()
    assert "fox" not in log.read_text()


def test_serving_needs_no_torch_and_names_its_extra(tiny):
    code = "import twostroke.server.local; assert not {'torch', 'transformers'} & set(sys.modules)"
    assert python(code).returncode == 0
    run = python(
        "sys.modules['uvicorn'] = None; from twostroke.cli import main; sys.exit(main(['serve', sys.argv[1]]))", tiny
    )
    assert run.returncode == 1
    assert ".[serve]" in run.stderr


def test_settings_never_show_a_key():
    assert "hunter2" not in repr(Settings(bundles=(), api_keys=("hunter2",)))
    with pytest.raises(TwostrokeError, match="API key") as raised:
        Settings(bundles=(), api_keys=("hunter2 ",))
    assert "hunter2" not in str(raised.value)
