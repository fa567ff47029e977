"""From what a caller gives an encoder to the tokens that it reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from twostroke.bundle.manifest import Bundle, Encoding, SavedPrompt
from twostroke.bundle.packing import Tokens
from twostroke.errors import ContextLengthError, RequestError, brief
from twostroke.runtime.encoder_chats import ChatReader
from twostroke.runtime.prompts import PromptReader, is_sequence
from twostroke.text.codec import Offsets, is_brief
from twostroke.text.saved_chat import is_chat

NO_PROMPT = SavedPrompt("", 0)


class Input(NamedTuple):
    tokens: Tokens
    unpooled: int  # how many of its first tokens pooling leaves out
    offsets: Offsets | None


class InputReader:
    def __init__(self, bundle: Bundle, encoding: Encoding, max_length: int) -> None:
        self._read = PromptReader(bundle, max_length)
        self.tokenizer = self._read.tokenizer
        self._encoding = encoding
        self._max_length = max_length
        self._recipe = encoding.recipe
        self._chats = None
        if encoding.recipe.chat is not None:
            self._chats = ChatReader(self._read, encoding.recipe.chat, encoding.truncation_side)

    def prompt(self, name: str | None) -> SavedPrompt:
        """The model's prompt of that name, or its default one."""
        prompts = self._recipe.prompts
        if name is None:
            name = self._recipe.default_prompt_name
        if name is None:
            return NO_PROMPT
        if not isinstance(name, str) or name not in prompts:
            known = f"Choose from {', '.join(prompts)}." if prompts else "It has none: leave prompt_name out."
            raise RequestError(f"this model has no prompt named {brief(name)}. {known}")
        return prompts[name]

    def for_encode(self, item: Any, truncate: bool | None) -> Input:
        recipe = self._recipe
        has_own_length = self._encoding.pooling is not None or self._encoding.head == "sequence"
        limit = min(recipe.length, self._max_length) if has_own_length else self._max_length
        remedy = "Shorten it, or pass truncate=True."
        texts = _texts(item)
        if texts is None and not is_chat(item):
            return self._from_ids(item, limit if truncate else None, remedy)
        if truncate is None:
            truncate = recipe.encode_cuts and recipe.length == limit
        if texts is None or (recipe.chat is not None and recipe.chat.in_encode):
            return self._from_chat(texts or item, self.prompt(None), limit if truncate else None, remedy)
        return self._from_texts(texts, self.prompt(None), limit if truncate else None, remedy, with_offsets=True)

    def as_saved(self, item: Any, prompt_name: str | None) -> Input:
        """As sentence-transformers reads it. A text is cut at the model's own length, and never at a lesser one."""
        if isinstance(item, Input):
            return item
        remedy = "Shorten it."
        texts = _texts(item)
        if is_chat(item) or (texts is not None and self._uses_template(texts)):
            return self._from_chat(texts or item, self.prompt(prompt_name), self._recipe.length, remedy)
        if texts is not None:
            return self._from_texts(texts, self.prompt(prompt_name), self._recipe.length, remedy, with_offsets=False)
        if prompt_name is not None:
            raise RequestError(f"a prompt goes before a text, not before {brief(item)}. Leave prompt_name out.")
        return self._from_ids(item, None, remedy)

    def read_ahead(self, items: Sequence[Any], prompt_name: str | None) -> Sequence[Any]:
        """The items, with the brief texts and pairs read together, which is faster. `as_saved` takes any of them."""
        codec = self._read.codec
        limit = self._recipe.length
        if codec is None or self._recipe.chat is not None or limit > self._max_length:
            return items
        prompt = self.prompt(prompt_name)
        prompted = {place: self._prompted(texts, prompt) for place, texts in enumerate(map(_texts, items)) if texts}
        together = {place: texts for place, texts in prompted.items() if is_brief(texts, limit)}
        read = list(items)
        try:
            encodings = codec.encode_brief(list(together.values()), limit, self._encoding.truncation_side)
            for place, encoded in zip(together, encodings, strict=True):
                tokens = Tokens(self._read.token_ids(encoded.ids), encoded.type_ids)
                read[place] = self._checked(Input(tokens, prompt.unpooled, None), "")
        except RequestError:
            return items  # `as_saved` will say which is at fault
        return read

    def _prompted(self, texts: list[str], prompt: SavedPrompt) -> list[str]:
        texts = [prompt.text + texts[0], *texts[1:]]
        return [text.lower() for text in texts] if self._recipe.lowercase else texts

    def _uses_template(self, texts: list[str]) -> bool:
        """A classifier that transformers saved was trained on plain texts, whatever template its base left it."""
        form = self._recipe.chat
        if form is None:
            return False
        is_stock_classifier = self._encoding.head == "sequence" and not form.in_encode
        return len(texts) == 2 or not is_stock_classifier

    def _checked(self, read: Input, remedy: str) -> Input:
        ids, types = read.tokens
        if not ids:
            raise RequestError("the input is empty. Give at least one token.")
        if len(ids) > self._max_length:
            self._refuse_length(f"{len(ids):,}", remedy)
        if 0 < self._encoding.token_types <= max(types):
            raise RequestError("this model has one token type, so it cannot take a pair.")
        return read

    def _from_ids(self, item: Any, limit: int | None, remedy: str) -> Input:
        if is_sequence(item) and limit is not None:
            item = item[:limit]
        if is_sequence(item) and len(item) > self._max_length:
            self._refuse_length(f"{len(item):,}", remedy)
        ids = self._read.token_ids(item)
        return self._checked(Input(Tokens(ids, [0] * len(ids)), 0, None), remedy)

    def _from_chat(self, item: Any, prompt: SavedPrompt, limit: int | None, remedy: str) -> Input:
        """Takes a chat, or a list of one or two texts."""
        if self._chats is None:
            raise RequestError("this model takes no chats: it has no chat template, or was saved for text. Give text.")
        if limit is not None and limit <= self._max_length:
            ids = self._chats.cut_ids(item, prompt.text, limit)
        else:
            ids = self._chats.ids(item, prompt.text, self._max_length)
        return self._from_ids(ids, None, remedy)

    def _from_texts(
        self, texts: list[str], prompt: SavedPrompt, limit: int | None, remedy: str, with_offsets: bool
    ) -> Input:
        codec = self._read.need_codec("read text")
        texts = self._prompted(texts, prompt)
        is_cut_to_fit = limit is not None and limit <= self._max_length
        if not is_cut_to_fit and any(codec.surely_exceeds(text, self._max_length) for text in texts):
            self._refuse_length(f"more than {self._max_length:,}", remedy)
        if limit is None:
            encoded = codec.encode(texts[0], texts[1] if len(texts) > 1 else None)
            spans = encoded.offsets
        else:
            encoded, spans = codec.encode_truncated(texts, limit, self._encoding.truncation_side)
        offsets = None
        if with_offsets:  # into the caller's own characters
            shifts = [len(prompt.text) if text == 0 else 0 for text in encoded.sequence_ids]
            offsets = [(max(a - by, 0), max(b - by, 0)) for (a, b), by in zip(spans, shifts, strict=True)]
        tokens = Tokens(self._read.token_ids(encoded.ids), encoded.type_ids)
        return self._checked(Input(tokens, prompt.unpooled, offsets), remedy)

    def _refuse_length(self, count: str, remedy: str) -> NoReturn:
        raise ContextLengthError(f"the input has {count} tokens, and {self._read.holds}. {remedy}")


def _texts(item: Any) -> list[str] | None:
    """None unless it is a text or a pair of texts."""
    if isinstance(item, str):
        return [item]
    if is_sequence(item) and len(item) in (1, 2) and all(isinstance(text, str) for text in item):
        return list(item)
    return None
