"""A tokenizer.json, with the settings that transformers keeps outside it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from typing import Literal

from tokenizers import Encoding, Tokenizer

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, TextSettings, TransformerManifest, damaged
from twostroke.errors import RequestError, summary

Side = Literal["left", "right"]
Offsets = list[tuple[int, int]]

# Tokenizing takes some 100 bytes for each character, so a long text is first measured a chunk at a time.
CHUNK = 32_768  # characters
_CUT_ERROR = 128  # tokens: more than a cut adds to a count, even inside a word
_BRIEF = 2048  # characters that take too little time to be worth handing to the library's threads
_CLEAN_UPS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # each loses its spaces, in turn
_FIRST_PROCESS = os.getpid()


class Codec:
    def __init__(self, tokenizer: Tokenizer, settings: TextSettings) -> None:
        tokenizer.encode_special_tokens = settings.split_special_tokens
        self.tokenizer = tokenizer
        self.settings = settings
        self.added_tokens = tokenizer.get_added_tokens_decoder()
        self.special_tokens = {index: token.content for index, token in self.added_tokens.items() if token.special}
        self._cutters: dict[tuple[int, Side], Tokenizer] = {}

    @classmethod
    def of(cls, bundle: Bundle) -> "Codec | None":
        if names.TOKENIZER not in bundle.manifest.files:
            return None
        try:
            tokenizer = Tokenizer.from_file(str(bundle.file(names.TOKENIZER)))
        except Exception as error:  # tokenizers raises nothing narrower
            raise damaged(bundle.path / names.TOKENIZER, summary(error)) from error
        return cls(tokenizer, bundle.manifest_as(TransformerManifest).text)

    def encode(self, text: str, pair: str | None = None, add_special_tokens: bool = True) -> Encoding:
        return self._encode(self.tokenizer, text, pair, add_special_tokens)

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether a long text has more tokens than this. It reads no more of the text than it takes to tell."""
        if len(text) <= CHUNK:
            return False
        least = 0
        for chunk in _chunks(text):
            least += max(self._count(chunk) - _CUT_ERROR, 0)
            if least > limit:
                return True
        return False

    def encode_truncated(self, texts: Sequence[str], limit: int, side: Side) -> tuple[Encoding, Offsets]:
        """A text or a pair, cut as transformers cuts it. The offsets count in the texts as they were given."""
        kept = list(texts)
        if max(map(len, texts)) > CHUNK or _is_a_long_pair(texts, limit):
            # Of a pair, the text with more tokens may keep one more than the other, so it must stay the longer.
            needed = limit
            for index in self._shortest_first(texts):
                kept[index] = self.shortened(texts[index], needed, side)
                needed = max(limit, self._count(kept[index]))
        encoding = self._encode(self._cutter(limit, side), kept[0], kept[1] if len(kept) > 1 else None, True)
        offsets = encoding.offsets
        if side == "left":
            shifts = [0 if index is None else len(texts[index]) - len(kept[index]) for index in encoding.sequence_ids]
            offsets = [(start + shift, end + shift) for (start, end), shift in zip(offsets, shifts, strict=True)]
        return encoding, offsets

    def encode_brief(self, items: Sequence[Sequence[str]], limit: int, side: Side) -> list[Encoding]:
        """As `encode_truncated` for each text or pair, on all cores and with no offsets. Each must be `is_brief`."""
        with self._reading(*(text for texts in items for text in texts)):
            batch = [texts[0] if len(texts) == 1 else tuple(texts) for texts in items]
            cutter = self._cutter(limit, side)
            if os.getpid() != _FIRST_PROCESS:  # a forked child could wait for the tokenizer's threads, which it lacks
                return [cutter.encode_batch_fast([item])[0] for item in batch]
            return list(cutter.encode_batch_fast(batch))

    def encode_as_text(self, text: str) -> list[int]:
        """With no added token matched, special or not."""
        tokenizer = self.tokenizer
        if tokenizer.normalizer is not None:
            text = tokenizer.normalizer.normalize_str(text)
        words = [text]
        if tokenizer.pre_tokenizer is not None:
            words = [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]
        return [token.id for word in words for token in tokenizer.model.tokenize(word)]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens included, and before any clean-up."""
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=False))

    @cached_property
    def vocabulary_hash(self) -> int:
        return hash(frozenset(self.tokenizer.get_vocab().items()))

    def _encode(self, tokenizer: Tokenizer, text: str, pair: str | None, add_special_tokens: bool) -> Encoding:
        with self._reading(text, pair or ""):
            if len(text) + len(pair or "") <= _BRIEF:
                return tokenizer.encode(text, pair, add_special_tokens=add_special_tokens)
            # Unlike `encode`, the batch calls let other threads run.
            item = text if pair is None else (text, pair)
            return tokenizer.encode_batch([item], add_special_tokens=add_special_tokens)[0]

    def _count(self, text: str) -> int:
        with self._reading(text):
            return len(self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0])

    @contextmanager
    def _reading(self, *texts: str) -> Iterator[None]:
        for text in texts:
            self._check_readable(text)
        try:
            yield
        except Exception as error:  # tokenizers raises nothing narrower
            raise RequestError(f"the tokenizer cannot read the text: {summary(error)}.") from error

    def _check_readable(self, text: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text is not valid Unicode: {error}.") from None
        for token in self.settings.refused_tokens:
            if token in text:
                raise RequestError(
                    f"{self.settings.tokenizer_class} has code of its own for a text with {token}, which is not "
                    "supported. Tokenize that text with transformers, and pass the token ids."
                )

    def _shortest_first(self, texts: Sequence[str]) -> list[int]:
        """The texts' indices, by their tokens. The longer of a pair is read only as far as the shorter goes."""
        if len(texts) == 1:
            return [0]
        chunks = [map(self._count, _chunks(text)) for text in texts]
        totals = [0, 0]
        while True:
            behind = 0 if totals[0] <= totals[1] else 1
            count = next(chunks[behind], None)
            if count is None:
                return [behind, 1 - behind]
            totals[behind] += count

    def shortened(self, text: str, tokens: int, side: Side) -> str:
        """As much of the text as has well over this many tokens, or all of it."""
        wanted = tokens + _CUT_ERROR
        size = 0
        least = 0
        for chunk in _chunks(text, from_the_end=side == "left"):
            size += len(chunk)
            if size == len(text):
                break
            least += max(self._count(chunk) - _CUT_ERROR, 0)
            if least > tokens:
                break
        part = text[:size] if side == "right" else text[-size:]
        if size > 4 * CHUNK:  # it has few tokens for its length, so there is little more to cut
            return part
        offsets = self.encode(part, add_special_tokens=False).offsets
        if len(offsets) <= wanted:
            return part
        return part[: offsets[wanted][1]] if side == "right" else part[offsets[-wanted - 1][0] :]

    def _cutter(self, limit: int, side: Side) -> Tokenizer:
        """A copy that truncates. The tokenizer itself is shared between threads, so it is never changed."""
        if (limit, side) not in self._cutters:
            cutter = Tokenizer.from_str(self.tokenizer.to_str())
            cutter.encode_special_tokens = self.settings.split_special_tokens
            cutter.enable_truncation(limit, direction=side)
            self._cutters[limit, side] = cutter
        return self._cutters[limit, side]


def is_brief(texts: Sequence[str], limit: int) -> bool:
    """Whether a text or a pair can be tokenized whole, and then cut, in little memory."""
    return max(map(len, texts)) <= _BRIEF and not _is_a_long_pair(texts, limit)


def _is_a_long_pair(texts: Sequence[str], limit: int) -> bool:
    """The library keeps what it cuts off, in pieces, and for a pair it makes every combination of those."""
    return len(texts) > 1 and min(map(len, texts)) > 4 * limit


def _chunks(text: str, from_the_end: bool = False) -> Iterator[str]:
    """A cut is made before a space if there is one, where it seldom changes the sum of the tokens."""
    cuts = [0]
    while len(text) - cuts[-1] > CHUNK:
        end = cuts[-1] + CHUNK
        space = text.rfind(" ", end - CHUNK // 2, end)
        cuts.append(end if space < 0 else space)
    spans = list(pairwise([*cuts, len(text)]))
    return (text[start:end] for start, end in (reversed(spans) if from_the_end else spans))


def clean_up(text: str) -> str:
    """transformers' clean_up_tokenization_spaces."""
    for pattern in _CLEAN_UPS:
        text = text.replace(pattern, pattern.strip())
    return text


def open_to_clean_up(text: str) -> int:
    """Where the tail starts that more text could make `clean_up` change."""
    unfinished = "".join(pattern[:-1] for pattern in _CLEAN_UPS)
    space = text.find(" ", len(text.rstrip(unfinished)))
    return len(text) if space < 0 else space
