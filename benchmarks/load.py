"""Clients that each send their next request when the last has ended, and note when every token arrives."""

import asyncio
import json
import re
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np
import uvloop

import twostroke
from benchmarks.engines import THREADS
from benchmarks.harness import prompts

PROMPT_TOKENS = 128
NEW_TOKENS = (32, 96)  # the least and the most: answers of one length would keep the clients in step

_EVENT = re.compile(rb"^data: (\{.*\})\n", re.MULTILINE)

T = TypeVar("T")


class Question(NamedTuple):
    prompt: list[int]
    new_tokens: int


Work = list[list[Question]]  # for each client


class Timing(NamedTuple):
    """Of one answer, in `perf_counter`'s seconds."""

    asked: float
    arrivals: list[float]  # of each piece of text


def new_work(clients: int, each: int, seed: int) -> Work:
    """Random prompts, so that no two have a prefix to share."""
    unused = iter(prompts(clients * each, PROMPT_TOKENS, seed))
    lengths = np.linspace(*NEW_TOKENS, clients * each).round().astype(int)
    by_client = np.random.default_rng(seed).permutation(lengths).reshape(clients, each).tolist()
    return [[Question(next(unused), length) for length in own] for own in by_client]


class InProcess:
    """Streams from the Python API, on the model as the server loads it."""

    def __init__(self, bundle: str) -> None:
        self._model = twostroke.load(bundle, threads=THREADS, max_batch=32)

    def __call__(self, work: Work) -> list[Timing]:
        return uvloop.run(_ask_all(work, self._ask))

    async def _ask(self, question: Question) -> Timing:
        timing = Timing(time.perf_counter(), [])
        options = {"max_new_tokens": question.new_tokens, "do_sample": False, "eos_token_id": []}
        async for event in self._model.astream(question.prompt, events=True, **options):
            if event.text:
                timing.arrivals.append(time.perf_counter())
        _check_length(event.usage.completion_tokens, question)
        return timing


def over_http(port: int, work: Work) -> list[Timing]:
    """Streams from /v1/completions."""

    async def ask(question: Question) -> _Recording:
        recording = _Recording(question)
        await asyncio.get_running_loop().create_connection(lambda: recording, "127.0.0.1", port)
        await recording.ended.wait()
        return recording

    return [recording.timing() for recording in uvloop.run(_ask_all(work, ask))]


class _Recording(asyncio.Protocol):
    """The client shares the cores with the server, so it parses nothing until the run is over."""

    def __init__(self, question: Question) -> None:
        self.ended = asyncio.Event()
        self._question = question
        self._asked = time.perf_counter()
        self._reads: list[bytes] = []
        self._times: list[float] = []

    def connection_made(self, transport: asyncio.Transport) -> None:
        fields = {"prompt": self._question.prompt, "max_tokens": self._question.new_tokens, "ignore_eos": True}
        fields |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps(fields)
        headers = (
            f"Host: localhost\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        transport.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())

    def data_received(self, data: bytes) -> None:
        self._times.append(time.perf_counter())
        self._reads.append(data)

    def connection_lost(self, _: Exception | None) -> None:
        self.ended.set()

    def timing(self) -> Timing:
        answer = b"".join(self._reads)
        if b"data: [DONE]" not in answer:
            raise RuntimeError(f"an answer did not reach its end: {answer[-500:]!r}")
        read_ends = list(accumulate(map(len, self._reads)))
        arrivals = []
        for event in _EVENT.finditer(answer):
            chunk = json.loads(event[1])
            if any(choice["text"] for choice in chunk["choices"]):
                arrivals.append(self._times[bisect_left(read_ends, event.end())])
        _check_length(chunk["usage"]["completion_tokens"], self._question)
        return Timing(self._asked, arrivals)


async def _ask_all(work: Work, ask: Callable[[Question], Awaitable[T]]) -> list[T]:
    async def client(questions: list[Question]) -> list[T]:
        return [await ask(question) for question in questions]

    return [answer for answers in await asyncio.gather(*map(client, work)) for answer in answers]


def _check_length(tokens: int, question: Question) -> None:
    if tokens != question.new_tokens:
        raise RuntimeError(f"an answer has {tokens} tokens, and {question.new_tokens} were asked for.")
