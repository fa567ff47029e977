"""What each command does. Each imports what it needs, so that `--help` and mistakes answer at once."""

import argparse
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

import twostroke
from twostroke.bundle.manifest import Bundle, DecoderManifest, EncoderManifest
from twostroke.cli.prompts_file import FilePrompt, read_prompt, read_prompts
from twostroke.errors import RequestError
from twostroke.runtime.backends.onnxruntime.install import check_onnxruntime
from twostroke.runtime.events import Event, Result
from twostroke.runtime.options import Options
from twostroke.text.chat import Conversation


def export(arguments: argparse.Namespace) -> int:
    check_onnxruntime()
    from twostroke.export import export_model

    out = arguments.out or Path("bundles", Path(arguments.model).resolve().name)
    options = {
        name: getattr(arguments, name)
        for name in ("dtype", "tokenizer", "base", "quantize", "calibration", "max_loss", "force")
    }
    export_model(arguments.model, out, arguments.target, **options)
    return 0


def build(arguments: argparse.Namespace) -> int:
    options = ("engines", "attention", "max_batch", "max_length", "device", "sm")
    twostroke.build(arguments.bundle, arguments.out, **{name: getattr(arguments, name) for name in options})
    return 0


def bench(arguments: argparse.Namespace) -> int:
    from twostroke.bench import benchmark

    with _load(arguments, max_batch=arguments.batch, prefix_reuse=False) as model:
        sizes = arguments.batch, arguments.prompt_length, arguments.new_tokens
        timings = benchmark(model, arguments.against, *sizes, arguments.threads)
    if arguments.json:
        _print_json(timings)
    else:
        print(timings)
    return 0


def doctor(_: argparse.Namespace) -> int:
    from twostroke.doctor import diagnosis

    print(diagnosis())
    return 0


def generate(arguments: argparse.Namespace) -> int:
    prompts = [read_prompt(text, arguments.token_ids) for text in arguments.prompts]
    if arguments.prompts_file:
        prompts += read_prompts(arguments.prompts_file, arguments.token_ids)
    if not prompts:
        raise RequestError("there is no prompt. Give one after the bundle, or a file of them with --prompts-file.")
    with _load(arguments, max_batch=arguments.max_batch) as model:
        start = time.perf_counter()
        answers = model.generate(prompts, **_options(arguments))
        seconds = time.perf_counter() - start
    rows = [
        (prompt, result)
        for prompt, answer in zip(prompts, answers, strict=True)
        for result in (answer if isinstance(answer, list) else [answer])
    ]
    if arguments.json:
        _print_json([{"prompt": _as_given(prompt), **vars(result)} for prompt, result in rows])
    else:
        for prompt, result in rows:
            print(_printed(prompt, result, arguments.token_ids))
    tokens = sum(len(result.token_ids) for _, result in rows)
    print(f"{tokens} tokens in {seconds:.2f} s, prefill included: {tokens / seconds:.1f} tokens/s", file=sys.stderr)
    return 0


def chat(arguments: argparse.Namespace) -> int:
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    options, is_live = _options(arguments), sys.stdin.isatty()
    options["sanitize_control_tokens"] = arguments.sanitize_control_tokens
    with _load(arguments) as model:
        model.stream_chat([*messages, {"role": "user", "content": "?"}], **options)  # fails now, if it ever would
        while True:
            try:
                line = input("> " if is_live else "").removeprefix("\ufeff").removesuffix("\r")
            except EOFError:
                return 0
            if not line.strip():
                continue
            turn = [*messages, {"role": "user", "content": line}]
            try:
                reply = _show_reply(model.stream_chat(turn, events=True, **options))
            except RequestError as error:  # a person can try a shorter line, and keeps the conversation
                if not is_live:
                    raise
                print(f"error: {error}", file=sys.stderr)
                continue
            print()
            messages = [*turn, {"role": "assistant", "content": reply}]


def _show_reply(events: Iterable[Event]) -> str:
    """Gives the answer. The reasoning goes to standard error, so that a pipe gets only answers."""
    answer = []
    is_thinking = False
    for event in events:
        if event.reasoning:
            print(event.reasoning, end="", file=sys.stderr, flush=True)
            is_thinking = True
        if is_thinking and (event.text or event.finish_reason):
            print("\n", file=sys.stderr, flush=True)
            is_thinking = False
        print(event.text, end="", flush=True)
        answer.append(event.text)
    return "".join(answer)


def parity(arguments: argparse.Namespace) -> int:
    check_onnxruntime()
    from twostroke.parity import check

    options = {name: getattr(arguments, name) for name in ("base", "report", "save_outputs", "device", "engines")}
    report = check(arguments.bundle, arguments.against, arguments.backend, prompts=arguments.prompt or (), **options)
    if arguments.json:
        _print_json(report)
    else:
        print(report)
    return 0 if report.passed else 1


def _load(arguments: argparse.Namespace, **more: Any) -> Any:
    manifest = Bundle.open(arguments.bundle).manifest
    if not isinstance(manifest, DecoderManifest):
        how = "load(bundle).encode(texts)" if isinstance(manifest, EncoderManifest) else "load(bundle)(**inputs)"
        raise RequestError(f"this bundle does not generate. Use it from Python: twostroke.{how}.")
    settings = {name: getattr(arguments, name) for name in ("threads", "device", "engines")}
    return twostroke.load(arguments.bundle, arguments.backend, **settings, **more)


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in Options.__struct_fields__ if (value := vars(arguments).get(name)) is not None}


def _as_given(prompt: FilePrompt) -> object:
    return {"messages": prompt.messages, **prompt.arguments} if isinstance(prompt, Conversation) else prompt


def _printed(prompt: FilePrompt, result: Result, as_ids: bool) -> str:
    if as_ids or isinstance(prompt, list):
        return " ".join(map(str, result.token_ids))
    calls = [msgspec.json.encode(call).decode() for call in result.tool_calls]
    return "\n".join([f"{prompt if isinstance(prompt, str) else ''}{result.text}", *calls])


def _print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value).decode()))
