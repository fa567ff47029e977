"""What a request tells its caller."""

from dataclasses import dataclass, field
from typing import Any, Literal

from twostroke.text.replies.parser import ToolCall

FinishReason = Literal["stop", "length"]
Alternatives = dict[int, float]  # the likeliest tokens' log-probabilities, the best first


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt's, which prefix reuse spared computing
    reasoning_tokens: int = 0  # of the completion's


@dataclass(frozen=True)
class ToolCallPiece:
    """A streamed tool call. It comes in one piece, since only a whole call is known to be one."""

    index: int  # of the call, in its reply
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Result:
    text: str | None  # None when the bundle has no tokenizer
    token_ids: list[int]  # the new ones, with the end token if one was produced
    finish_reason: FinishReason
    logprobs: list[float] | None = None  # the model's own, for each new token, if they were asked for
    score: float | None = None  # a beam's, as transformers' sequences_scores
    top_logprobs: list[Alternatives] | None = None
    usage: Usage | None = field(default=None, compare=False)  # what was cached depends on earlier calls
    reasoning: str = ""  # in a chat, where `text` is the answer alone
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the chat's next message."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True)
class Event:
    """One new token of a stream."""

    token_id: int
    text: str  # what this token makes final, which may be nothing, or more than its own
    logprob: float | None = None
    top_logprobs: Alternatives | None = None
    finish_reason: FinishReason | None = None  # on the last event
    usage: Usage | None = None  # on the last event
    index: int = 0  # of its text, in a stream of several: by prompt, and then by sample
    reasoning: str = ""  # as `text`, in a chat
    tool_calls: tuple[ToolCallPiece, ...] = ()


@dataclass(frozen=True)
class Status:
    """A model at one moment."""

    is_alive: bool  # false once it is closed, or its thread has died
    running: int  # requests
    waiting: int
    cache_used: int  # tokens' worth of pages that running requests hold
    cache_capacity: int


@dataclass(frozen=True)
class Score:
    token_ids: list[int]  # the prompt's
    logprobs: list[float]  # of each token after the first
    top_logprobs: list[Alternatives] | None = None


@dataclass(frozen=True)
class Ready:
    """The request has ended, or has done all that its caller has asked so far. Its caller may now read it."""


Reply = Event | Ready | BaseException
