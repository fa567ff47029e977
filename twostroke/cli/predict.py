"""The `predict` command."""

import argparse
from pathlib import Path
from typing import Any

import msgspec

from twostroke.cli.embed import load_encoder, print_rows
from twostroke.errors import RequestError, summary
from twostroke.text_file import read_text


class _ChatLine(msgspec.Struct, forbid_unknown_fields=True):
    messages: list[dict[str, Any]]


def predict(arguments: argparse.Namespace) -> int:
    if len(arguments.texts) == 1:
        raise RequestError("a query needs at least one document after it. Single texts go in --inputs-file.")
    inputs: list[Any] = [(arguments.texts[0], document) for document in arguments.texts[1:]]
    if arguments.inputs_file:
        inputs += _read_inputs(arguments.inputs_file)
    if not inputs:
        raise RequestError("there is no input. Give a query and documents after the bundle, or --inputs-file.")
    with load_encoder(arguments, "gives no scores. Export a reranker or a classifier") as encoder:
        scores = encoder.predict(inputs, arguments.prompt_name, raw_scores=arguments.raw_scores)
    print_rows(scores)
    return 0


def _read_inputs(file: Path) -> list[Any]:
    inputs = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line.strip():
            inputs.append(_from_json(line, f"line {number} of {file}"))
    if not inputs:
        raise RequestError(f"{file} is empty. Give it one input a line, in JSON.")
    return inputs


def _from_json(line: str, place: str) -> list[Any]:
    try:
        item: str | list[Any] | _ChatLine = msgspec.json.decode(line, type=str | list[Any] | _ChatLine)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(
            f'{place} is not a JSON string, a list of two strings or {{"messages": [...]}}: {summary(error)}.'
        ) from None
    if isinstance(item, _ChatLine):
        return item.messages
    return [item] if isinstance(item, str) else item
