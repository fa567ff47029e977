"""The command line. Each command imports what it needs, so that `--help` and mistakes answer at once."""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import inspect

import twostroke
from twostroke.bundle.manifest import DType, Target
from twostroke.errors import RequestError, TwostrokeError
from twostroke.runtime.backends.tensorrt.spec import AttentionKind, Layout
from twostroke.runtime.model import Prompt
from twostroke.runtime.options import Options
from twostroke.runtime.placement import BACKENDS


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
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


def _export(arguments: argparse.Namespace) -> int:
    from twostroke.pipeline import export_model

    out = arguments.out or Path("bundles", Path(arguments.model).resolve().name)
    options = {name: getattr(arguments, name) for name in ("dtype", "tokenizer", "force")}
    export_model(arguments.model, out, arguments.target, **options)
    return 0


def _build(arguments: argparse.Namespace) -> int:
    options = ("engines", "attention", "max_batch", "max_length", "device")
    twostroke.build(arguments.bundle, arguments.out, **{name: getattr(arguments, name) for name in options})
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from twostroke.doctor import diagnosis

    print(diagnosis())
    return 0


def _generate(arguments: argparse.Namespace) -> int:
    texts = [*arguments.prompts, *(_read_prompts(arguments.prompts_file) if arguments.prompts_file else [])]
    if not texts:
        raise RequestError("there is no prompt. Give one after the bundle, or a file of them with --prompts-file.")
    prompts: list[Prompt] = [_token_ids(text) if arguments.token_ids else text for text in texts]
    options = {name: value for name in Options.__struct_fields__ if (value := getattr(arguments, name)) is not None}
    settings = {name: getattr(arguments, name) for name in ("max_batch", "threads", "device", "engines")}
    with twostroke.load(arguments.bundle, arguments.backend, **settings) as model:
        start = time.perf_counter()
        results = model.generate(prompts, **options)
        seconds = time.perf_counter() - start
    if arguments.json:
        _print_json([{"prompt": prompt, **vars(result)} for prompt, result in zip(prompts, results, strict=True)])
    else:
        for text, result in zip(texts, results, strict=True):
            print(*result.token_ids if arguments.token_ids or result.text is None else [text + result.text])
    tokens = sum(len(result.token_ids) for result in results)
    print(f"{tokens} tokens in {seconds:.2f} s, prefill included: {tokens / seconds:.1f} tokens/s", file=sys.stderr)
    return 0


def _parity(arguments: argparse.Namespace) -> int:
    from twostroke.parity import check

    report = check(
        arguments.bundle, arguments.against, arguments.backend, device=arguments.device, engines=arguments.engines
    )
    if arguments.json:
        _print_json(report)
    else:
        print(report)
    return 0 if report.passed else 1


def _read_prompts(file: Path) -> list[str]:
    try:
        text = file.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise RequestError(f"cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise RequestError(f"{file} is not UTF-8 text ({error.reason} at byte {error.start}). Save it so.") from None
    if "\0" in text:
        raise RequestError(f"{file} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    if prompts := [line for line in text.split("\n") if line.strip()]:
        return prompts
    raise RequestError(f"{file} is empty. Give it one prompt a line.")


def _token_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip(" []").replace(",", " ").split()]
    except ValueError:
        raise RequestError(f"with --token-ids a prompt is a list of integers, not {text!r:.60}.") from None


def _print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value).decode()))


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="twostroke", description=twostroke.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        each.set_defaults(run=run)
        return each

    def runs_a_bundle(each: argparse.ArgumentParser) -> None:
        each.add_argument("bundle", metavar="BUNDLE")
        each.add_argument("--backend", choices=BACKENDS, help="default: that of the bundle's target")
        each.add_argument("--device", help="cuda:N or cpu; default: that of the bundle's target")
        each.add_argument("--engines", metavar="DIR", help="use these engines, from `twostroke build -o`")
        each.add_argument("--json", action="store_true", help="print JSON, and nothing else, on standard output")

    export = command("export", _export, "trace a model into a bundle, and check it against torch")
    export.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    export.add_argument("-o", "--out", metavar="DIR", help="default: bundles/ and the model's name")
    export.add_argument("--target", choices=get_args(Target), help="default: the best that this machine can run")
    export.add_argument("--dtype", choices=get_args(DType), help="default: fp32 for cpu, otherwise 16 bits")
    export.add_argument("--tokenizer", help="a hub id or a folder; default: the model's")
    export.add_argument("--force", action="store_true", help="replace an existing bundle")

    build = command("build", _build, "build a tensorrt bundle's engines, and check them if this machine can run them")
    build.add_argument("bundle", metavar="BUNDLE")
    build.add_argument("-o", "--out", metavar="DIR", help="also write them here, to ship")
    build.add_argument("--engines", choices=get_args(Layout), help="default: split, if the GPU has room for it")
    build.add_argument("--attention", choices=get_args(AttentionKind), default="plugin", help="native is a baseline")
    build.add_argument("--max-batch", type=int, metavar="N", help="default: 8")
    build.add_argument("--max-length", type=int, metavar="N", help="default: the model's")
    build.add_argument("--device", help="default: cuda:0")

    generate = command("generate", _generate, "continue prompts")
    runs_a_bundle(generate)
    generate.add_argument("prompts", nargs="*", metavar="PROMPT")
    generate.add_argument("--prompts-file", type=Path, metavar="FILE", help="UTF-8 text, one prompt a line")
    generate.add_argument("--token-ids", action="store_true", help='read and print token ids, as in "464 2068"')
    generate.add_argument("--max-batch", type=int, metavar="N", help="prompts at one time; default: 8")
    generate.add_argument("--threads", type=int, metavar="N", help="default: the cores that this process may use")
    _add_generation_options(generate)

    parity = command("parity", _parity, "compare a bundle's logits with torch's")
    runs_a_bundle(parity)
    parity.add_argument("--against", metavar="MODEL", help="run this model, in place of the logits in the bundle")

    command("doctor", _doctor, "say what is installed, what can run, and what to install for the rest")

    if argv and argv[0] in commands.choices:  # so that options may stand between a command's other arguments
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def _add_generation_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generation options", "The defaults are the model's generation_config.json.")
    struct = inspect.type_info(Options)
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        assert isinstance(field.type, inspect.Metadata)
        text = (field.type.extra_json_schema or {})["description"]
        kinds = getattr(field.type.type, "types", [field.type.type])
        flag = "--" + field.name.replace("_", "-")
        if isinstance(kinds[0], inspect.BoolType):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
            continue
        repeats = any(isinstance(kind, inspect.ListType) for kind in kinds)
        scalar = type(getattr(kinds[0], "item_type", kinds[0]))
        convert, metavar = {inspect.IntType: (int, "N"), inspect.FloatType: (float, "X")}.get(scalar, (str, "TEXT"))
        action = "append" if repeats else "store"
        group.add_argument(
            flag, type=convert, metavar=metavar, action=action, help=text + "; may be repeated" * repeats
        )
