"""torch.nn's activations, with their default arguments, over [rows, width]. None of them overflows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import Activation

# Abramowitz and Stegun's formula 7.1.26 for erfc, which numpy lacks. It is within 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def _softplus(x: NDArray[np.float32]) -> Any:
    return np.logaddexp(0, x)


def _sigmoid(x: NDArray[np.float32]) -> Any:
    return np.exp(-_softplus(-x))


def _log_softmax(x: NDArray[np.float32]) -> Any:
    return x - np.logaddexp.reduce(x, axis=1, keepdims=True)


def _gelu(x: NDArray[np.float32]) -> Any:
    distance = np.abs(x, dtype=np.float64) / np.sqrt(2)
    tail = np.polyval(_ERFC_POLYNOMIAL, 1 / (1 + _ERFC_SCALE * distance)) * np.exp(-(distance**2)) / 2
    return (x * np.where(x < 0, tail, 1 - tail)).astype(np.float32)


ACTIVATIONS: dict[Activation, Callable[[NDArray[np.float32]], Any]] = {
    "Identity": lambda x: x,
    "Sigmoid": _sigmoid,
    "LogSigmoid": lambda x: -_softplus(-x),
    "Softmax": lambda x: np.exp(_log_softmax(x)),
    "LogSoftmax": _log_softmax,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "LeakyReLU": lambda x: np.maximum(x, 0.01 * x),
    "ELU": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "GELU": _gelu,
    "SiLU": lambda x: x * _sigmoid(x),
    "Mish": lambda x: x * np.tanh(_softplus(x)),
    "Softplus": _softplus,
}
