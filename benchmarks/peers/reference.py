"""fp32 torch's log-probabilities on the start of a text, which every engine's are checked against."""

import json
import sys
from pathlib import Path

from benchmarks.engines import Transformers
from benchmarks.store import converted

TOKENS = 64
_TEXT = Path(__file__).parent.with_name("texts") / "story.txt"


def reference_of(model: str) -> tuple[list[int], list[float]]:
    """The token ids, and the log-probability of each after the first."""
    file = converted("reference.json", model, lambda out: [__name__, out, model])
    ids, logprobs = json.loads(file.read_text())
    return ids, logprobs


def _write(out: str, model: str) -> None:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(model).encode(_TEXT.read_text(encoding="utf-8"))[: TOKENS + 1]
    Path(out).write_text(json.dumps([ids, Transformers(model).logprobs(ids).tolist()]))


if __name__ == "__main__":
    _write(*sys.argv[1:])
