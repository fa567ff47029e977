"""Verified prefill and decode ONNX graphs from a transformers model, and a runtime for them."""

import importlib
import os
from typing import TYPE_CHECKING

from twostroke.errors import BundleError, RequestError, TwostrokeError, UnsupportedModelError

if TYPE_CHECKING:
    from twostroke.building import build
    from twostroke.checker.figures import compare
    from twostroke.deploy import load
    from twostroke.runtime.encoder import Encoder
    from twostroke.runtime.events import Event, Result, Score
    from twostroke.runtime.model import Model
    from twostroke.runtime.module import Module
    from twostroke.text.replies.parser import ToolCall

__all__ = [
    "BundleError",
    "Encoder",
    "Event",
    "Model",
    "Module",
    "RequestError",
    "Result",
    "Score",
    "ToolCall",
    "TwostrokeError",
    "UnsupportedModelError",
    "build",
    "compare",
    "load",
]

# onnxruntime's wheels upload usage events unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that the kernels can be built and checked with numpy alone.
_HOMES = {
    "compare": "checker.figures",
    "Encoder": "runtime.encoder",
    "Module": "runtime.module",
    "build": "building",
    "load": "deploy",
    "Model": "runtime.model",
    "Event": "runtime.events",
    "Result": "runtime.events",
    "Score": "runtime.events",
    "ToolCall": "text.replies.parser",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'twostroke' has no attribute {name!r}")
    return getattr(importlib.import_module(f"twostroke.{_HOMES[name]}"), name)
