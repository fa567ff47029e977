"""Applies a caller's own functions to the logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from twostroke.errors import RequestError
from twostroke.runtime.sampling import Scores


def apply_processors(processors: Sequence[Any], token_ids: list[int], logits: Scores) -> Scores:
    for processor in processors:
        result = np.array(processor(list(token_ids), logits.copy()), np.float32)
        if result.shape != logits.shape or not result.max() < np.inf:
            raise RequestError(f"a logits processor must return {len(logits):,} logits, none of them NaN or +inf.")
        logits = result
    return logits
