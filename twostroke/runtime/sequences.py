"""What the scheduler knows of a request."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from twostroke.runtime.batch import Chunk, Table


@dataclass(eq=False)
class TokenSequence:
    """Tokens, of which the first `cached` are in the KV cache. Appending a token gives the scheduler work."""

    token_ids: list[int]
    logits_from: int  # tokens from this index on want logits
    salt: bytes | None  # it shares prefixes with the sequences of the same salt. None: with none.
    cached: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # its line of the page table, kept between steps
    window_pages: Table | None = None  # the same for windowed layers, if they have a pool of their own
    slots: dict[int, int] = field(default_factory=dict)  # recurrent layers' states, by how many tokens each has seen
    snapshots: list[int] = field(default_factory=list)  # the lengths, ascending, at which that state is to be kept
    is_a_guess: bool = False  # a draft's. Only its prompt will be continued, and only once.

    @classmethod
    def of_prompt(cls, prompt: list[int], salt: bytes | None) -> "TokenSequence":
        """One that wants the logits of its last token."""
        return cls(list(prompt), len(prompt) - 1, salt)

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.cached

    @property
    def runnable(self) -> int:
        """The pending tokens that one chunk may hold: it ends at the next snapshot."""
        return min(self.pending, self.snapshots[0] - self.cached) if self.snapshots else self.pending

    def will_cache(self, other: "TokenSequence", length: int) -> bool:
        """Whether its prompt is yet to reach the end of the other prompt's first `length` tokens, and holds them."""
        if self.salt != other.salt or not self.cached < length <= min(self.logits_from, other.logits_from):
            return False
        return self.token_ids[:length] == other.token_ids[:length]

    def chunk(self, token_ids: Sequence[int], start: int, logit_indices: Sequence[int]) -> Chunk:
        read = self.slots.get(start, 0)
        write = self.slots.get(start + len(token_ids), 0)
        return Chunk(token_ids, start, self.pages, logit_indices, self.window_pages, read, write)

    def fork(self) -> "TokenSequence":
        return replace(self, token_ids=list(self.token_ids), pages=self.pages[:], slots={}, snapshots=[])


@dataclass(eq=False)
class Group:
    """One request's sequences. They start together, and are set aside together."""

    sequences: list[TokenSequence]
    max_tokens: int  # that any of them will cache
    seats: int = 1  # of max_batch: the most sequences that it has at one time
    shared_prompt: int = 0  # tokens that all of its sequences have from one fork. If set aside, it starts from them.
    caller: object = field(default_factory=object)  # the groups of one call take turns with other calls', as one
    ticket: int = 0  # the order in which groups came to the front of their caller's queue
    reused_tokens: int | None = None  # what it found in the cache when it first started

    @property
    def has_work(self) -> bool:
        """A running one that its caller drives has none between the caller's steps."""
        return any(sequence.pending for sequence in self.sequences)

    @property
    def has_room_for_a_token(self) -> bool:
        """Whether it may cache another, after those that it has."""
        return all(len(sequence.token_ids) < self.max_tokens for sequence in self.sequences)
