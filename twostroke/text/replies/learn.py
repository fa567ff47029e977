"""Learns a reply's format from a chat template, and keeps only what reads the template's own renderings back."""

import json
from dataclasses import replace
from typing import Any

from twostroke.text.control import ControlTokens
from twostroke.text.replies.format import Expected, ReplyFormat, Start, Tools
from twostroke.text.replies.learn_calls import UnreadableError, learn_calls
from twostroke.text.replies.learn_reasoning import learn_reasoning
from twostroke.text.replies.marks import MARK, WORD, Marks, common_end
from twostroke.text.replies.parser import Reasoning, ReplyParser, ToolCall
from twostroke.text.replies.probes import ANSWER, KEYS, NAMES, THOUGHT, Call, Prober, Render, schema_of

_EVERY_TYPE: dict[str, Any] = {
    "code": ' a "b", \\n {c: 1}\n\t<é> ',
    "digits": "12",
    "flag": False,
    "items": [1, "two", {"three": [True]}],
    "number": -2.5,
    "record": {"empty": "", "none": None},
    "whole": 7,
}


def learn(render: Render, control: ControlTokens, literals: list[str], has_tools: bool) -> ReplyFormat:
    prober = Prober(render, Marks(control), has_tools)
    found = learn_reasoning(prober, literals)
    if not _reads_answers(prober, found):
        found = ReplyFormat(prober.marks)
    if not has_tools:
        return found
    found = _with_limits(prober, found)
    try:
        if not prober.prompt and prober.error:
            raise UnreadableError(f"fails on a question with tools ({prober.error.rstrip('.')})")
        if not prober.shows_tools():
            raise UnreadableError("does not show tools to the model")
        with_calls = replace(found, calls=learn_calls(prober, found))
        _check_calls(prober, with_calls)
    except UnreadableError as error:
        return replace(found, why_no_calls=str(error))
    return with_calls


def _with_limits(prober: Prober, found: ReplyFormat) -> ReplyFormat:
    """What one message with calls may hold."""
    calls: list[Call] = [(name, {KEYS[0]: ""}) for name in NAMES]
    error = prober.error
    one = prober.reply(calls=calls[:1])
    two = prober.reply(calls=calls)
    with_thought = prober.reply("", THOUGHT, calls[:1])
    with_both = prober.reply(ANSWER, THOUGHT, calls[:1])
    prober.error = error  # these refusals are no reason to refuse tools
    return replace(
        found,
        holds_one_call=NAMES[0] in one and not all(name in two for name in NAMES),
        holds_one_text=THOUGHT in with_thought and not with_both,
    )


def _reads_answers(prober: Prober, found: ReplyFormat) -> bool:
    for thought in ("", THOUGHT):
        before, is_shown, _ = prober.reply(ANSWER, thought).partition(ANSWER)
        reasoning = THOUGHT if THOUGHT in before else ""
        if is_shown and _read_back(prober, found, before + ANSWER, {}) != (reasoning, ANSWER, []):
            return False
    return True


def _check_calls(prober: Prober, found: ReplyFormat) -> None:
    assert found.calls
    tools = {NAMES[0]: schema_of(_EVERY_TYPE), NAMES[1]: schema_of({})}
    full: Call = (NAMES[0], _EVERY_TYPE)
    empty: Call = (NAMES[1], {})
    samples = [("", "", [full]), ("", THOUGHT, [empty]), (ANSWER, "", [full])]
    if found.calls.next:
        samples += [("", "", [full, empty]), ("", "", [empty, full])]
    turn_end = prober.reply(ANSWER).partition(ANSWER)[2]
    for content, thought, calls in samples:
        rendering = prober.reply(content, thought, calls)
        if not rendering and (content or thought):  # a template may refuse those beside a call
            continue
        rendering = rendering.removesuffix(common_end(rendering, turn_end))
        reasoning, text, read = _read_back(prober, found, rendering, tools)
        shown = "".join(word for word in (THOUGHT, ANSWER) if word in rendering)
        # As JSON, False differs from 0.
        if json.dumps(read, sort_keys=True) != json.dumps(calls, sort_keys=True) or reasoning + text != shown:
            raise UnreadableError("writes tool calls in a form that cannot be read back exactly")


def _read_back(prober: Prober, found: ReplyFormat, rendering: str, tools: Tools) -> tuple[str, str, list[Call]]:
    """The reasoning, the answer without marks, and the calls."""
    reply = prober.past_header(rendering)
    start = found.start_after(rendering.removesuffix(reply))
    if THOUGHT in reply and found.start_after(prober.prompt) is Start.REASONING:
        reply = reply[reply.index(THOUGHT) :]
        start = Start.REASONING
    parser = ReplyParser(Expected(found, start, tools), lambda text: text.translate(found.marks.spellings))
    parts = parser.push(reply.replace(WORD, "call00001"), last=True)
    reasoning = "".join(part.text for part in parts if isinstance(part, Reasoning))
    text = "".join(part for part in parts if isinstance(part, str))
    calls = [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]
    return reasoning, MARK.sub("", text).strip(), calls
