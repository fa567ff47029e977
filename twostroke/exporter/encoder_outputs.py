"""What the packed and the padded export share: calling an encoder, and naming its outputs as a bundle does."""

from dataclasses import dataclass

import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from twostroke.bundle import names
from twostroke.bundle.manifest import AttentionLayer
from twostroke.bundle.packing import unpack
from twostroke.bundle.reference import Tensors
from twostroke.exporter.length import Length
from twostroke.exporter.loading.kinds import takes


@dataclass(frozen=True)
class EncoderTrace:
    model: ir.Model
    layers: tuple[AttentionLayer, ...]  # its opaque attention nodes. A padded trace has none.
    padding_position: int | None  # see packing.positions
    length: Length


def outputs_of(
    model: PreTrainedModel,
    ids: torch.Tensor,
    types: torch.Tensor | None = None,
    places: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
) -> dict[str, torch.Tensor]:
    """Each as [sequences, length, width] in fp32, or for a head that classifies a text as [sequences, labels]."""
    optional = {"token_type_ids": types, "position_ids": places, "attention_mask": mask}
    given: dict[str, object] = {name: tensor for name, tensor in optional.items() if tensor is not None}
    if takes(model, "use_cache"):
        given["use_cache"] = False
    result = model(input_ids=ids, output_hidden_states=True, return_dict=True, **given)
    outputs = {names.LAST_HIDDEN_STATE: result.get("last_hidden_state", result.hidden_states[-1])}
    outputs |= {f"{names.HIDDEN_STATES}.{index}": state for index, state in enumerate(result.hidden_states)}
    if "start_logits" in result:
        outputs[names.LOGITS] = torch.stack([result.start_logits, result.end_logits], -1)
    elif "logits" in result:
        outputs[names.LOGITS] = result.logits
    return {name: tensor.float() for name, tensor in outputs.items()}


def as_rows(outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.flatten(0, -2) for name, tensor in outputs.items()}


def run_unpacked(model: PreTrainedModel, feed: Tensors) -> Tensors:
    """The reference: each sequence alone, as its user would run it, with the model's own positions."""
    alone = []
    for tokens in unpack(feed):
        ids = torch.tensor([tokens.ids])
        types = torch.tensor([tokens.types]) if names.TOKEN_TYPE_IDS in feed else None
        mask = torch.ones_like(ids) if takes(model, "attention_mask") else None
        alone.append(as_rows(outputs_of(model, ids, types, mask=mask)))
    return {name: torch.cat([each[name] for each in alone]).numpy() for name in alone[0]}
