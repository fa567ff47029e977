"""Verified prefill and decode ONNX graphs from a transformers model, and a runtime for them."""

import os

# onnxruntime's wheels upload usage events unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from twostroke.errors import BundleError, RequestError, TwostrokeError, UnsupportedModelError
from twostroke.runtime.model import Model, load
from twostroke.runtime.requests import Result

__all__ = ["BundleError", "Model", "RequestError", "Result", "TwostrokeError", "UnsupportedModelError", "load"]
