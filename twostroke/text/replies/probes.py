"""Made-up replies, as a chat template writes them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from twostroke.errors import RequestError
from twostroke.text.messages import REASONING, Message
from twostroke.text.replies.marks import WORD, Marks, common_start
from twostroke.text.schemas import Schema, type_of

Render = Callable[[list[Message], Mapping[str, Any]], str]  # from messages and variables
Call = tuple[str, dict[str, Any]]

# Words that no template holds, and that its filters leave as they are.
QUESTION = "zqquestion"
THOUGHT = "zqthought"
ANSWER = "zqanswer"
NAMES = ("zqfirst", "zqsecond")
KEYS = ("zqkeya", "zqkeyb")
_IDS = ("zqcallida", "zqcallidb")


class Prober:
    """Each rendering is the marked text after the user's question, or "" if the template refuses the chat."""

    def __init__(self, render: Render, marks: Marks, has_tools: bool) -> None:
        self.marks = marks
        self.error = ""  # the last that the template raised
        self._render = render
        self._has_tools = has_tools
        self.prompt = self.after_question([], add_generation_prompt=True)

    def shows_tools(self) -> bool:
        prompt = self._whole([], {"add_generation_prompt": True})
        return all(name in prompt for name in NAMES)

    def reply(self, content: object = "", thought: str = "", calls: Sequence[Call] = ()) -> str:
        message: Message = {"role": "assistant", "content": content}
        if thought:
            message |= dict.fromkeys(REASONING, thought)
        if calls:
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for call_id, (name, arguments) in zip(_IDS, calls, strict=False)
            ]
        return self.after_question([message])

    def earlier_reply(self, content: str) -> str:
        """Templates leave the reasoning out of a turn that is not the last."""
        return self.after_question([{"role": "assistant", "content": content}, {"role": "user", "content": "?"}])

    def past_header(self, rendering: str) -> str:
        """Without what the prompt has written already."""
        return rendering.removeprefix(common_start(self.prompt, rendering))

    def after_question(self, messages: list[Message], **variables: Any) -> str:
        text = self._whole(messages, variables).partition(QUESTION)[2]
        for call_id in _IDS:
            text = text.replace(call_id, WORD)
        return self.marks.learn(text)

    def _whole(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        tools = [_tool(name) for name in NAMES] if self._has_tools else None
        defaults = {"tools": tools, "documents": None, "add_generation_prompt": False, "enable_thinking": True}
        try:
            return self._render([{"role": "user", "content": QUESTION}, *messages], defaults | dict(variables))
        except RequestError as error:
            self.error = str(error)
            return ""


def schema_of(arguments: Mapping[str, Any]) -> Schema:
    properties = {key: {"type": type_of(value), "description": "A value"} for key, value in arguments.items()}
    return {"type": "object", "properties": properties, "required": list(arguments)}


def _tool(name: str) -> Schema:
    parameters = schema_of(dict.fromkeys(KEYS, ""))
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}
