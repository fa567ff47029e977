"""/v1/embeddings, /v1/rerank in the form that Cohere and Jina share, and /v1/predict."""

import asyncio
import base64
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from twostroke.runtime.encoder_inputs import Input
from twostroke.server.errors import ApiError
from twostroke.server.exchange import Call, Json
from twostroke.server.fields import Count, Fields, ModelRequest, Prompt, listed_prompts, parse
from twostroke.server.generating import new_id
from twostroke.server.models import ServedEncoder

MAX_INPUTS = 2048  # OpenAI's


class EmbeddingRequest(ModelRequest, kw_only=True):
    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    prompt_name: str | None = None  # sentence-transformers'


class _Document(Fields):
    text: str


class RerankRequest(ModelRequest, kw_only=True):
    query: str
    documents: Annotated[list[str | _Document], Meta(min_length=1, max_length=MAX_INPUTS)]
    top_n: Count | None = None
    return_documents: bool = True
    prompt_name: str | None = None


class PredictRequest(ModelRequest, kw_only=True):
    # Each is a text, a pair of texts or a chat.
    input: Annotated[list[str | list[str | dict[str, Any]]], Meta(min_length=1, max_length=MAX_INPUTS)]
    prompt_name: str | None = None
    raw_scores: bool = False


async def embed(call: Call, body: Json) -> Json:
    request = parse(body, EmbeddingRequest)
    served = call.service.models.find(request.model, ServedEncoder)
    items = listed_prompts(request.input, "input")
    if len(items) > MAX_INPUTS:
        raise ApiError(f"input has {len(items):,} items, and the limit is {MAX_INPUTS:,}. Send fewer.", "input")
    _check_token_ids(served, items)
    width = served.encoder.embed([]).shape[1]
    if request.dimensions not in (None, width):  # cutting a vector short spoils it, unless it was trained for that
        raise ApiError(f"this model's embeddings have {width} dimensions. Leave dimensions out.", "dimensions")
    inputs = await asyncio.to_thread(served.encoder.read, items, request.prompt_name)
    data = []
    for index, vector in enumerate(await served.embed(inputs)):
        is_float = request.encoding_format == "float"
        embedding = vector.tolist() if is_float else base64.b64encode(vector.astype("<f4").tobytes()).decode()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    return {"object": "list", "model": served.name, "data": data, "usage": _usage(call, served, inputs)}


async def rerank(call: Call, body: Json) -> Json:
    request = parse(body, RerankRequest)
    served = call.service.models.find(request.model, ServedEncoder)
    if served.encoder.predict([]).ndim != 1:
        raise ApiError(
            f"the model {served.name} gives a pair several scores, so it cannot rank. Use a reranker.", "model"
        )
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    most = call.service.settings.max_body_bytes
    if len(request.query) * len(texts) > most:  # it is read again with each
        raise ApiError(f"the query times the documents is over {most:,} characters. Shorten the query.", "query", 413)
    pairs = [(request.query, text) for text in texts]
    inputs = await asyncio.to_thread(served.encoder.read, pairs, request.prompt_name)
    scores = await served.predict(inputs)
    results = []
    for index in np.argsort(-scores, kind="stable")[: request.top_n].tolist():
        result: dict[str, Any] = {"index": index, "relevance_score": float(scores[index])}
        if request.return_documents:
            result["document"] = {"text": texts[index]}
        results.append(result)
    return {"id": new_id("rerank-"), "model": served.name, "results": results, "usage": _usage(call, served, inputs)}


async def predict(call: Call, body: Json) -> Json:
    request = parse(body, PredictRequest)
    served = call.service.models.find(request.model, ServedEncoder)
    served.encoder.predict([])  # it refuses a model that gives no scores, before anything is tokenized
    inputs = await asyncio.to_thread(served.encoder.read, request.input, request.prompt_name)
    scores = await (served.predict_raw if request.raw_scores else served.predict)(inputs)
    data = [{"index": index, "scores": row} for index, row in enumerate(scores.reshape(len(inputs), -1).tolist())]
    return {"object": "list", "model": served.name, "data": data, "usage": _usage(call, served, inputs)}


def _check_token_ids(served: ServedEncoder, items: list[Prompt]) -> None:
    """Some clients send the ids of OpenAI's tokenizer. This model's own start and end tokens tell them apart."""
    tokenizer = served.encoder.tokenizer
    frame = tokenizer.encode("").ids if tokenizer else []
    ends = {*frame[:1], *frame[-1:]}
    if any(isinstance(item, list) and not ends <= {*item[:1], *item[-1:]} for item in items):
        raise ApiError(
            "input has token ids without this model's start and end tokens, so they are another tokenizer's. "
            "Send text: in LangChain, pass check_embedding_ctx_length=False.",
            "input",
        )


def _usage(call: Call, served: ServedEncoder, inputs: list[Input]) -> Json:
    tokens = sum(len(each.tokens.ids) for each in inputs)
    call.service.metrics.tokens.labels(served.name, "prompt").inc(tokens)
    return {"prompt_tokens": tokens, "total_tokens": tokens}
