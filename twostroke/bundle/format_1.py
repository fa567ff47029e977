"""Turns a manifest of format 1 into one of today's format, in memory. Nothing else reads format 1's own fields."""

from typing import Any

import msgspec

from twostroke.bundle import names

_NO_RECIPE = "its bundle is from a release that did not keep the settings for that. Export it again to add them"


class _Pooling(msgspec.Struct):
    modes: list[str]
    normalize: bool
    width: int | None = None
    length: int | None = None
    prefix: str = ""
    lowercase: bool = False


class _Encoding(msgspec.Struct):
    pooling: _Pooling | None


class _Layer(msgspec.Struct):
    kv_heads: int
    head_size: int


class _Manifest(msgspec.Struct):
    """The fields that the migration reads. Format 1 wrote every task's fields, whatever its own task."""

    target: str
    dtype: str
    weights_sha256: str
    layers: list[_Layer]
    max_length: int
    encoding: _Encoding | None


def migrate(fields: dict[str, Any]) -> dict[str, Any]:
    """Raises msgspec.ValidationError if the fields are not format 1's.

    `format_version` stays 1. So do the fields that today's manifest of the task lacks, which reading then skips.
    """
    old = msgspec.convert(fields, _Manifest)
    new = dict(fields)
    new["sha256"] = {names.WEIGHTS: old.weights_sha256}
    new["state"] = _state(old)
    if old.encoding is not None:
        new["encoding"] = fields["encoding"] | {"recipe": _recipe(old.encoding.pooling, old.max_length)}
        if old.encoding.pooling is not None:
            new["encoding"]["pooling"] = _pooling(old.encoding.pooling)
    return new


def _pooling(old: _Pooling) -> dict[str, Any]:
    return {"modes": old.modes, "after": [{"type": "Normalize"}] if old.normalize else [], "width": old.width}


def _state(old: _Manifest) -> list[dict[str, Any]]:
    """Each layer of a decoder had a key cache and a value cache, and there was no other state."""
    return [
        {
            "input": f"past_{part}.{index}",
            "output": f"present_{part}.{index}",
            "layer": index,
            "kind": "paged",
            "dtype": "fp32" if old.target == "cpu" else old.dtype,
            "entry": [layer.kv_heads, layer.head_size],
        }
        for index, layer in enumerate(old.layers)
        for part in ("key", "value")
    ]


def _recipe(pooling: _Pooling | None, max_length: int) -> dict[str, Any]:
    """Format 1 kept enough for `encode`, and too little for `embed` and `predict`."""
    if pooling is None:
        return {"length": max_length, "refusal": _NO_RECIPE}
    return {
        "length": pooling.length or max_length,
        "encode_cuts": True,
        "prompts": {"default": {"text": pooling.prefix, "unpooled": 0}},
        "default_prompt_name": "default",
        "lowercase": pooling.lowercase,
        "refusal": _NO_RECIPE,
    }
