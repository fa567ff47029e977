"""Loads a compiled library from memory, so that what runs is the bytes that were checked, whatever befalls the file."""

import ctypes
import os
import secrets
from functools import cache
from pathlib import Path

import onnxruntime as ort


@cache
def pinned_library(content: bytes) -> Path:
    """It stays open for good: the loader knows a library by its path, so no other may ever get this one."""
    return memory_file("cpu-kernels.so", content)


def memory_file(name: str, content: bytes) -> Path:
    """Its name in the folder is its descriptor."""
    close_on_exec = 1
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(
        name.encode(), close_on_exec
    )  # not in every Python's os
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return Path(f"/proc/self/fd/{descriptor}")


def register(options: ort.SessionOptions, library: bytes) -> None:
    path = str(pinned_library(library))
    options.register_custom_ops_library(path)
    options.add_session_config_entry("twostroke.library", path)


def configure(options: ort.SessionOptions, weights: Path) -> None:
    """Gives the kernels their settings. They read `weights` only while the session starts."""
    options.add_session_config_entry("twostroke.weights", str(weights))
    options.add_session_config_entry("twostroke.threads", str(options.intra_op_num_threads))
    options.add_session_config_entry("twostroke.session", secrets.token_hex())  # whose nodes share matrices and threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the kernels' own threads need the cores
