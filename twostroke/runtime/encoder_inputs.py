"""From what a caller gives an encoder to the tokens that it reads."""

from typing import Any, NamedTuple

from twostroke.bundle.manifest import Bundle, Encoding, Recipe, SavedPrompt
from twostroke.bundle.packing import Tokens
from twostroke.errors import RequestError
from twostroke.runtime.prompts import PromptReader, plain

Offsets = list[tuple[int, int]]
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
        self._recipe = encoding.recipe or _older_recipe(encoding, bundle.manifest.max_length)
        self._cutters: dict[int, Any] = {}

    def prompt(self, name: str | None) -> SavedPrompt:
        """The model's prompt of that name, or its default one."""
        prompts = self._recipe.prompts
        if name is None:
            name = self._recipe.default_prompt_name
        if name is None:
            return NO_PROMPT
        if not isinstance(name, str) or name not in prompts:
            known = f"Choose from {', '.join(prompts)}." if prompts else "It has none: leave prompt_name out."
            raise RequestError(f"this model has no prompt named {name!r:.60}. {known}")
        return prompts[name]

    def for_encode(self, item: Any, truncate: bool | None) -> Input:
        recipe = self._recipe
        has_own_length = self._encoding.pooling is not None or self._encoding.head == "sequence"
        limit = min(recipe.length, self._max_length) if has_own_length else self._max_length
        if (texts := _texts(item)) is None:
            read = self._from_ids(item, limit if truncate else None)
        else:
            if truncate is None:
                truncate = recipe.encode_cuts and recipe.length == limit
            read = self._from_texts(texts, self.prompt(None), limit if truncate else None, with_offsets=True)
        return self._checked(read, "Shorten it, or pass truncate=True.")

    def as_saved(self, item: Any, prompt_name: str | None) -> Input:
        """As sentence-transformers reads it. A text is cut at the model's own length, and never at a lesser one."""
        if (texts := _texts(item)) is not None:
            read = self._from_texts(texts, self.prompt(prompt_name), self._recipe.length, with_offsets=False)
        elif prompt_name is None:
            read = self._from_ids(item, None)
        else:
            raise RequestError(f"a prompt goes before a text, not before {item!r:.60}. Leave prompt_name out.")
        return self._checked(read, "Shorten it.")

    def _checked(self, read: Input, remedy: str) -> Input:
        ids, types = read.tokens
        if not ids:
            raise RequestError("the input is empty. Give at least one token.")
        if len(ids) > self._max_length:
            raise RequestError(f"the input has {len(ids):,} tokens, and {self._read.holds}. {remedy}")
        if 0 < self._encoding.token_types <= max(types):
            raise RequestError("this model has one token type, so it cannot take a pair.")
        return read

    def _from_ids(self, item: Any, limit: int | None) -> Input:
        ids = self._read.token_ids(item)[:limit]
        return Input(Tokens(ids, [0] * len(ids)), 0, None)

    def _from_texts(self, texts: list[str], prompt: SavedPrompt, limit: int | None, with_offsets: bool) -> Input:
        texts = [prompt.text + texts[0], *texts[1:]]
        if self._encoding.pooling and self._encoding.pooling.lowercase:
            texts = [text.lower() for text in texts]
        encoded = self._tokenize(texts, limit)
        offsets = None
        if with_offsets:  # into the caller's own characters
            shifts = [len(prompt.text) if text == 0 else 0 for text in encoded.sequence_ids]
            offsets = [(max(a - by, 0), max(b - by, 0)) for (a, b), by in zip(encoded.offsets, shifts, strict=True)]
        return Input(Tokens(self._read.token_ids(encoded.ids), encoded.type_ids), prompt.unpooled, offsets)

    def _tokenize(self, texts: list[Any], limit: int | None) -> Any:
        """A text or a pair, cut to `limit` tokens as transformers does it, keeping the special tokens."""
        encoded = self._read.encode(*texts)
        if limit is None or len(encoded) <= limit:
            return encoded
        if limit not in self._cutters:
            tokenizer = self._read.need_tokenizer("read text")
            cutter = type(tokenizer).from_str(tokenizer.to_str())
            cutter.encode_special_tokens = tokenizer.encode_special_tokens
            cutter.enable_truncation(limit, direction=self._encoding.truncation_side)
            self._cutters[limit] = cutter
        return self._cutters[limit].encode(*texts)


def _texts(item: Any) -> list[str] | None:
    """None unless it is a text or a pair of texts."""
    texts = [item] if isinstance(item, str) else plain(item)
    if isinstance(texts, list) and len(texts) in (1, 2) and all(isinstance(text, str) for text in texts):
        return texts
    return None


def _older_recipe(encoding: Encoding, max_length: int) -> Recipe:
    """What `encode` needs, from a bundle of format 1."""
    pooling = encoding.pooling
    if pooling is None:
        return Recipe(max_length)
    prompts = {"default": SavedPrompt(pooling.prefix, 0)}
    return Recipe(pooling.length or max_length, encode_cuts=True, prompts=prompts, default_prompt_name="default")
