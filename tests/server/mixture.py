"""Random requests of every kind, each with a check of its answer against the Python API."""

import base64
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

WORDS = ("the", "quick", "brown", "fox", "lazy", "dog", "running", "evening", "北京", "é", "🦊", "\n", '"')
OPENINGS = ("", "", "the other animals watch them running in the evening and then ")  # a prefix that many share
SCHEMAS = ({"enum": ["yes", "no", "北京"]}, {"type": "array", "items": {"type": "boolean"}})
END_TOKEN = 2
TOLERANCE = 1e-4  # a batch's sums are in another order than one row's


class Question(NamedTuple):
    route: str
    body: dict
    check: Callable[[bytes], None]  # of the answer's body


class Mixture:
    def __init__(self, model, embedder, reranker):
        self._model = model
        self._embedder = embedder
        self._reranker = reranker

    def question(self, random):
        kinds = (self._chat, self._completion, self._response, self._embedding, self._ranking)
        return random.choices(kinds, weights=(7, 5, 4, 3, 1))[0](random)

    def _chat(self, random):
        messages = _messages(random)
        fields, options = _sampling(random)
        fields |= {"messages": messages, "max_completion_tokens": options["max_new_tokens"]}
        if fields["temperature"] and random.random() < 0.2:
            fields["n"] = options["num_return_sequences"] = 2
        if random.random() < 0.2:
            fields["logprobs"] = options["logprobs"] = True
        if "stop" not in fields and random.random() < 0.1:
            options["json_schema"] = random.choice(SCHEMAS)
            fields["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": options["json_schema"]},
            }

        def check(answer):
            results = self._model.chat(messages, **options)
            prompt_tokens = len(self._model.chat_prompt(messages))
            results = results if "n" in fields else [results]
            for result in results:
                if result.logprobs and result.token_ids[-1] == END_TOKEN:  # it is no part of a reply
                    result.logprobs.pop()
            _check_choices(answer, fields["stream"], results, prompt_tokens)

        return Question("/v1/chat/completions", fields, check)

    def _completion(self, random):
        fields, options = _sampling(random)
        count = random.choice([1, 1, 3])
        if random.random() < 0.5:
            prompts = [_text(random) for _ in range(count)]
        else:
            prompts = [random.choices(range(3, 320), k=random.randint(1, 40)) for _ in range(count)]
        fields |= {"prompt": prompts, "max_tokens": options["max_new_tokens"]}
        if random.random() < 0.2:
            fields["logprobs"] = 2
            options["logprobs"] = True

        def check(answer):
            results = self._model.generate(prompts, **options)
            _check_choices(answer, fields["stream"], results, sum(result.usage.prompt_tokens for result in results))

        return Question("/v1/completions", fields, check)

    def _response(self, random):
        messages = _messages(random)
        fields, options = _sampling(random)
        fields |= {"input": messages, "max_output_tokens": options["max_new_tokens"]}

        def check(answer):
            result = self._model.chat(messages, **options)
            if fields["stream"]:
                events = _events(answer)
                deltas = [event["delta"] for event in events if event["type"] == "response.output_text.delta"]
                _check_equal("".join(deltas), result.text)
                response = events[-1]["response"]
            else:
                response = json.loads(answer)
            _check_equal([part["text"] for item in response["output"] for part in item["content"]], [result.text])
            _check_equal(response["status"], "completed" if result.finish_reason == "stop" else "incomplete")
            _check_equal(response["usage"]["output_tokens"], len(result.token_ids))

        return Question("/v1/responses", fields, check)

    def _embedding(self, random):
        texts = [_text(random) for _ in range(random.randint(1, 4))]
        form = random.choice(["float", "base64"])

        def check(answer):
            vectors = [each["embedding"] for each in json.loads(answer)["data"]]
            if form == "base64":
                vectors = [np.frombuffer(base64.b64decode(vector), "<f4") for vector in vectors]
            _check_close(vectors, self._embedder.embed(texts))

        return Question("/v1/embeddings", {"model": "embedder", "input": texts, "encoding_format": form}, check)

    def _ranking(self, random):
        query, *documents = (_text(random) for _ in range(4))

        def check(answer):
            scores = {each["index"]: each["relevance_score"] for each in json.loads(answer)["results"]}
            _check_equal(list(scores.values()), sorted(scores.values(), reverse=True))
            expected = self._reranker.predict([(query, document) for document in documents])
            _check_close([scores[index] for index in sorted(scores)], expected)

        return Question("/v1/rerank", {"model": "reranker", "query": query, "documents": documents}, check)


def malformed(question, random):
    """Its body, spoiled so that the server must refuse it."""
    body = question.body
    data = json.dumps(body).encode()
    return random.choice(
        [
            data[: random.randrange(len(data))],
            data.replace(b'"', b'"\xff', 1),
            json.dumps([body]).encode(),
            json.dumps(body | {f"field_{random.randrange(10**9)}": 1}).encode(),
            json.dumps(body | {"model": f"model_{random.randrange(10**9)}"}).encode(),
            json.dumps(body | {random.choice(list(body)): random.choice([-2.5, [[["a"]]], {"a": {}}])}).encode(),
            json.dumps(body | {"max_tokens": 10**6, "max_completion_tokens": 10**6}).encode(),
            json.dumps(body | {"logit_bias": {"99999": 1}}).encode(),
            json.dumps(body | {"messages": [{"role": "user", "content": "北京" * 200}]}).encode(),
        ]
    )


def _text(random):
    return random.choice(OPENINGS) + " ".join(random.choices(WORDS, k=random.randint(1, 6)))


def _messages(random):
    return [{"role": role, "content": _text(random)} for role in random.choice([["user"], ["system", "user"]])]


def _sampling(random):
    """OpenAI's fields, and the options that mean the same."""
    fields = {"temperature": 0, "stream": random.random() < 0.5}
    options = {"max_new_tokens": random.randint(1, 12)}
    if fields["stream"]:
        fields["stream_options"] = {"include_usage": True}
    shared = {}
    if random.random() < 0.5:
        shared |= {"seed": random.randrange(2**32), "temperature": 0.8, "top_p": random.choice([1.0, 0.9])}
        options |= {"do_sample": True, "top_k": 0}
    if random.random() < 0.2:
        shared["stop"] = ["e", "o"]
    if random.random() < 0.2:
        shared |= {"frequency_penalty": 1.0, "logit_bias": {END_TOKEN: 4.0}}
    return fields | shared, options | shared


def _events(answer):
    return [json.loads(line.removeprefix(b"data: ")) for line in answer.split(b"\n") if line.startswith(b"data: {")]


def _check_choices(answer, is_streamed, results, prompt_tokens):
    if is_streamed:
        _check_equal(answer[-14:], b"data: [DONE]\n\n")
    chunks = _events(answer) if is_streamed else [json.loads(answer)]
    pieces = [choice for chunk in chunks for choice in chunk["choices"]]
    _check_equal({piece["index"] for piece in pieces}, set(range(len(results))))
    for index, result in enumerate(results):
        own = [piece for piece in pieces if piece["index"] == index]
        _check_equal("".join(map(_text_of, own)), result.text)
        _check_equal(own[-1]["finish_reason"], result.finish_reason)
        _check_close([value for piece in own for value in _logprobs_of(piece)], result.logprobs or [])
    usage = chunks[-1]["usage"]
    _check_equal(usage["prompt_tokens"], prompt_tokens)
    _check_equal(usage["completion_tokens"], sum(len(result.token_ids) for result in results))


def _text_of(piece):
    if "text" in piece:
        return piece["text"]
    return piece.get("message", piece.get("delta")).get("content", "")


def _logprobs_of(piece):
    logprobs = piece["logprobs"] or {"content": []}
    return logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs["content"]]


def _check_equal(got, expected):
    assert got == expected, f"{got!r} is not {expected!r}"


def _check_close(got, expected):
    _check_equal(np.shape(got), np.shape(expected))
    assert np.allclose(got, expected, rtol=0, atol=TOLERANCE), f"{got!r} is not {expected!r}"
