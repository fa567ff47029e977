"""The openai package against a real server, beside the Python API."""

import json

import openai
import pydantic
import pytest

from tests.helpers import tokens
from tests.server.running import HELLO, serving

SAMPLED = {"do_sample": True, "top_k": 0, "seed": 5}
# OpenAI's fields, and the options that mean the same.
SAME = [
    ({"temperature": 0}, {}),
    ({"seed": 5}, SAMPLED),
    ({"seed": 5, "temperature": 0.7, "top_p": 0.8}, SAMPLED | {"temperature": 0.7, "top_p": 0.8}),
    ({"seed": -1}, SAMPLED | {"seed": 2**64 - 1}),
    ({"temperature": 0, "stop": ["e", "", "o"]}, {"stop": ["e", "o"]}),
    ({"temperature": 0, "logit_bias": {"2": 100}}, {"logit_bias": {2: 100}}),
    (
        {"temperature": 0, "presence_penalty": -2, "frequency_penalty": -1},
        {"presence_penalty": -2, "frequency_penalty": -1},
    ),
    ({"seed": 5, "extra_body": {"top_k": 3, "min_p": 0.1}}, SAMPLED | {"top_k": 3, "min_p": 0.1}),
    ({"temperature": 0, "extra_body": {"repetition_penalty": 0.2}}, {"repetition_penalty": 0.2}),
    (
        {"temperature": 0, "logit_bias": {"2": 100}, "extra_body": {"min_tokens": 4}},
        {"logit_bias": {2: 100}, "min_new_tokens": 4},
    ),
    (
        {"temperature": 0, "logit_bias": {"2": 100}, "extra_body": {"ignore_eos": True}},
        {"logit_bias": {2: 100}, "eos_token_id": []},
    ),
]


def chat(server, **fields):
    return server.client.chat.completions.create(**{"model": "tiny", "messages": HELLO, "max_tokens": 12, **fields})


def complete(server, **fields):
    return server.client.completions.create(**{"model": "tiny", "prompt": "the lazy dog", **fields})


def streamed_completions(server, **fields):
    """The package's type has no form for a chunk that is not the last."""
    body = {"model": "tiny", "prompt": "the lazy dog", "stream": True, **fields}
    *events, done = server.http.post("/v1/completions", json=body).text.removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


@pytest.mark.parametrize(("fields", "options"), SAME)
def test_an_answer_is_the_python_apis(server, model, fields, options):
    expected = model.chat(HELLO, max_new_tokens=12, **options)
    answer = chat(server, **fields)
    assert answer.choices[0].message.content == expected.text
    assert answer.choices[0].finish_reason == expected.finish_reason
    assert answer.usage.completion_tokens == len(expected.token_ids)
    assert answer.usage.prompt_tokens == len(model.chat_prompt(HELLO))
    assert answer.choices[0].message.annotations == []

    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **fields)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [expected.finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], answer.usage.total_tokens)

    expected = model.generate("the lazy dog", max_new_tokens=16, **options)
    assert complete(server, **fields).choices[0].text == expected.text


def test_samples_and_prompts_are_numbered_as_openai_numbers_them(server, model):
    prompts = [tokens(4), tokens(9)]
    expected = model.generate(prompts, max_new_tokens=6, num_return_sequences=3, **SAMPLED)
    answer = complete(server, prompt=prompts, n=3, seed=5, max_tokens=6)
    assert [(each.index, each.text) for each in answer.choices] == list(
        enumerate(r.text for rs in expected for r in rs)
    )
    assert answer.usage.prompt_tokens == 13
    assert answer.usage.completion_tokens == sum(len(result.token_ids) for results in expected for result in results)

    greedy = [each.text for each in model.generate(prompts, max_new_tokens=6)]
    answer = complete(server, prompt=prompts, n=2, temperature=0, max_tokens=6)
    assert [each.text for each in answer.choices] == [greedy[0], greedy[0], greedy[1], greedy[1]]
    assert len({each.message.content for each in chat(server, n=4).choices}) > 1


def test_echo_scores_batches_of_token_ids_as_an_evaluation_harness_asks(server, model):
    prompts = [tokens(7), tokens(30)]
    answer = server.http.post(
        "/v1/completions", json={"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    ).json()
    scored = server.http.post(
        "/v1/completions", json={"prompt": prompts, "echo": True, "logprobs": 0, "max_tokens": 0}
    ).json()
    assert scored["usage"]["total_tokens"] == 37
    for prompt, choice, only in zip(prompts, answer["choices"], scored["choices"], strict=True):
        score = model.score(prompt, top_logprobs=1)
        new = model.generate(prompt, max_new_tokens=1, logprobs=True)
        assert choice["logprobs"]["token_logprobs"] == [None, *score.logprobs, *new.logprobs]
        assert only["logprobs"]["token_logprobs"] == [None, *score.logprobs]
        best = [max(each.values()) for each in choice["logprobs"]["top_logprobs"][1:-1]]
        assert best == [max(each.values()) for each in score.top_logprobs]
        assert choice["text"] == model.tokenizer.decode(prompt) + new.text


def test_a_streamed_completion_echoes_and_places_each_token(server):
    fields = {"prompt": "the 北 fox", "echo": True, "logprobs": 2, "temperature": 0, "max_tokens": 3}
    (whole,) = server.http.post("/v1/completions", json=fields).json()["choices"]
    pieces = [chunk["choices"][0] for chunk in streamed_completions(server, **fields)]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    places = list(zip(whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"], strict=True))
    assert places[:6] == [("<s>", 0), ("the", 0), (" ", 3), ("bytes:\\xe5", 4), ("bytes:\\x8c", 4), ("bytes:\\x97", 4)]
    assert (places[6][1], places[-3][1]) == (5, 9)


def test_a_chats_logprobs_have_each_tokens_bytes(server, model):
    expected = model.chat(HELLO, max_new_tokens=12, top_logprobs=3, **SAMPLED)
    (choice,) = chat(server, seed=5, logprobs=True, top_logprobs=3).choices
    assert [each.logprob for each in choice.logprobs.content] == expected.logprobs
    assert [[top.logprob for top in each.top_logprobs] for each in choice.logprobs.content] == [
        list(each.values()) for each in expected.top_logprobs
    ]
    data = b"".join(bytes(each.bytes) for each in choice.logprobs.content)
    assert data.decode(errors="replace") == model.tokenizer.decode(expected.token_ids, skip_special_tokens=False)


def test_the_end_token_is_no_part_of_a_chats_logprobs(server):
    (choice,) = chat(server, logprobs=True, logit_bias={"2": 100}, extra_body={"min_tokens": 2}).choices
    assert (len(choice.logprobs.content), choice.finish_reason) == (2, "stop")


def test_response_formats_are_enforced(server):
    class Verdict(pydantic.BaseModel):
        ok: bool

    (choice,) = server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict).choices
    assert isinstance(choice.message.parsed, Verdict)
    assert chat(server, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")
    assert isinstance(
        server.client.responses.parse(model="tiny", input="Well?", text_format=Verdict).output_parsed, Verdict
    )
    again = chat(server, messages=[*HELLO, choice.message.model_dump(), *HELLO])  # a reply goes back as it came
    assert again.usage.prompt_tokens_details.cached_tokens > 0


def test_a_chat_with_no_limit_runs_to_the_end_of_the_context(server, model):
    answer = chat(server, max_tokens=None, extra_body={"ignore_eos": True})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (model.max_length, "length")
    with pytest.raises(openai.BadRequestError, match="lower max_tokens") as raised:
        chat(server, max_tokens=None, max_completion_tokens=model.max_length, stream=True)
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"temperature": 0.3, "top_k": 4, "top_p": 0.9}, SAMPLED | {"temperature": 0.3, "top_k": 4, "top_p": 0.9}),
        (
            {"do_sample": False, "num_beams": 2, "max_new_tokens": 2, "repetition_penalty": 0.5},
            {"repetition_penalty": 0.5},
        ),
    ],
)
def test_an_omitted_field_takes_the_bundles_value(bundle, model, config, options):
    (bundle / "generation_config.json").write_text(json.dumps(config))
    with serving(bundle, load_options={"max_length": 50}) as server:
        room = 50 - len(model.chat_prompt(HELLO))
        expected = model.chat(HELLO, max_new_tokens=room, eos_token_id=[], **options).text
        assert chat(server, model="bundle", seed=5, max_tokens=None).choices[0].message.content == expected


def test_responses_answer_as_chats_do(server, model):
    system = {"role": "system", "content": "be quick"}
    expected = model.chat([system, *HELLO], max_new_tokens=9, logprobs=True)
    fields = {"model": "tiny", "instructions": "be quick", "temperature": 0, "max_output_tokens": 9, "store": False}
    answer = server.client.responses.create(
        input=HELLO[0]["content"], include=["message.output_text.logprobs"], **fields
    )
    assert (answer.output_text, answer.status, answer.usage.output_tokens) == (expected.text, "incomplete", 9)
    assert [each.logprob for each in answer.output[0].content[0].logprobs] == expected.logprobs

    parts = [{"role": "user", "content": [{"type": "input_text", "text": HELLO[0]["content"]}]}]
    events = list(server.client.responses.create(input=parts, stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected.text
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]

    turns = [*HELLO, {"role": "assistant", "content": expected.text}, *HELLO]
    second = server.client.responses.create(input=[*HELLO, *answer.output, *HELLO], **fields)
    assert second.output_text == model.chat([system, *turns], max_new_tokens=9).text
    with server.client.responses.stream(model="tiny", input="Hi", extra_body={"logit_bias": {2: 100}}) as stream:
        assert stream.get_final_response().status == "completed"


def test_a_response_repeats_its_tools_with_every_field(server):
    tool = {"type": "function", "name": "weather", "description": "Today's."}
    body = {"input": "Hi", "max_output_tokens": 1, "tools": [tool], "tool_choice": "none"}
    assert server.http.post("/v1/responses", json=body).json()["tools"] == [tool | {"parameters": None, "strict": None}]


def test_a_bundle_without_a_tokenizer_completes_token_ids(exported):
    with serving(exported("gpt2")) as server:
        (served,) = server.models.values()
        expected = served.model.generate(tokens(5), max_new_tokens=4).token_ids
        answer = complete(server, model=served.name, prompt=tokens(5), temperature=0, max_tokens=4)
        assert list(map(int, answer.choices[0].text.split())) == expected


def test_it_serves_from_tensorrt(gpu, exported, model):
    with serving(exported("llama", "tensorrt"), load_options={"max_batch": 8}) as server:
        answer = chat(server, model="llama-tensorrt-fp32", seed=5, n=2)
    expected = model.chat(HELLO, max_new_tokens=12, num_return_sequences=2, **SAMPLED)
    assert [each.message.content for each in answer.choices] == [each.text for each in expected]
