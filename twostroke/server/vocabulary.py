"""Single tokens as log-probabilities name them. A token may be part of a character, so each has its bytes too."""

import re
from functools import lru_cache

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's


def _byte_level_alphabet() -> dict[str, int]:
    """A byte-level tokenizer spells a visible byte as itself, and the others as the characters from 256 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + place): byte for place, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        # A token's leading space may depend on its having a predecessor.
        self._before = tokenizer.encode("a", add_special_tokens=False).ids if tokenizer else []
        added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        self.special = {index for index, token in added.items() if token.special}
        self.bytes_of = lru_cache(maxsize=2**16)(self._bytes_of)

    def name(self, token: int) -> str:
        """Its text, or OpenAI's form for bytes that are none."""
        data = self.bytes_of(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def text(self, token_ids: list[int]) -> str:
        """Without a tokenizer it is the ids, each after a space."""
        if self._tokenizer is None:
            return "".join(f" {token}" for token in token_ids)
        return str(self._tokenizer.decode(token_ids))

    def _bytes_of(self, token: int) -> bytes:
        if self._tokenizer is None:
            return self.text([token]).encode()
        start = len(self._tokenizer.decode(self._before))
        text: str = self._tokenizer.decode([*self._before, token], skip_special_tokens=False)[start:]
        if "\N{REPLACEMENT CHARACTER}" in text:
            spelling = self._tokenizer.id_to_token(token) or ""
            byte = _BYTE_TOKEN.fullmatch(spelling)
            if byte:
                return bytes.fromhex(byte[1])
            if all(character in _ALPHABET for character in spelling):
                return bytes(_ALPHABET[character] for character in spelling)
        return text.encode()
