"""Finds the markers around a reply's reasoning and its answer."""

import re
from dataclasses import replace

from twostroke.text.replies.format import ReplyFormat
from twostroke.text.replies.marks import MARK, WORD, common_end, common_start, stands_out, units
from twostroke.text.replies.probes import ANSWER, NAMES, THOUGHT, Prober

_CLOSING_TAG = re.compile(r"</[^<>\s]+>|\[/[A-Z_]+\]")
_MOST_TAGS = 16
_LABELLED = re.compile(rf"({MARK.pattern})\w+({MARK.pattern})")


def learn_reasoning(prober: Prober, literals: list[str]) -> ReplyFormat:
    """`literals` are the strings in the template's source."""
    plain = prober.reply(ANSWER)
    opener, closer = _shown_markers(prober, plain) or _dropped_markers(prober, plain, literals) or ("", "")
    found = ReplyFormat(prober.marks, opener, closer)
    if ANSWER not in plain or not continues_prompt(prober, found, plain):
        return found
    before, _, after = prober.past_header(plain).partition(ANSWER)
    answer_open = past_reasoning(found, before).strip()
    if not stands_out(answer_open):
        return found
    labelled = _LABELLED.fullmatch(answer_open)
    if labelled:  # the reply is a run of messages, each with a label, and what closes the reasoning closes any of them
        any_label = labelled[1] + WORD + labelled[2]
        with_type = f"{answer_open[:-1]} {WORD}{labelled[2]}"  # the answer's label, and then a word such as "json"
        return replace(found, answer_open=(answer_open, any_label, with_type), answer_close=(closer,) if closer else ())
    return replace(found, answer_open=(answer_open,), answer_close=tuple(units(after.strip())[:1]))


def past_reasoning(found: ReplyFormat, text: str) -> str:
    return text.rpartition(found.reasoning_close)[2] if found.reasoning_close else text


def continues_prompt(prober: Prober, found: ReplyFormat, rendering: str) -> bool:
    """Whether the rendering starts as the prompt does, but for the markers of reasoning."""
    rest = prober.prompt.removeprefix(common_start(prober.prompt, rendering))
    for marker in (found.reasoning_open, found.reasoning_close, *found.answer_open):
        rest = rest.replace(marker, "")
    return not rest.strip()


def _shown_markers(prober: Prober, plain: str) -> tuple[str, str] | None:
    """Where the template writes a message's reasoning. Some do so only for a typed part, or only before a call."""
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
    rendering = prober.reply(ANSWER, THOUGHT)
    if THOUGHT not in rendering:
        rendering = prober.reply(parts)
    if THOUGHT not in rendering or "'type'" in rendering or '"type"' in rendering:  # it has printed the list
        rendering = prober.reply("", THOUGHT, [(NAMES[0], {})])
    before, is_shown, after = rendering.partition(THOUGHT)
    between, has_answer, _ = after.partition(ANSWER)
    if not is_shown or not between.strip() or ANSWER in before:
        return None

    closer = units(between.strip())[0]
    if has_answer:
        rest = between.strip().removeprefix(closer)
        before_answer = prober.past_header(plain).partition(ANSWER)[0].rstrip()
        closer += rest.removesuffix(common_end(rest, before_answer))

    header = common_start(common_start(before, prober.prompt), prober.earlier_reply(ANSWER))
    opener = before.removeprefix(header).strip() or prober.prompt.removeprefix(header).strip()
    opener = opener or "".join(units(before.strip())[-1:])  # every turn has a reasoning block, if only an empty one
    return (opener, closer.strip()) if opener else None


def _dropped_markers(prober: Prober, plain: str, literals: list[str]) -> tuple[str, str] | None:
    """A pair of tags whose text the template cuts from a message, or that it writes empty to turn reasoning off."""
    tags = list(dict.fromkeys(_CLOSING_TAG.findall("\n".join(literals))))
    if not tags:
        return None
    turned_off = prober.after_question([], add_generation_prompt=True, enable_thinking=False)
    endings = ["".join(text.split()) for text in (turned_off, plain.partition(ANSWER)[0])]
    for closing in tags[:_MOST_TAGS]:
        opening = closing.replace("/", "", 1)
        rendering = prober.earlier_reply(opening + THOUGHT + closing + ANSWER)
        is_cut = ANSWER in rendering and THOUGHT not in rendering
        empty_block = prober.marks.mark(opening + closing)
        if is_cut or any(ending.endswith(empty_block) for ending in endings):
            return prober.marks.learn(opening), prober.marks.learn(closing)
    return None
