"""The public face of an encoder."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, EncoderManifest
from twostroke.bundle.packing import is_padded, pack
from twostroke.errors import RequestError, brief
from twostroke.runtime.answers import Answers
from twostroke.runtime.batch import ENCODER_TOKENS, Limits
from twostroke.runtime.encoded import Encoded
from twostroke.runtime.encoder_inputs import Input, InputReader
from twostroke.runtime.graph import Graph
from twostroke.runtime.module import Stateless
from twostroke.runtime.pooling import Floats
from twostroke.runtime.prompts import as_many, for_each, is_integer, is_sequence, plain, read_in_turn

# `embed` and `predict` tokenize about this many at a time: enough to find neighbours in length, and a few megabytes.
WINDOW_TOKENS = 128 * ENCODER_TOKENS
_READ_TOGETHER = 256  # texts
_FEW_TEXTS = 8
_WORKER_TOKENS = 192  # in a batch that has a thread to itself, so that it stays in that core's cache
_LONGEST_ON_A_WORKER = 512  # tokens in a text
_MOST_PADDING = 64  # tokens in a batch of a padded graph. More would cost more than another pass does.


class Encoder(Stateless):
    def __init__(self, bundle: Bundle, graph: Graph, limits: Limits) -> None:
        super().__init__(bundle, graph)
        self._manifest = bundle.manifest_as(EncoderManifest)
        self._encoding = self._manifest.encoding
        self._limits = limits
        self._inputs = InputReader(bundle, self._encoding, limits.max_length)
        self._answers = Answers(bundle)
        self.tokenizer = self._inputs.tokenizer
        self.max_length = limits.max_length
        self.labels = self._encoding.labels

    def embed(self, texts: Any, prompt_name: str | None = None) -> Floats:
        """SentenceTransformer.encode's vectors: [texts, width] for a list, and [width] for one string.

        Args:
            prompt_name: Which of the model's saved prompts goes before each text. The default is the model's own.
        """
        if self._encoding.scores:
            raise RequestError("this model has a sequence head, and makes no embeddings. Use predict.")
        if self._encoding.head:
            raise RequestError(f"this model has a {self._encoding.head} head, and makes no embeddings. Use encode.")
        self._need_recipe("embed")
        self._inputs.prompt(prompt_name)  # a wrong name is no text's fault
        items, is_single = _as_list(texts)
        vectors = self._answers.gather(len(items), self._stream(items, prompt_name))
        return vectors[0] if is_single else vectors

    def predict(self, pairs: Any, prompt_name: str | None = None, *, raw_scores: bool = False) -> Floats:
        """CrossEncoder.predict's scores: [pairs] for a model with one label, and otherwise [pairs, labels].

        One pair that is not in a list gives its scores without the first axis. `prompt_name` is as for `embed`.
        A chat may stand in place of a pair. `raw_scores` leaves out the activation, as a reward model needs.
        A single text goes through the chat template only if sentence-transformers saved the model to use it.
        """
        if not self._encoding.scores:
            raise RequestError("this model has no head that classifies a sequence, so it scores no pairs. Use encode.")
        self._need_recipe("predict")
        self._inputs.prompt(prompt_name)
        items, is_single = _as_list(pairs)
        if not is_single and items and isinstance(items[0], str):
            if len(items) != 2:
                raise RequestError(
                    f"predict takes a pair of texts or a list of pairs, not a flat list of {len(items):,}. "
                    "To classify single texts, put each in a list of its own."
                )
            items = [items]
            is_single = True
        scores = self._answers.gather(len(items), self._stream(items, prompt_name), raw_scores)
        found = scores[:, 0] if scores.shape[1] == 1 else scores
        return found[0] if is_single else found

    def read(self, items: Sequence[Any], prompt_name: str | None = None) -> list[Input]:
        """Checks and tokenizes texts or pairs ahead of `embed` or `predict`, which take the result in their place."""
        self._inputs.prompt(prompt_name)
        return for_each(items, lambda item: self._inputs.as_saved(item, prompt_name), "input")

    def encode(self, inputs: Any, layers: Sequence[int] = (), truncate: bool | None = None) -> Encoded:
        """Takes a list of any number of texts, pairs of texts or lists of token ids.

        Args:
            layers: Which of transformers' hidden_states to give. 0 is the embeddings', and -1 the last.
            truncate: Whether to cut a text that is too long. By default, only a model with a limit of its own does.
        """
        manifest = self._manifest
        states = [name for name in manifest.outputs if name.startswith(names.HIDDEN_STATES)]
        layers = plain(layers)
        if not isinstance(layers, list) or not all(is_integer(n) and -len(states) <= n < len(states) for n in layers):
            raise RequestError(
                f"layers is a list of numbers from {-len(states)} to {len(states) - 1}, not {brief(layers)}."
            )
        items, _ = _as_list(inputs)
        read = for_each(items, lambda item: self._inputs.for_encode(item, truncate), "input")

        by_layer = {layer: states[layer] for layer in layers}
        wanted = [name for name in manifest.outputs if name not in states or name in by_layer.values()]
        rows: dict[str, list[Any]] = {name: [None] * len(read) for name in wanted}
        for batch, by_name in self._run_all(read, wanted):
            for name, outputs in by_name.items():
                for index, own in zip(batch, outputs, strict=True):
                    rows[name][index] = own
        return Encoded(manifest, read, rows, by_layer, self._answers)

    def _need_recipe(self, method: str) -> None:
        refusal = self._encoding.recipe.refusal
        if refusal:
            raise RequestError(f"this model cannot {method}, because {refusal}. Use encode.")

    def _stream(
        self, items: list[Any], prompt_name: str | None
    ) -> Iterator[tuple[list[int], list[Input], list[Floats]]]:
        """Batch by batch: the places in `items`, their inputs, and each one's output."""
        output = self._answers.output
        for start, window in self._windows(items, prompt_name):
            for batch, outputs in self._run_all(window, [output]):
                yield [start + index for index in batch], [window[index] for index in batch], outputs[output]

    def _windows(self, items: list[Any], prompt_name: str | None) -> Iterator[tuple[int, list[Input]]]:
        """Runs of tokenized items, each with the place of its first."""
        window: list[Input] = []
        tokens = 0
        read = partial(self._inputs.as_saved, prompt_name=prompt_name)
        inputs = read_in_turn(self._read_ahead(items, prompt_name), len(items), read, "input")
        for number, each in enumerate(inputs, 1):
            window.append(each)
            tokens += len(each.tokens.ids)
            if tokens >= WINDOW_TOKENS or number == len(items):
                yield number - len(window), window
                window = []
                tokens = 0

    def _read_ahead(self, items: list[Any], prompt_name: str | None) -> Iterator[Any]:
        """The tokenizer's threads pay only where the graph has several too, and for more than a few texts."""
        for start in range(0, len(items), _READ_TOGETHER):
            part = items[start : start + _READ_TOGETHER]
            if self._graph.workers and len(part) > _FEW_TEXTS:
                yield from self._inputs.read_ahead(part, prompt_name)
            else:
                yield from part

    def _run_all(self, inputs: list[Input], wanted: list[str]) -> Iterator[tuple[list[int], dict[str, list[Floats]]]]:
        """Batch by batch: the places in `inputs`, and their outputs."""

        def run(batch: list[int]) -> tuple[list[int], dict[str, list[Floats]]]:
            return batch, self._run([inputs[index] for index in batch], wanted)

        lengths = [len(each.tokens.ids) for each in inputs]
        shared = list(self._batches(lengths, range(len(lengths)), ENCODER_TOKENS))
        workers = self._graph.workers
        if workers:
            # One long text on each thread could take too much memory.
            long = [batch for batch in shared if lengths[batch[0]] > _LONGEST_ON_A_WORKER]
            apart = shared[len(long) :]
            # A padded graph's rounding depends on its batch, so its batches are the same for any number of threads.
            if not is_padded(self._manifest):
                apart = list(self._batches(lengths, chain.from_iterable(apart), _WORKER_TOKENS))
            if len(apart) > workers.count:
                yield from workers.map(run, apart)
                shared = long
        yield from map(run, shared)

    def _batches(self, lengths: list[int], places: Iterable[int], tokens: int) -> Iterator[list[int]]:
        """Neighbours in length, the longest first, since onnxruntime's own attention pads each to the longest."""
        order = sorted(places, key=lambda index: -lengths[index])
        while order:
            count = min(max(tokens // lengths[order[0]], 1), self._limits.max_batch)
            if is_padded(self._manifest):
                padding = np.cumsum([lengths[order[0]] - lengths[index] for index in order[:count]])
                count = int((padding <= _MOST_PADDING).sum())
            yield order[:count]
            del order[:count]

    def _run(self, inputs: list[Input], wanted: list[str]) -> dict[str, list[Floats]]:
        """One forward pass. Each output is split by input."""
        feed = pack([each.tokens for each in inputs], self._encoding)
        spans = list(pairwise(feed[names.QUERY_OFFSETS].tolist()))
        outputs = {}
        for name, packed in self._graph.run(feed, wanted).items():
            if not np.isfinite(packed.sum(dtype=np.float32)):
                raise RequestError(f"the model gave NaN or infinite {name}. Run `twostroke parity` on the bundle.")
            by_token = name != names.LOGITS or self._encoding.head != "sequence"
            outputs[name] = [packed[start:end] for start, end in spans] if by_token else list(packed)
        return outputs


def _as_list(inputs: Any) -> tuple[list[Any], bool]:
    """Also whether the caller gave one text or one list of token ids."""
    if is_sequence(inputs) and not len(inputs):
        return [], False
    items, several = as_many(inputs)
    return items, not several
