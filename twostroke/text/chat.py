"""From a conversation to token ids, as transformers' apply_chat_template."""

import io
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from twostroke.bundle.manifest import DecoderManifest, EncoderManifest, TransformerManifest
from twostroke.errors import LimitError, RequestError, brief
from twostroke.text import messages as message_forms
from twostroke.text.codec import Codec
from twostroke.text.control import ControlTokens, Sanitizer
from twostroke.text.history import fit_calls
from twostroke.text.messages import REASONING, Message
from twostroke.text.replies.format import ReplyFormat
from twostroke.text.replies.probes import Render
from twostroke.text.tools import completed, tool_schemas
from twostroke.text.values import plain_data

if TYPE_CHECKING:
    from twostroke.text.template import Template

_SETTINGS = ("chat_template", "continue_final_message", "sanitize_control_tokens")
_REPLY_SETTINGS = ("tool_choice", "parallel_tool_calls")  # a template may read these too
# Every template is given these, whether it reads them or not.
_VARIABLES = ("tools", "documents", "add_generation_prompt", "enable_thinking")
# apply_chat_template's arguments that shape its result, each with the values that leave it a list of ids.
_RESULT_FORMS: dict[str, tuple[object, ...]] = {
    "tokenize": (True,),
    "padding": (False, "do_not_pad"),
    "truncation": (False, "do_not_truncate"),
    "max_length": (),
    "return_tensors": (),
    "return_dict": (False,),
    "return_assistant_tokens_mask": (False,),
    "tokenizer_kwargs": ({},),
}
_OURS = {*_SETTINGS, *_REPLY_SETTINGS, *_VARIABLES, *_RESULT_FORMS}
# A template may read one of these that the tokenizer does not set.
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_VAST = 2**21  # characters
_END = "CONTINUE_FINAL_MESSAGE_TAG "  # follows the text to continue, to show where the template put its end


@dataclass(frozen=True)
class Conversation:
    """Messages, and apply_chat_template's other arguments."""

    messages: object
    arguments: Mapping[str, Any] = field(default_factory=dict)


class ChatEncoder:
    def __init__(self, codec: Codec, templates: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._codec = codec
        self._templates = templates
        self._special_tokens = special_tokens
        self._control_tokens = lru_cache(maxsize=8)(partial(ControlTokens, codec))
        self._formats = lru_cache(maxsize=32)(self._learn_format)

    @classmethod
    def of(cls, manifest: TransformerManifest, codec: Codec) -> "ChatEncoder":
        if isinstance(manifest, DecoderManifest):
            return cls(codec, manifest.chat_templates, manifest.special_tokens)
        if isinstance(manifest, EncoderManifest) and manifest.encoding.recipe.chat is not None:
            chat = manifest.encoding.recipe.chat
            return cls(codec, chat.templates, chat.special_tokens)
        return cls(codec, {}, {})

    def argument_names(self, arguments: Mapping[str, Any]) -> set[str]:
        """All that has a meaning for the template that these arguments choose."""
        own = self._template(arguments).variables - {"messages", "strftime_now"}
        return {*_OURS, *own}

    def template_variables(self) -> set[str]:
        """What the bundle's own templates read, apart from the chat itself and what the tokenizer or we supply."""
        names: set[str] = set()
        for source in self._templates.values():
            with suppress(RequestError):  # a chat that uses the broken template says what is wrong with it
                names |= _compiled(source).variables
        names -= {"messages", "strftime_now", *_OURS}
        names -= {*_SPECIAL_TOKENS, *self._special_tokens}
        return names | {"enable_thinking"}

    def encode(
        self, chat: Conversation, check_length: Callable[[str], None] = lambda _: None, now: datetime | None = None
    ) -> list[int]:
        """`check_length` sees the text before it is tokenized, and the start of a vast one while it is written."""
        template = self._template(chat.arguments)
        continued = _continued_field(chat.arguments)
        variables = _variables(chat.arguments, continued)
        messages = message_forms.prepare(chat.messages)
        now = now or datetime.now()

        def render(messages: list[Message], variables: Mapping[str, Any] = variables) -> str:
            pieces = template.render({**self._special_tokens, **variables, "messages": messages}, now)
            return _joined(pieces, check_length)

        if variables["tools"]:
            variables["tools"] = _showable_tools(variables, render)
        messages = fit_calls(messages, partial(self._format, chat.arguments, has_tools=True))
        message_forms.join_unread_parts(messages, render)
        message_forms.check_system_messages(messages, render)
        if continued:
            _mark_end(messages[-1], continued, template)
        text = render(messages)
        check_length(text)
        if chat.arguments.get("sanitize_control_tokens") is False:
            return list(self._codec.encode(_cut_at_end(text, continued), add_special_tokens=False).ids)

        sanitizer = Sanitizer(self._control_tokens(template))
        marked_messages = sanitizer.mark(messages)
        sanitizer.keep_apart(marked_messages)
        marked_variables = sanitizer.mark(variables)
        if marked_messages != messages or marked_variables != variables:
            text = render(marked_messages, marked_variables)
        return sanitizer.encode(_cut_at_end(text, continued))

    def reply_format(self, arguments: Mapping[str, Any]) -> ReplyFormat:
        return self._format(arguments, has_tools=bool(arguments.get("tools")))

    def _format(self, arguments: Mapping[str, Any], has_tools: bool) -> ReplyFormat:
        """It is learned once for each template, and for each setting of the template's own variables."""
        template = self._template(arguments)
        names = template.variables.intersection(arguments) - {"messages", *_OURS}
        variables = plain_data({name: arguments[name] for name in sorted(names)}, "the template's variables")
        as_key = json.dumps(variables, skipkeys=True, default=lambda _: None)
        return self._formats(template, as_key, has_tools)

    def turns_reasoning_off(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the arguments use a switch that the template has. To print any effort is not to know "none"."""
        template = self._template(arguments)
        if "enable_thinking" in template.variables and arguments.get("enable_thinking") is False:
            return True
        knows_none = "reasoning_effort" in template.variables and "none" in template.literals
        return knows_none and arguments.get("reasoning_effort") == "none"

    def _learn_format(self, template: "Template", variables_json: str, has_tools: bool) -> ReplyFormat:
        from twostroke.text.replies.learn import learn  # slow to import, and only a chat needs it

        fixed = {**self._special_tokens, **json.loads(variables_json)}
        now = datetime.now()

        def render(messages: list[Message], variables: Mapping[str, Any]) -> str:
            return "".join(template.render({**fixed, **variables, "messages": messages}, now))

        return learn(render, self._control_tokens(template), template.literals, has_tools)

    def _template(self, arguments: Mapping[str, Any]) -> "Template":
        chosen = arguments.get("chat_template")
        if chosen is None:
            if not self._templates:
                raise RequestError(
                    "this model has no chat template. Use generate, or export an instruction-tuned model."
                )
            has_tools = arguments.get("tools") is not None
            chosen = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if isinstance(chosen, str) and chosen in self._templates:
            return _compiled(self._templates[chosen])
        if isinstance(chosen, str) and ("{{" in chosen or "{%" in chosen):
            return _compiled(chosen)
        choices = ", or ".join(["a template's text", *map(repr, self._templates)])
        raise RequestError(f"this model has no chat template named {brief(chosen)}. As chat_template, pass {choices}.")


def _compiled(source: str) -> "Template":
    from twostroke.text.template import compiled  # slow to import, and only a chat needs it

    return compiled(source)


def _joined(pieces: Iterable[str], check_length: Callable[[str], None]) -> str:
    text = io.StringIO(newline="")
    checkpoint = _VAST
    for piece in pieces:
        text.write(piece)
        if text.tell() > checkpoint:
            check_length(text.getvalue())
            checkpoint = 2 * text.tell()
    return text.getvalue()


def _variables(arguments: Mapping[str, Any], continued: str | None) -> dict[str, Any]:
    variables: dict[str, Any] = {"add_generation_prompt": not continued, "tools": None, "documents": None}
    for name, value in arguments.items():
        if name in _RESULT_FORMS:
            if value is not None and value not in _RESULT_FORMS[name]:
                raise RequestError(f"{name}={brief(value)} is not supported: a chat becomes a list of token ids.")
        elif name not in _SETTINGS:
            variables[name] = tool_schemas(value) if name == "tools" else value
    copied: dict[str, Any] = plain_data(variables, "the template's variables")
    for name, kinds in ("tools", "JSON schemas or of functions"), ("documents", "dicts"):
        items = [] if copied[name] is None else copied[name]
        if not isinstance(items, list | tuple) or not all(isinstance(item, dict) for item in items):
            raise RequestError(f"{name} is a list of {kinds}.")
    if not isinstance(arguments.get("sanitize_control_tokens"), bool | None):
        raise RequestError("sanitize_control_tokens is True or False.")
    return copied


def _showable_tools(variables: Mapping[str, Any], render: Render) -> object:
    """A tool's optional fields are filled in only for a template that fails without them, since others print them."""
    given = variables["tools"]
    filled = [completed(tool) for tool in given]
    if filled == list(given):
        return given
    for tools in given, filled:
        try:
            render([{"role": "user", "content": "?"}], {**variables, "tools": tools})
        except LimitError:
            raise
        except RequestError:
            continue
        return tools
    return given


def _continued_field(arguments: Mapping[str, Any]) -> str | None:
    """The field of the last message that the model is to go on with."""
    wanted = arguments.get("continue_final_message")
    if not wanted:
        return None
    if arguments.get("add_generation_prompt"):
        raise RequestError("continue_final_message and add_generation_prompt exclude each other. Pass one.")
    return wanted if isinstance(wanted, str) else "content"


def _mark_end(message: Message, name: str, template: "Template") -> None:
    value = message.get(name)
    names = [name]
    if name in REASONING:
        names = [each for each in REASONING if message.get(each) == value]
    if value is not None and not any(each in template.source for each in names):
        raise RequestError(f"continue_final_message is {name!r}, and the chat template does not show that field.")
    if isinstance(value, str):
        for each in names:
            message[each] += _END
        return
    parts = value if isinstance(value, list | tuple) else []
    texts = [part for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
    if not texts:
        raise RequestError(f"continue_final_message is set, and the last message has no text in {name!r}.")
    texts[-1]["text"] += _END


def _cut_at_end(text: str, continued: str | None) -> str:
    if not continued:
        return text
    before, found, after = text.rpartition(_END.strip())
    if not found:
        raise RequestError("continue_final_message is set, and the chat template leaves the last message out.")
    is_trimmed = not after.startswith(" ")
    return before.rstrip() if is_trimmed else before
