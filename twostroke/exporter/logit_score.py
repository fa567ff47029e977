"""A language model as a reranker: its score is the logit of one next token, such as "yes", less that of another."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from twostroke.errors import UnsupportedModelError
from twostroke.exporter.eager import computing_in_fp32, logits_of
from twostroke.exporter.sentence_modules import LogitScore


class LogitScoreForSequenceClassification(PreTrainedModel):
    """A classifier with one label, like any other to the rest of export. It takes the language model for its own.

    The model's head keeps only the rows of those tokens, so whatever the model does to its logits is still done.
    """

    def __init__(self, language_model: PreTrainedModel, saved: LogitScore) -> None:
        torch.nn.Module.__init__(self)  # transformers' own would judge the attention by this class
        token_ids = [each for each in (saved.true_token_id, saved.false_token_id) if each is not None]
        _keep_logits(language_model, token_ids)
        self.config = language_model.config
        self.config.num_labels = 1
        self.name_or_path = language_model.name_or_path
        self.language_model = language_model
        self.score = _Difference()

    @property
    def base_model(self) -> torch.nn.Module:
        return self.language_model.base_model

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.language_model.get_input_embeddings()

    def set_attn_implementation(self, *arguments: Any, **options: Any) -> None:
        self.language_model.set_attn_implementation(*arguments, **options)

    def set_experts_implementation(self, *arguments: Any, **options: Any) -> None:
        self.language_model.set_experts_implementation(*arguments, **options)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        use_cache: bool = False,
        **options: Any,
    ) -> SequenceClassifierOutput:
        """Any padding is on the right."""
        given = {"attention_mask": attention_mask, "position_ids": position_ids}
        options |= {name: tensor for name, tensor in given.items() if tensor is not None}
        result = self.language_model(input_ids=input_ids, use_cache=use_cache, **options)
        scores = self.score(result.logits)  # [sequences, tokens, 1]
        if attention_mask is None:
            last = scores[:, -1]
        else:
            last = scores.gather(1, attention_mask.sum(1)[:, None, None] - 1)[:, 0]
        return SequenceClassifierOutput(logits=last, hidden_states=result.hidden_states)


class _Difference(torch.nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits.float()
        return logits[..., :1] - logits[..., 1:] if logits.shape[-1] == 2 else logits


def _keep_logits(model: PreTrainedModel, token_ids: list[int]) -> None:
    """Makes the model give those tokens' logits alone, and checks that they are the same as before."""
    head = model.get_output_embeddings()
    if not model.can_generate() or type(head) is not torch.nn.Linear:
        raise UnsupportedModelError(
            f"the model has a LogitScore module, and {type(model).__name__} has no plain linear head that predicts "
            "tokens. Wrap it in a torch module for export_module."
        )
    if max(token_ids) >= head.out_features:
        raise UnsupportedModelError(
            f"the model's LogitScore reads token {max(token_ids):,}, and it predicts {head.out_features:,} tokens. "
            "Save it again with the ids of its own tokenizer."
        )
    expected = _some_logits(model)[:, token_ids]
    head.weight = torch.nn.Parameter(head.weight[token_ids], requires_grad=False)
    if head.bias is not None:
        head.bias = torch.nn.Parameter(head.bias[token_ids], requires_grad=False)
    head.out_features = len(token_ids)
    try:
        torch.testing.assert_close(_some_logits(model), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    except (AssertionError, IndexError, RuntimeError) as error:
        raise UnsupportedModelError(
            f"the model has a LogitScore module, and {type(model).__name__} computes each logit from its whole "
            "vocabulary. Wrap it in a torch module for export_module."
        ) from error


def _some_logits(model: PreTrainedModel) -> torch.Tensor:
    with computing_in_fp32(model) as twin:
        return logits_of(twin, torch.arange(3, 8), None, torch.arange(5))
