import io

import pytest
from transformers import AutoTokenizer

import twostroke
from tests.families import tiny_tokenizer
from tests.helpers import SMOLLM2, edit_json
from twostroke import RequestError

MESSAGES = [
    {"role": "user", "content": "Hi, <b>{{ 7 * 7 }}</b> 北京 🙂"},
    {"role": "assistant", "content": " Hello "},
    {"role": "user", "content": "What is the capital of France?"},
]


@pytest.mark.parametrize("variables", [{}, {"tools": [{"name": "<é>"}]}, {"add_generation_prompt": False}])
def test_ids_are_transformers_with_one_start_token(exported, variables):
    ids = twostroke.load(exported()).chat_prompt(MESSAGES, **variables)
    assert (
        ids
        == tiny_tokenizer().apply_chat_template(MESSAGES, **{"add_generation_prompt": True} | variables)["input_ids"]
    )
    assert ids.count(1) == 1


def test_a_real_model_answers_and_stops(exported):
    with twostroke.load(exported(SMOLLM2), threads=1) as model:
        expected = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(MESSAGES, add_generation_prompt=True)
        assert model.chat_prompt(MESSAGES) == expected["input_ids"]
        reply = model.chat(MESSAGES[-1:])
        assert ("Paris" in reply.text, reply.finish_reason) == (True, "stop")


def test_the_command_keeps_the_conversation(exported, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffthe fox\r\n\nthe dog\n"))
    status, out, _ = cli("chat", exported(), "--system", "be", "--max-new-tokens", 5)
    model, messages, replies = twostroke.load(exported()), [{"role": "system", "content": "be"}], []
    for line in "the fox", "the dog":
        messages.append({"role": "user", "content": line})
        replies.append(model.chat(messages, max_new_tokens=5).text)
        messages.append({"role": "assistant", "content": replies[-1]})
    assert (status, out) == (0, "".join(f"{reply}\n" for reply in replies))


@pytest.mark.parametrize(
    ("templates", "messages", "words"),
    [
        ({"default": "{{ messages.__class__.__mro__ }}"}, MESSAGES, "unsafe"),
        ({"default": "{{ messages.clear() }}"}, MESSAGES, "unsafe"),
        ({"default": "{% include 'manifest.json' %}"}, MESSAGES, "template failed"),
        ({}, MESSAGES, "no chat template"),
        (None, [{"role": "robot", "content": ""}], "no robots"),
        (None, "Hi", "messages is a list"),
        (None, [{"role": "user"}], "messages is a list"),
    ],
)
def test_the_template_is_sandboxed_and_mistakes_are_named(bundle, templates, messages, words):
    if templates is not None:
        edit_json(bundle / "manifest.json", chat_templates=templates)
    with pytest.raises(RequestError, match=words):
        twostroke.load(bundle).chat(messages)
