"""The names of a bundle's files and of its graphs' tensors."""

MANIFEST = "manifest.json"
PREFILL = "prefill.onnx"
DECODE = "decode.onnx"
MODEL = "model.onnx"
WEIGHTS = "weights.bin"
REFERENCE = "reference.npz"
TOKENIZER = "tokenizer.json"
TEXT_CASES = "text_cases.json"
GENERATION_CONFIG = "generation_config.json"

INPUT_IDS = "input_ids"
POSITION_IDS = "position_ids"
QUERY_OFFSETS = "query_offsets"
CACHED_LENGTHS = "cached_lengths"
LOGIT_INDICES = "logit_indices"
PAGE_TABLE = "page_table"
TOKEN_TYPE_IDS = "token_type_ids"
LOGITS = "logits"
LAST_HIDDEN_STATE = "last_hidden_state"
HIDDEN_STATES = "hidden_states"  # and ".N"


def past(layer: int) -> tuple[str, str]:
    return f"past_key.{layer}", f"past_value.{layer}"


def present(layer: int) -> tuple[str, str]:
    return f"present_key.{layer}", f"present_value.{layer}"
