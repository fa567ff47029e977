"""Keeps the libraries' logs, warnings and bars out of export's own messages."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import transformers


@contextmanager
def quiet() -> Iterator[None]:
    """Silences the libraries' advice to their own developers. Export checks what matters in it, and says so itself."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    bars_in_a_log = transformers.logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if bars_in_a_log:
        transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if bars_in_a_log:
            transformers.logging.enable_progress_bar()
        logging.disable(previous)
