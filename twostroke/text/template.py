"""Runs a chat template. It is a stranger's text, so it runs in jinja's sandbox, on a budget of time and memory."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import lru_cache, wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from twostroke.errors import LimitError, RequestError, summary

MOST_SOURCE = 2**18  # characters of a template
# CPU time for one rendering. Most take 0.1 ms a message, but some search the whole chat for each one.
SECONDS = 1.0
SECONDS_A_MESSAGE = 0.01
MOST_SECONDS = 30.0
MOST_TEXT = 2**26  # characters in any one value, and in the result
_MOST_MADE = 8 * MOST_TEXT  # characters in all the values that one rendering makes
_LARGEST_NUMBER = 2**1024
_BUDGET = "the budget"  # a variable that no template can name

# Filters and methods that can make far more than they are given, by a width or a count, or by repeating an argument.
_WIDENING = {"batch", "center", "ljust", "rjust", "round", "slice", "to_bytes", "zfill"}
_REPEATING = {"expandtabs", "indent", "join", "replace", "tojson", "translate", "urlize", "wordwrap"}
_FORMATTING = {"format", "format_map"}
_VAST_WIDTH = re.compile(r"%[^a-zA-Z%]{0,40}(\d{6}|\*)|:[^{}]{0,40}(\d{6}|\{)[^{}]{0,40}\}")


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MOST_SOURCE:
            raise LimitError(f"the chat template is too long: the limit is {MOST_SOURCE:,} characters.")
        self.source = source
        sandbox = _sandbox()
        try:
            tree = sandbox.parse(source)
            self.literals = [node.data for node in tree.find_all(nodes.TemplateData)]
            self.literals += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            tree = _Metering().visit(tree)
            tree.set_environment(sandbox)
            self.variables = frozenset(meta.find_undeclared_variables(tree))
            self._compiled = sandbox.from_string(tree)
        except (jinja2.TemplateError, RecursionError, SyntaxError, MemoryError, ValueError) as error:
            raise RequestError(f"the chat template failed to compile: {summary(error)}.") from error

    def render(self, variables: Mapping[str, Any], now: datetime) -> Iterator[str]:
        """A piece at a time."""
        budget = _Budget(len(variables["messages"]))
        try:
            yield from self._compiled.generate({"strftime_now": now.strftime, **variables, _BUDGET: budget})
        except LimitError:
            raise
        except Exception as error:  # a template can raise whatever its expressions do
            raise RequestError(f"the model's chat template failed: {summary(error)}.") from error


@lru_cache(maxsize=16)
def compiled(source: str) -> Template:
    return Template(source)


class _Budget:
    def __init__(self, messages: int) -> None:
        self._seconds = min(SECONDS + SECONDS_A_MESSAGE * messages, MOST_SECONDS)
        self._deadline = time.thread_time() + self._seconds
        self._made = 0
        self._written = 0
        self._sizes: dict[int, tuple[object, int]] = {}  # by id. Holding each container keeps its id its own.

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise LimitError(f"the chat template passed its limit of {self._seconds:g} seconds of work.")

    def spend(self, value: object) -> None:
        self.check_time()
        _check_size(self._size(value))
        if isinstance(value, str | bytes | list | tuple):
            self._made += len(value)
        if self._made > _MOST_MADE:
            raise LimitError(f"the chat template passed its limit of {_MOST_MADE:,} characters of work.")

    def write(self, value: object) -> None:
        self.check_time()
        self._written += self._size(value)
        _check_size(self._written)

    def _size(self, value: object) -> int:
        """Roughly its length when it is printed. A list may hold one large value many times over."""
        if isinstance(value, str | bytes):
            return len(value)
        if not isinstance(value, list | tuple | dict):
            return 1
        if id(value) not in self._sizes:
            self.check_time()
            members = [*value, *value.values()] if isinstance(value, dict) else value
            self._sizes[id(value)] = value, sum(map(self._size, members)) + 8 * len(members)
        return self._sizes[id(value)][1]


class _Metering(NodeTransformer):
    """Has the budget told of each turn of a loop, each value that is made, and all that is written."""

    _MAKERS = (nodes.Call, nodes.Filter, nodes.Concat, nodes.Add, nodes.Mul, nodes.Mod, nodes.List, nodes.Dict)

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, nodes.NSRef):
            _check_public(node.attr)
        call = node.call if isinstance(node, nodes.CallBlock) else None
        node = super().generic_visit(node)
        if isinstance(node, nodes.CallBlock) and call:  # jinja needs the bare call there
            node.call = call
        elif isinstance(node, nodes.For):
            node.iter = _through("timed", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("written", each) for each in node.nodes]
        elif isinstance(node, self._MAKERS) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return _through("made", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, f"the {name} value", [], [], None, None, lineno=node.lineno)


@jinja2.pass_context
def _timed(context: Context, items: Iterable[object]) -> Iterator[object]:
    budget = context[_BUDGET]
    for item in items:
        budget.check_time()
        yield item


@jinja2.pass_context
def _made(context: Context, value: object) -> object:
    context[_BUDGET].spend(value)
    return value


@jinja2.pass_context
def _written(context: Context, value: object) -> object:
    context[_BUDGET].write(value)
    return value


class _Sandbox(ImmutableSandboxedEnvironment):
    """Refuses beforehand the single operations that could make a vast value."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_growth("format", [left])
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _LARGEST_NUMBER.bit_length():
                raise LimitError("the chat template makes a number past the limit of 2**1024.")
        elif operator == "*":
            for repeated, count in (left, right), (right, left):
                if isinstance(repeated, str | bytes | list | tuple) and isinstance(count, int):
                    _check_size(len(repeated) * count * (8 if isinstance(repeated, list | tuple) else 1))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(subject, str | bytes | int):
            own = [value for name, value in kwargs.items() if not name.startswith("_")]  # jinja adds some
            _check_growth(function.__name__, [subject, *args, *own])
        return super().call(context, function, *args, **kwargs)


def _check_size(size: int) -> None:
    if size > MOST_TEXT:
        raise LimitError(f"the chat is too long: its template passed the limit of {MOST_TEXT:,} characters.")


def _check_growth(name: str, operands: list[Any]) -> None:
    if name in _FORMATTING and isinstance(operands[0], str) and _VAST_WIDTH.search(operands[0]):
        raise LimitError("the chat template formats a value to a width past the limit.")
    if name not in _WIDENING and name not in _REPEATING:
        return
    numbers = [abs(each) for each in operands if isinstance(each, int)]
    lengths = [len(each) for each in operands if isinstance(each, str | bytes | list | tuple | dict | range)]
    _check_size(64 * max(numbers, default=0))
    sizes = sorted(numbers + lengths)
    if name in _REPEATING and len(sizes) > 1:
        _check_size(sizes[-1] * sizes[-2] // 16)  # few texts have a match at every character


def _checking_growth(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check_growth(name, [*args, *kwargs.values()])
        return function(*args, **kwargs)

    return checked


class _Generation(Extension):
    """Templates mark the assistant's turns for training. Here the mark means nothing."""

    tags = {"generation"}  # noqa: RUF012 (jinja's own declaration)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation], optimized=False)
    del sandbox.globals["lipsum"]
    sandbox.globals |= {"raise_exception": _raise_exception, "namespace": _namespace, "dict": _Dict()}
    sandbox.filters["tojson"] = _to_json  # jinja's escapes HTML
    for name in (_WIDENING | _REPEATING | _FORMATTING).intersection(sandbox.filters):
        sandbox.filters[name] = _checking_growth(name, sandbox.filters[name])
    sandbox.filters |= {"the timed value": _timed, "the made value": _made, "the written value": _written}
    return sandbox


class _Dict:
    """The class itself would let a template call `dict.update` on what it is given."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    attributes = dict(*args, **kwargs)
    for name in attributes:
        _check_public(str(name))
    return Namespace(attributes)


def _check_public(attribute: str) -> None:
    """Python and jinja look such names up on a value, and would call what the template had put there."""
    if attribute.startswith("_"):
        raise jinja2.exceptions.SecurityError(f"the attribute {attribute} is unsafe")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=repr
    )
