"""kernels/twostroke.h, for Python. Pointers and streams are integers."""

import ctypes
from ctypes import c_float, c_int32, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from twostroke.errors import TwostrokeError

DTYPES = {"fp32": 0, "fp16": 1, "bf16": 2}
ACTIVATIONS = {"swish": 0, "gelu_tanh": 1, "relu2": 2}
MAX_BANNED = 8
MAX_KEY_SIZE = 256  # of the gated delta rule

CHOICE = np.dtype(
    [
        ("seed", np.uint64),
        *((name, np.int32) for name in ("counter", "top_k")),
        *((name, np.float32) for name in ("temperature", "top_p", "min_p", "repetition_penalty")),
        ("seen_row", np.int32),
        ("banned", np.int32, MAX_BANNED),
    ],
    align=True,
)
ADDEND = np.dtype([("token", np.int32), ("value", np.float32)])


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Attention(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "query key value key_cache value_cache query_offsets cached_lengths page_table"),
        *_fields(c_void_p, "sinks output workspace"),
        *_fields(c_int32, "dtype tokens sequences heads kv_heads head_size page_size table_width causal window"),
        *_fields(c_float, "scale softcap"),
    )


class Experts(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "hidden chosen gate_up down gate_up_scales down_scales gate_up_bias down_bias"),
        *_fields(c_void_p, "output workspace"),
        *_fields(c_int32, "dtype tokens choices experts width inner bits block activation"),
        *_fields(c_float, "alpha beta limit"),
    )


class CausalConv(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "input weight bias state query_offsets cached_lengths read_slots write_slots output"),
        *_fields(c_int32, "dtype tokens sequences channels width dilation silu"),
    )


class GatedDelta(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "query key value decay beta state query_offsets cached_lengths read_slots write_slots"),
        *_fields(c_void_p, "output"),
        *_fields(c_int32, "dtype tokens sequences key_heads heads key_size value_size decay_size normalize delta"),
        *_fields(c_float, "scale"),
    )


class Sample(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "logits choices seen tokens workspace"), *_fields(c_int32, "rows vocab"))


class Bias(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "logits counts addends"), *_fields(c_int32, "rows vocab capacity"))


class FeedBack(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "token_ids chosen sources"), *_fields(c_int32, "rows"))


class Copy(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "caches token_bytes copies"), *_fields(c_int32, "cache_count copy_count page_size"))


_FUNCTIONS = {
    Attention: "attention",
    Experts: "experts",
    CausalConv: "causal_conv",
    GatedDelta: "gated_delta",
    Bias: "bias",
    Sample: "sample",
    FeedBack: "feed_back",
    Copy: "copy_pages",
}


class Kernels:
    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.twostroke_error.restype = ctypes.c_char_p
        self._library.twostroke_attention_workspace.restype = c_size_t
        self._library.twostroke_experts_workspace.restype = c_size_t
        self._library.twostroke_sample_workspace.restype = c_size_t

    def attention_workspace(self, sequences: int, heads: int, head_size: int) -> int:
        return int(self._library.twostroke_attention_workspace(sequences, heads, head_size))

    def experts_workspace(self, tokens: int, choices: int, inner: int, dtype: int) -> int:
        return int(self._library.twostroke_experts_workspace(tokens, choices, inner, dtype))

    def sample_workspace(self, rows: int, vocab: int) -> int:
        return int(self._library.twostroke_sample_workspace(rows, vocab))

    def launch(self, call: ctypes.Structure, stream: int) -> None:
        name = f"twostroke_{_FUNCTIONS[type(call)]}"
        if code := getattr(self._library, name)(ctypes.byref(call), c_void_p(stream)):
            raise TwostrokeError(f"{name} failed: {self._library.twostroke_error(code).decode()}.")
