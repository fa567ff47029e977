"""The output items of /v1/responses, and the events that tell of each one's start, growth and end."""

from collections.abc import Iterator
from typing import Literal

from twostroke.runtime.events import Event
from twostroke.server.chat import token_logprobs
from twostroke.server.exchange import Json
from twostroke.server.generating import new_id
from twostroke.server.vocabulary import Vocabulary
from twostroke.text.replies.parser import new_call_id

Kind = Literal["message", "reasoning", "function_call"]
Notice = tuple[str, Json]  # an event's type after "response.", and its fields

_PREFIXES = {"message": "msg_", "reasoning": "rs_", "function_call": "fc_"}
_GROWING = {"message": "output_text", "reasoning": "reasoning_text", "function_call": "function_call_arguments"}


class _OpenItem:
    def __init__(self, kind: Kind, index: int, name: str | None) -> None:
        self.kind = kind
        self._id = new_id(_PREFIXES[kind])
        self._index = index
        self._name = name
        self._call_id = new_call_id()
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._place: Json = {"item_id": self._id, "output_index": index}
        if kind != "function_call":
            self._place["content_index"] = 0

    def start(self) -> Iterator[Notice]:
        yield "output_item.added", {"output_index": self._index, "item": self.as_json("in_progress")}
        if self.kind != "function_call":
            yield "content_part.added", {**self._place, "part": self._part()}

    def grow(self, piece: str, logprobs: list[Json]) -> Notice:
        self._pieces.append(piece)
        self._logprobs += logprobs
        more = {"logprobs": logprobs} if self.kind == "message" else {}
        return f"{_GROWING[self.kind]}.delta", {**self._place, "delta": piece, **more}

    def end(self, status: str) -> Iterator[Notice]:
        text = "".join(self._pieces)
        if self.kind == "function_call":
            yield "function_call_arguments.done", {**self._place, "name": self._name, "arguments": text}
        else:
            more = {"logprobs": self._logprobs} if self.kind == "message" else {}
            yield f"{_GROWING[self.kind]}.done", {**self._place, "text": text, **more}
            yield "content_part.done", {**self._place, "part": self._part()}
        yield "output_item.done", {"output_index": self._index, "item": self.as_json(status)}

    def as_json(self, status: str) -> Json:
        item = {"id": self._id, "type": self.kind, "status": status}
        if self.kind == "function_call":
            return {**item, "call_id": self._call_id, "name": self._name, "arguments": "".join(self._pieces)}
        content = [] if status == "in_progress" else [self._part()]
        own: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return {**item, **own, "content": content}

    def _part(self) -> Json:
        part: Json = {"type": _GROWING[self.kind], "text": "".join(self._pieces)}
        if self.kind == "message":
            part |= {"annotations": [], "logprobs": list(self._logprobs)}
        return part


class Output:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.items: list[Json] = []  # that have ended
        self._vocabulary = vocabulary
        self._open: _OpenItem | None = None
        self._logprobs: list[Json] = []  # of the tokens whose text is not out yet

    def add(self, event: Event) -> Iterator[Notice]:
        self._logprobs += token_logprobs(event, self._vocabulary)
        if event.reasoning:
            self._logprobs = []
            yield from self._grow("reasoning", event.reasoning)
        if event.text:
            yield from self._grow("message", event.text)
        for piece in event.tool_calls:
            self._logprobs = []
            yield from self._grow("function_call", piece.arguments, piece.name)

    def end(self, status: str) -> Iterator[Notice]:
        if self._open is None:  # an empty answer is still a message
            yield from self._start("message", None)
        yield from self._close(status)

    def _grow(self, kind: Kind, piece: str, name: str | None = None) -> Iterator[Notice]:
        if self._open is None or self._open.kind != kind or name is not None:
            yield from self._close("completed")
            yield from self._start(kind, name)
        assert self._open is not None
        yield self._open.grow(piece, self._logprobs)
        self._logprobs = []

    def _start(self, kind: Kind, name: str | None) -> Iterator[Notice]:
        self._open = _OpenItem(kind, len(self.items), name)
        return self._open.start()

    def _close(self, status: str) -> Iterator[Notice]:
        if self._open is not None:
            self.items.append(self._open.as_json(status))
            yield from self._open.end(status)
