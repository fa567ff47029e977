"""A reply's tokens to its answer, its reasoning and its tool calls, a piece at a time."""

from collections.abc import Sequence

from twostroke.text.codec import Codec
from twostroke.text.replies.format import Expected
from twostroke.text.replies.parser import Reasoning, ReplyParser, ToolCall
from twostroke.text.stream import TextFilter, TextSink, TokenDecoder


class ReplyStream:
    """`push` gives the answer's text. Stop strings and the clean-up of spaces apply to that alone."""

    def __init__(
        self,
        expected: Expected,
        codec: Codec,
        prompt: Sequence[int],
        stop_strings: Sequence[str] = (),
        skip_special_tokens: bool = True,
        document: TextSink | None = None,
    ) -> None:
        """With a grammar, the text is its `document`'s: the very bytes that it has accepted."""
        self.reasoning: list[str] = []  # a piece for each token
        self.tool_calls: list[ToolCall] = []
        self.reasoning_tokens = 0
        marks = expected.format.marks
        skipped = codec.special_tokens if skip_special_tokens or document else {}
        self._marks = marks.of_token
        self._source = document or TokenDecoder(codec, prompt, {*skipped, *self._marks}, breaks=self._marks)
        self._filter = TextFilter(stop_strings, skipped, codec.settings.clean_up_spaces and not document)

        # What a mark becomes where it is not part of a marker, as tables for str.translate.
        no_stop_marks = {ord(mark): "" for mark in self._filter.marks.values()}
        shown = {ord(mark): marks.spellings[ord(mark)] for token, mark in self._marks.items() if token not in skipped}
        self._in_reasoning = no_stop_marks | dict.fromkeys(marks.spellings, "") | shown
        as_stop_marks = {ord(mark): self._filter.marks.get(token, "") for token, mark in self._marks.items()}
        self._in_answer = as_stop_marks | shown
        in_strings = no_stop_marks | marks.spellings
        hidden = {chr(code) for code, text in self._in_answer.items() if not text}
        self._parser = ReplyParser(expected, lambda text: text.translate(in_strings), hidden)

    @property
    def stopped(self) -> bool:
        return self._filter.stopped or self._source.stopped or self._parser.has_all_calls

    def push(self, token: int, last: bool) -> str:
        text = self._source.push(token, last)
        text += self._marks.get(token) or self._filter.marks.get(token, "")
        last = last or self._source.stopped
        answer = []
        reasoning = []
        for part in self._parser.push(text, last):
            if isinstance(part, str):
                answer.append(self._filter.push(part.translate(self._in_answer), last=False))
            elif isinstance(part, Reasoning):
                reasoning.append(part.text.translate(self._in_reasoning))
            else:
                self.tool_calls.append(part)
            if self._filter.stopped:
                break
        if not self._filter.stopped and (last or self._parser.has_all_calls):
            answer.append(self._filter.push("", last=True))
        self.reasoning.append("".join(reasoning))
        if self._parser.has_just_reasoned:  # so the tokens of an opening marker count once it is whole
            self.reasoning_tokens = len(self.reasoning)
        return "".join(answer)
