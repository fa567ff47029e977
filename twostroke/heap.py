"""Gives freed memory back to the system."""

import ctypes


def trim_heap() -> None:
    """glibc keeps what is freed below anything that is still in use, and that counts as resident."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
