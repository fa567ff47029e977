"""The command line."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from twostroke.cli.arguments import parse
from twostroke.errors import TwostrokeError


def main(argv: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stdin:  # whatever the locale, as prompts files and JSON are
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            stream.reconfigure(encoding="utf-8")
    arguments = parse(list(sys.argv[1:] if argv is None else argv))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return int(arguments.run(arguments))
    except TwostrokeError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
