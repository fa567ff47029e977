"""fp32 torch's log-probabilities on the start of a text, which every engine's are checked against."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.store import converted

TOKENS = 64
_TEXT = Path(__file__).parent.with_name("texts") / "story.txt"


def reference_of(model: str) -> tuple[list[int], list[float]]:
    """The token ids, and the log-probability of each after the first."""
    file = converted("reference.json", model, lambda out: [__name__, out, model])
    ids, logprobs = json.loads(file.read_text())
    return ids, logprobs


def _write(out: str, model: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(model).encode(_TEXT.read_text(encoding="utf-8"))[: TOKENS + 1]
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype="auto", experts_implementation="eager")
    for module in loaded.modules():
        _widen_while_it_runs(module)
    with torch.no_grad():
        logits = loaded(torch.tensor([ids[:-1]])).logits[0]
    assert logits.dtype == torch.float32
    logprobs = logits.double().log_softmax(-1)[range(TOKENS), ids[1:]]
    Path(out).write_text(json.dumps([ids, logprobs.tolist()]))


def _widen_while_it_runs(module: Any) -> None:
    """So that a 16-bit model is never in memory in fp32."""
    stored = {parameter: parameter.data for parameter in module.parameters(recurse=False)}

    def widen(*_: object) -> None:
        for parameter, data in stored.items():
            parameter.data = data.float()

    def restore(*_: object) -> None:
        for parameter, data in stored.items():
            parameter.data = data

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(restore)


if __name__ == "__main__":
    _write(*sys.argv[1:])
