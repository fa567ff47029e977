import json
from typing import Literal

import numpy as np
import pydantic
import pytest

from tests.families import tiny_tokenizer
from tests.helpers import lengths
from twostroke import RequestError

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "kind": {"enum": ["猫", "dog"]},
        "ok": {"type": "boolean"},
    },
    "required": ["name", "kind", "ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(load):
    return load()


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 1}, {"prompt_lookup_num_tokens": 3}])
def test_even_a_random_model_writes_json_that_fits(model, options):
    for result in model.generate(["the fox", '{"name": "a", "kind": "dog"}'], json_schema=SCHEMA, **options):
        document = json.loads(result.text)
        assert (list(document), result.finish_reason) == (SCHEMA["required"], "stop")
        assert len(document["name"]) <= 5
        assert document["kind"] in ("猫", "dog")
        assert isinstance(document["ok"], bool)


def test_a_document_that_is_cut_short_says_so(model):
    assert model.generate("the", json_schema=json.dumps(SCHEMA), max_new_tokens=4).finish_reason == "length"


@pytest.mark.parametrize("schema", ["{", {"type": "thing"}, {"type": "array", "uniqueItems": True}, 3])
def test_a_schema_that_cannot_be_followed_is_refused(model, schema):
    with pytest.raises(RequestError, match="json_schema"):
        model.generate("the", json_schema=schema)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_processors_see_the_tokens_so_far_and_run_in_order(model, options):
    def count_up(token_ids, logits):
        logits[token_ids[-1] + 1] += 100
        return logits

    result = model.generate([10], logits_processors=[count_up, lambda _, x: np.roll(x, 1)], **lengths(3), **options)
    assert result.token_ids == [12, 14, 16]


class Animal(pydantic.BaseModel, extra="forbid"):
    kind: Literal["猫", "dog"]
    tame: bool


def test_a_pydantic_class_is_a_schema(model):
    Animal.model_validate_json(model.generate("the", json_schema=Animal).text)


@pytest.mark.parametrize(
    "options",
    [
        {"stop": [",", "}", '"']},
        {"eos_token_id": [tiny_tokenizer().convert_tokens_to_ids(each) for each in ',"}']},
        {"skip_special_tokens": False},
        {"forced_bos_token_id": 5},
    ],
)
def test_a_document_that_stopped_is_whole_whatever_else_ends_a_text(model, options):
    expected = model.generate([9], json_schema=SCHEMA)
    assert list(json.loads(expected.text)) == SCHEMA["required"]
    assert model.generate([9], json_schema=SCHEMA, **options) == expected
    assert "".join(model.stream([9], json_schema=SCHEMA, **options)) == expected.text


def test_a_forced_end_token_does_not_pass_for_a_documents_end(model):
    result = model.generate("the", json_schema=SCHEMA, max_new_tokens=4, forced_eos_token_id=2)
    assert result.finish_reason == "length"


@pytest.mark.parametrize("end", [2, tiny_tokenizer().convert_tokens_to_ids("x")])
def test_the_end_token_that_ends_a_number_is_not_in_its_text(model, end):
    def eager(_, logits):
        logits[end] += 100
        return logits

    schema = {"type": "integer", "minimum": 1}
    result = model.generate(
        "the", json_schema=schema, eos_token_id=end, logits_processors=[eager], skip_special_tokens=False
    )
    assert result.finish_reason == "stop"
    assert result.token_ids[-1] == end
    assert json.loads(result.text) >= 1


@pytest.mark.parametrize("value", ["a</s>b", "<pad>", "<s>"])
def test_a_document_may_spell_a_special_token(model, value):
    def eager(_, logits):
        logits[:3] += 100
        return logits

    result = model.generate("the", json_schema={"const": value}, logits_processors=[eager])
    assert (json.loads(result.text), result.finish_reason) == (value, "stop")
    assert min(result.token_ids) > 2
