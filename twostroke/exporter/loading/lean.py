"""Has transformers load a checkpoint in little more memory than it takes on disk.

Left to itself, it maps the files, whose pages stay resident beside every tensor that it converts or stacks. It has no
setting for that, so two of the functions that it reads with are replaced while it loads. If a release stopped calling
them, a load would take more memory and give the same model.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open
from transformers import modeling_utils

from twostroke.exporter.narrow import NARROW, as_fp32

_ONE_AT_A_TIME = threading.Lock()

Hold = Callable[[torch.Tensor], torch.Tensor]


@contextmanager
def loading_leanly(in_fp32: bool) -> Iterator[None]:
    """With `in_fp32`, a 16-bit matrix reaches transformers as an fp32 tensor that is held in 16 bits."""
    loader = threading.current_thread()
    load_pickle = modeling_utils.load_state_dict

    def hold(tensor: torch.Tensor) -> torch.Tensor:
        is_ours = threading.current_thread() is loader  # another thread may be loading a model of its own
        return as_fp32(tensor) if in_fp32 and is_ours and tensor.dtype in NARROW else tensor

    def open_safetensors(*arguments: Any, **options: Any) -> Any:
        if threading.current_thread() is not loader:
            return safe_open(*arguments, **options)
        return _File(safe_open(*arguments, **options | {"backend": "pread"}), hold)

    def load_state_dict(*arguments: Any, **options: Any) -> dict[str, torch.Tensor]:
        return {name: hold(tensor) for name, tensor in load_pickle(*arguments, **options).items()}

    with (
        _ONE_AT_A_TIME,
        mock.patch.multiple(modeling_utils, create=True, safe_open=open_safetensors, load_state_dict=load_state_dict),
        _variable("HF_DEACTIVATE_ASYNC_LOAD", "1"),  # its threads would read ahead of the conversions
    ):
        yield


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Unlike `mock.patch.dict`, it leaves the rest of the environment alone, which other threads may be using."""
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous


class _File:
    """An open safetensors file."""

    def __init__(self, file: Any, hold: Hold) -> None:
        self._file = file
        self._hold = hold

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self._file, name, self._hold)


class _Slice:
    """One of its tensors, not read yet."""

    def __init__(self, file: Any, name: str, hold: Hold) -> None:
        self._file = file
        self._name = name
        self._hold = hold

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file.get_slice(self._name), name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._hold(self._file.get_tensor(self._name)[index])
