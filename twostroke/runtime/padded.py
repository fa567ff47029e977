"""Lets a graph that takes padded batches be called as one that takes packed tokens."""

from collections.abc import Iterator, Sequence

import numpy as np

from twostroke.bundle import names
from twostroke.bundle.manifest import EncoderManifest
from twostroke.bundle.packing import pad
from twostroke.bundle.reference import Tensors
from twostroke.runtime.graph import Graph


class PaddedGraph:
    def __init__(self, graph: Graph, manifest: EncoderManifest, most_sequences: int | None) -> None:
        """`most_sequences` is how many one run of the graph takes, if that is limited."""
        self._graph = graph
        self.workers = graph.workers
        self._inputs = list(manifest.inputs)
        self._most_sequences = most_sequences

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        lengths = np.diff(inputs[names.QUERY_OFFSETS]).tolist()
        rows: dict[str, list[np.ndarray]] = {name: [] for name in outputs}
        for batch in self._batches(lengths):
            for name, padded in self._graph.run(pad(inputs, self._inputs, batch), outputs).items():
                if padded.ndim == 2:  # a row for each sequence
                    rows[name].append(padded)
                else:
                    rows[name] += [own[: lengths[index]] for own, index in zip(padded, batch, strict=True)]
        return {name: np.concatenate(parts) for name, parts in rows.items()}

    def close(self) -> None:
        self._graph.close()

    def _batches(self, lengths: list[int]) -> Iterator[range]:
        """Runs of sequences, in order. A graph with no mask takes only sequences of one length together."""
        has_mask = names.ATTENTION_MASK in self._inputs
        start = 0
        for index, length in enumerate(lengths):
            if index - start == self._most_sequences or not (has_mask or length == lengths[start]):
                yield range(start, index)
                start = index
        yield range(start, len(lengths))
