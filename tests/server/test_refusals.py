"""What a request may not say, and how it is told."""

import json

import pytest

from tests.server.running import HELLO

CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"
RESPOND = "/v1/responses"
BASES = {
    CHAT: {"model": "tiny", "messages": HELLO, "max_tokens": 1},
    COMPLETE: {"model": "tiny", "prompt": "the", "max_tokens": 1},
    RESPOND: {"model": "tiny", "input": "the", "max_output_tokens": 1},
}
IMAGE = {"type": "image_url", "image_url": {"url": "file:///no/such/picture"}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{"}}]}
DEEP = json.loads('{"items":' * 300 + "{}" + "}" * 300)


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        *((route, {name: "/tmp"}, name) for route in BASES for name in ("draft_model", "chat_template", "temprature")),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"draft_model": "/tmp"}}, "draft_model"),
        (CHAT, {"chat_template_kwargs": {"sanitize_control_tokens": False}}, "sanitize_control_tokens"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            "messages[0].content[0].type is image_url",
        ),
        (CHAT, {"messages": [{"role": "user", "content": [dict(reversed(IMAGE.items()))]}]}, "send a caption"),
        (RESPOND, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "send a caption"),
        (COMPLETE, {"lora_path": "mine"}, "Export each adapter"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "weight": 1}]}, "messages[0].weight"),
        (CHAT, {"messages": [{"role": "user"}]}, "no content"),
        (CHAT, {"messages": [*HELLO, BAD_CALL]}, "arguments"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"n": 129}, "n is not valid"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"9999": 1}}, "logit_bias"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "tools[0]"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "file:///no/such"}}}},
            "json_schema",
        ),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": DEEP}}}, "json_schema"),
        (COMPLETE, {"prompt": [1, "a"]}, "prompt"),
        (CHAT, {"logit_bias": dict.fromkeys(range(1025), 1)}, "length <= 1024"),
        (CHAT, {"repetition_penalty": 1e-300}, "repetition_penalty"),
        (CHAT, {"min_tokens": 2}, "min_tokens=2"),
        (CHAT, {"response_format": {"type": "json_object"}, "stop": "}"}, "stop"),
        (RESPOND, {"input": HELLO * 16_385}, "input"),
        (COMPLETE, {"prompt": []}, "prompt"),
        (COMPLETE, {"prompt": [[1], [10**30]]}, "prompt 2 of 2"),
        (COMPLETE, {"prompt": ["a"] * 65, "n": 2}, "limit is 128"),
        (COMPLETE, {"suffix": "end"}, "suffix"),
        (COMPLETE, {"best_of": 2}, "best_of"),
        (COMPLETE, {"max_tokens": 0}, "echo"),
        (RESPOND, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPOND, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        (RESPOND, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        (RESPOND, {"input": []}, "messages"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_400_names_the_field(server, route, fields, named, stream):
    response = server.http.post(route, json=BASES[route] | fields | {"stream": stream})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error.keys() == {"message", "type", "param", "code"}
    assert named in error["message"]


@pytest.mark.parametrize("route", BASES)
def test_harmless_fields_and_nulls_are_accepted(server, route):
    fields = {"user": "u", "metadata": {"a": "b"}, "store": False, "stop": None, "seed": None, "prompt_cache_key": "k"}
    fields["client_metadata"] = {"a": "b"}
    assert server.http.post(route, json=BASES[route] | fields).status_code == 200


@pytest.mark.parametrize(
    "content",
    [b"", b"[1]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"user":' + b"[" * 10**5, b'{"n": 1e999}'],
)
def test_a_body_that_is_no_json_object_gets_a_400(server, content):
    response = server.http.post(COMPLETE, content=content, headers={"content-type": "application/json"})
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


def test_a_body_saved_with_a_byte_order_mark_is_read(server):
    content = json.dumps(BASES[COMPLETE]).encode("utf-8-sig")
    assert server.http.post(
        COMPLETE, content=content, headers={"content-type": "application/json; charset=utf-8"}
    ).is_success


def test_unknown_models_routes_and_methods_get_openais_bodies(server):
    for response, status, words in (
        (server.http.post(CHAT, json=BASES[CHAT] | {"model": "/tmp"}), 404, "This server has tiny"),
        (server.http.get("/v1/models/other"), 404, "no model"),
        (server.http.post("/v1/embeddings", json={"model": "tiny", "input": "a"}), 400, "does not embed"),
        (server.http.post("/chat/completions", json={}), 404, CHAT),
        (server.http.get(CHAT), 405, "POST"),
    ):
        assert response.status_code == status
        assert words in response.json()["error"]["message"]


@pytest.mark.parametrize("fields", [{"prompt": [5] * 11, "echo": True, "stream": True}, {"max_tokens": 11}])
def test_the_log_probabilities_that_are_held_for_an_answer_have_a_limit(server, monkeypatch, fields):
    monkeypatch.setattr("twostroke.server.generating.MAX_LOGPROBS", 2 * 11 * 4 - 1)
    body = BASES[COMPLETE] | fields | {"n": 2, "ignore_eos": True}
    assert server.http.post(COMPLETE, json=body | {"logprobs": 2}).is_success
    assert "log-probabilities" in server.http.post(COMPLETE, json=body | {"logprobs": 3}).json()["error"]["message"]
