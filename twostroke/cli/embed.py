"""The `embed` command."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

import twostroke
from twostroke.bundle.manifest import Bundle, EncoderManifest
from twostroke.errors import RequestError
from twostroke.text_file import read_text

if TYPE_CHECKING:
    from twostroke.runtime.encoder import Encoder
    from twostroke.runtime.pooling import Floats


def embed(arguments: argparse.Namespace) -> int:
    texts = list(arguments.texts)
    if arguments.texts_file:
        texts += _read_texts(arguments.texts_file)
    if not texts:
        raise RequestError("there is no text. Give one after the bundle, or a file of them with --texts-file.")
    with load_encoder(arguments, "makes no embeddings. Export an embedding model") as encoder:
        vectors = encoder.embed(texts, arguments.prompt_name)
    print_rows(vectors)
    return 0


def load_encoder(arguments: argparse.Namespace, otherwise: str) -> "Encoder":
    if not isinstance(Bundle.open(arguments.bundle).manifest, EncoderManifest):
        raise RequestError(f"this bundle is not an encoder, so it {otherwise}.")
    settings = {name: getattr(arguments, name) for name in ("threads", "device", "engines")}
    encoder: Encoder = twostroke.load(arguments.bundle, arguments.backend, **settings)
    return encoder


def print_rows(rows: "Floats") -> None:
    """A JSON list, a row at a time: as Python's floats, all of them would take eight times the array's memory."""
    separator = "[\n"
    for row in rows:
        sys.stdout.write(separator + msgspec.json.encode(row.tolist()).decode())
        separator = ",\n"
    print("\n]")


def _read_texts(file: Path) -> list[str]:
    lines = read_text(file).split("\n")
    texts = [line for line in lines if line.strip()]
    if not texts:
        raise RequestError(f"{file} is empty. Give it one text a line.")
    if lines[: len(texts)] != texts:
        warnings.warn(f"{file} has blank lines. They get no vector, so later vectors move up.", stacklevel=1)
    return texts
