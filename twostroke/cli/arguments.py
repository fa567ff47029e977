"""The commands' arguments. The generation options' flags are made from their definitions."""

import argparse
import json
from pathlib import Path
from typing import Any, get_args

from msgspec import inspect

import twostroke
from twostroke.bundle.manifest import DType, Scheme
from twostroke.bundle.targets import TARGETS
from twostroke.cli import commands, serve
from twostroke.cli.embed import embed
from twostroke.cli.predict import predict
from twostroke.runtime.backends.tensorrt.spec import AttentionKind, Layout
from twostroke.runtime.options import Options
from twostroke.runtime.placement import BACKENDS


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="twostroke", description=twostroke.__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str) -> argparse.ArgumentParser:
        each = subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        each.set_defaults(run=run)
        return each

    def runs_a_bundle(each: argparse.ArgumentParser, json: bool = True, several: bool = False) -> None:
        each.add_argument("bundle", metavar="BUNDLE", nargs="+" if several else None)
        each.add_argument("--backend", choices=BACKENDS, help="default: that of the bundle's target")
        each.add_argument("--device", help="cuda:N or cpu; default: that of the bundle's target")
        each.add_argument("--engines", metavar="DIR", help="the engines or CPU kernels from `twostroke build -o`")
        if json:
            each.add_argument("--json", action="store_true", help="print JSON, and nothing else, on standard output")

    export = command("export", commands.export, "trace a model into a bundle, and check it against torch")
    export.add_argument("model", metavar="MODEL", help="a hub id or a folder, of a model or a PEFT adapter")
    _add_base(export)
    export.add_argument("-o", "--out", metavar="DIR", help="default: bundles/ and the model's name")
    export.add_argument("--target", choices=list(TARGETS), help="default: the best that this machine can run")
    export.add_argument("--dtype", choices=get_args(DType), help="default: fp32 for cpu, otherwise 16 bits")
    export.add_argument("--tokenizer", help="a hub id or a folder; default: the model's")
    export.add_argument("--quantize", choices=get_args(Scheme), help="round the weights, and measure the loss")
    export.add_argument("--calibration", metavar="FILE", help="UTF-8 text to quantize by; default: a built-in one")
    export.add_argument("--max-loss", type=float, metavar="X", help="publish nothing past this KL or cosine distance")
    export.add_argument("--force", action="store_true", help="replace an existing bundle")

    build = command("build", commands.build, "build a tensorrt bundle's engines, or a cpu bundle's kernels")
    build.add_argument("bundle", metavar="BUNDLE")
    build.add_argument("-o", "--out", metavar="DIR", help="also write all that a host with no compiler needs here")
    engine = build.add_argument_group("for a tensorrt bundle", "Its engines are checked, if this machine can run them.")
    engine.add_argument("--engines", choices=get_args(Layout), help="default: split, if the GPU has room for it")
    engine.add_argument("--attention", choices=get_args(AttentionKind), help="default: plugin; native is a baseline")
    engine.add_argument("--max-batch", type=int, metavar="N", help="default: 8 for a decoder, otherwise 64")
    engine.add_argument("--max-length", type=int, metavar="N", help="default: the model's, or 512 for a module")
    engine.add_argument("--device", help="default: cuda:0")
    engine.add_argument("--sm", type=int, metavar="N", help="the GPU architecture, such as 89; default: this GPU's")

    generate = command("generate", commands.generate, "continue prompts")
    runs_a_bundle(generate)
    generate.add_argument("prompts", nargs="*", metavar="PROMPT")
    generate.add_argument(
        "--prompts-file", type=Path, metavar="FILE", help="UTF-8, one prompt a line; as JSON in a *.jsonl"
    )
    generate.add_argument("--token-ids", action="store_true", help='read and print token ids, as in "464 2068"')
    generate.add_argument("--max-batch", type=int, metavar="N", help="prompts at one time; default: 8")
    _add_generation_options(generate)

    chat = command("chat", commands.chat, "talk to an instruction-tuned model: a line is a turn, and Ctrl-D ends it")
    runs_a_bundle(chat, json=False)
    chat.add_argument("--system", metavar="TEXT", help="the system message")
    chat.add_argument(
        "--no-sanitize-control-tokens",
        dest="sanitize_control_tokens",
        action="store_false",
        help="read a special token in a message as that token, and not as text",
    )
    _add_generation_options(chat)

    embedding = command("embed", embed, "print the embeddings of texts, as a JSON list of vectors")
    runs_a_bundle(embedding, json=False)
    embedding.add_argument("texts", nargs="*", metavar="TEXT")
    embedding.add_argument("--texts-file", type=Path, metavar="FILE", help="UTF-8 text, one text a line")
    embedding.add_argument("--prompt-name", metavar="NAME", help="one of the model's saved prompts, such as query")
    _add_threads(embedding)

    scoring = command("predict", predict, "print a reranker's, classifier's or reward model's scores, as a JSON list")
    runs_a_bundle(scoring, json=False)
    scoring.add_argument("texts", nargs="*", metavar="TEXT", help="a query, then its documents")
    scoring.add_argument("--inputs-file", type=Path, metavar="FILE", help="JSON lines: texts, pairs or chats")
    scoring.add_argument("--prompt-name", metavar="NAME", help="one of the model's saved prompts")
    scoring.add_argument("--raw-scores", action="store_true", help="leave out the activation, as for a reward")
    _add_threads(scoring)

    server = command("serve", serve.serve, "answer OpenAI's API over HTTP; a model's name is its folder's")
    runs_a_bundle(server, json=False, several=True)
    _add_threads(server)
    serve.add_arguments(server)

    parity = command("parity", commands.parity, "compare a bundle's outputs with torch's")
    runs_a_bundle(parity)
    parity.add_argument("--against", metavar="MODEL", help="run this model, and name the module at fault")
    _add_base(parity)
    parity.add_argument("--prompt", action="append", metavar="TEXT", help="with --against, compare on this text")
    parity.add_argument("--report", metavar="FILE.html", help="write a page with the details")
    parity.add_argument("--save-outputs", metavar="FILE.json", help="write both sides' tensors, for Polygraphy")

    bench = command("bench", commands.bench, "time a bundle beside transformers and the memory's bandwidth")
    runs_a_bundle(bench)
    bench.add_argument("--against", metavar="MODEL", help="default: the hub id that the bundle was exported from")
    for flag, default in ("--batch", 1), ("--prompt-length", 128), ("--new-tokens", 64):
        bench.add_argument(flag, type=int, default=default, metavar="N", help=f"default: {default}")
    _add_threads(bench)

    command("doctor", commands.doctor, "say what is installed, what can run, and what to install for the rest")

    if argv and argv[0] in subparsers.choices:  # so that options may stand between a command's other arguments
        return subparsers.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def _add_base(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", metavar="MODEL", help="an adapter's base model; default: the one that it names")


def _add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="default: the cores that this process may use")


def _add_generation_options(parser: argparse.ArgumentParser) -> None:
    _add_threads(parser)
    group = parser.add_argument_group("generation options", "The defaults are the model's generation_config.json.")
    struct = inspect.type_info(Options)
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        if not isinstance(field.type, inspect.Metadata):  # it has no description, and is for Python alone
            continue
        flag, text = "--" + field.name.replace("_", "-"), (field.type.extra_json_schema or {})["description"]
        kinds = getattr(field.type.type, "types", [field.type.type])
        if field.name == "early_stopping":
            group.add_argument(flag, nargs="?", const=True, type=_truth, metavar="true|false|never", help=text)
        elif isinstance(kinds[0], inspect.DictType):
            group.add_argument(flag, type=json.loads, metavar="JSON", help=text)
        elif isinstance(kinds[0], inspect.BoolType):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            scalar = type(getattr(kinds[0], "item_type", kinds[0]))
            convert, name = {inspect.IntType: (int, "N"), inspect.FloatType: (float, "X")}.get(scalar, (str, "TEXT"))
            repeats = any(isinstance(kind, inspect.ListType) for kind in kinds)
            action, text = ("append", f"{text}; may be repeated") if repeats else ("store", text)
            group.add_argument(flag, type=convert, metavar=name, action=action, help=text)


def _truth(word: str) -> bool | str:
    return {"true": True, "false": False}.get(word.lower(), word)
