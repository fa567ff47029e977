"""Embeddings and reranking, from a server with several bundles."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import twostroke
from tests.helpers import assert_close
from tests.sentence_models import LONG, TEXTS
from tests.server.running import eventually, serving


@pytest.fixture(scope="module")
def server(tiny, encoders):
    with serving(tiny, *encoders) as clients:
        yield clients


@pytest.fixture(scope="module")
def embedder(encoders):
    return twostroke.load(encoders[0], threads=1)


def embedded(server, texts, **fields):
    answer = server.client.embeddings.create(model="embedder", input=texts, **fields)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data], np.float32), answer.usage.prompt_tokens


def test_the_models_are_listed_by_their_folders_names(server):
    assert [each.id for each in server.client.models.list()] == ["tiny", "embedder", "reranker"]
    assert server.client.models.retrieve("tiny").max_model_len == 160


def test_embeddings_are_the_python_apis_as_floats_and_as_base64(server, embedder):
    texts = [*TEXTS, *(LONG[:size] for size in range(70, 0, -1))]  # more than one turn, and not in order of length
    floats, tokens = embedded(server, texts, encoding_format="float")
    assert_close(floats, embedder.embed(texts))
    assert tokens == sum(min(len(embedder.tokenizer.encode(text)), 64) for text in texts)
    body = {"model": "embedder", "input": "a", "encoding_format": "base64"}
    assert isinstance(server.http.post("/v1/embeddings", json=body).json()["data"][0]["embedding"], str)
    # The package asks for base64 unless told otherwise, and decodes it only after its strict check.
    lenient = openai.OpenAI(base_url=server.client.base_url, api_key="none", http_client=server.client._client)
    assert [each.embedding for each in lenient.embeddings.create(model="embedder", input=texts).data] == floats.tolist()
    assert_close(embedded(server, [2, 9, 3], encoding_format="float")[0], embedder.embed([[2, 9, 3]]))


def test_requests_that_arrive_together_share_a_pass_and_one_that_fails_harms_no_other(server, embedder, monkeypatch):
    batcher = server.models["embedder"].embed
    passes = []
    go = threading.Event()

    def run(inputs, run=batcher._run):
        passes.append(len(inputs))
        go.wait(30)
        if any(len(each.tokens.ids) == 2 for each in inputs):
            raise twostroke.RequestError("the empty one failed")
        return run(inputs)

    monkeypatch.setattr(batcher, "_run", run)
    texts = ["Fox", "Dog", "", "a Cat", "Owl"]
    with ThreadPoolExecutor(5) as pool:
        answers = [pool.submit(embedded, server, texts[0], encoding_format="float")]
        eventually(lambda: passes)
        answers += [pool.submit(embedded, server, text, encoding_format="float") for text in texts[1:]]
        eventually(lambda: len(batcher._waiting) == 4)
        go.set()
    assert passes[:2] == [1, 4]
    for text, answer in zip(texts, answers, strict=True):
        if text:
            assert_close(answer.result()[0][0], embedder.embed(text))
        else:
            assert "the empty one failed" in str(answer.exception())


def test_rerank_orders_the_documents_by_the_python_apis_scores(server, encoders):
    documents = ["A Fox", LONG, "Dog", "Tea"]
    scores = twostroke.load(encoders[1], threads=1).predict([("Who?", each) for each in documents])
    body = {"model": "reranker", "query": "Who?", "documents": [*documents[:3], {"text": "Tea"}], "top_n": 3}
    results = server.http.post("/v1/rerank", json=body).json()["results"]
    order = np.argsort(-scores)[:3].tolist()
    assert [(each["index"], each["document"]["text"]) for each in results] == [(i, documents[i]) for i in order]
    assert_close(np.array([each["relevance_score"] for each in results]), scores[order])


def test_a_query_is_not_read_more_often_than_a_body_could_hold_it(server):
    body = {"model": "reranker", "query": "a " * 5000, "documents": ["b"] * 2000}
    assert server.http.post("/v1/rerank", json=body).status_code == 413


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("embeddings", {"model": "embedder", "input": "a", "dimensions": 3}, "dimensions"),
        ("embeddings", {"model": "embedder", "input": ["a"] * 2049}, "2,048"),
        ("embeddings", {"model": "embedder", "input": [[2, 3], [2, 100_000, 3]]}, "input 2 of 2"),
        ("embeddings", {"model": "embedder", "input": "a", "prompt_name": "other"}, "no prompt named"),
        ("embeddings", {"model": "reranker", "input": "a"}, "no embeddings"),
        ("embeddings", {"model": "embedder", "input": [[50, 19]]}, "another tokenizer"),
        ("embeddings", {"input": "a"}, "model is missing"),
        ("rerank", {"model": "embedder", "query": "a", "documents": ["b"]}, "no pairs"),
        ("rerank", {"model": "reranker", "query": "a", "documents": []}, "documents"),
        ("completions", {"model": "embedder", "prompt": "a"}, "does not generate"),
    ],
)
def test_what_an_encoder_cannot_do_gets_a_400(server, route, body, named):
    response = server.http.post(f"/v1/{route}", json=body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
