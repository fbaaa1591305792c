"""Runs chat templates in Jinja's sandbox, in the dialect that transformers defined."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from snugllm.errors import RequestError

_MAX_CHARS = 1 << 26
_MAX_SECONDS, _TICKS_BETWEEN_READINGS = 2.0, 256
_MAX_REPEATED_ITEMS = 1 << 20
_MAX_INTEGER_BITS = 1 << 12


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only a wrapper."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Clock(threading.local):
    """The CPU time that is left to the template which this thread runs."""

    _ticks = 0
    deadline = math.inf

    def tick(self) -> None:
        self._ticks += 1
        if not self._ticks % _TICKS_BETWEEN_READINGS and time.thread_time() > self.deadline:
            raise RequestError(
                f"The chat template takes more than the limit of {_MAX_SECONDS:g} s for this "
                "conversation. Send fewer messages.",
                "messages",
            )


_clock = _Clock()


class _Sandbox(ImmutableSandboxedEnvironment):
    """Also refuses the operators with which one short expression could fill the memory, and stops
    a template that runs long. Some look through all later messages for each message."""

    intercepted_binops = frozenset(("*", "**"))

    def getattr(self, obj: Any, attribute: str) -> Any:
        _clock.tick()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _clock.tick()
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _clock.tick()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, factor in ((left, right), (right, left)):
            repeats = isinstance(value, Sized) and isinstance(factor, int)
            if repeats and len(value) * factor > _MAX_REPEATED_ITEMS:
                raise SecurityError("it repeats a value too many times")
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            bits = bits * right if operator == "**" else bits + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise SecurityError("it computes too large a number")
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: str) -> NoReturn:
    raise RequestError(f"The chat template refuses this conversation: {message}", "messages")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_SANDBOX = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime)


def render_sandboxed(source: str, variables: Mapping[str, Any]) -> str:
    template = parse(source).template
    pieces, num_chars = [], 0
    _clock.deadline = time.thread_time() + _MAX_SECONDS
    try:
        for piece in template.generate(variables):
            pieces.append(piece)
            num_chars += len(piece)
            if num_chars > _MAX_CHARS:
                raise SecurityError(f"it writes more than {_MAX_CHARS:,} characters")
    except RequestError:
        raise
    except Exception as error:  # A template is a program, and may fail in any way.
        raise RequestError(
            f"The chat template failed on this conversation: {error}. "
            "Check the roles and the content, or give another chat_template.",
            "messages",
        ) from None
    finally:
        _clock.deadline = math.inf
    return "".join(pieces)


@dataclass(frozen=True)
class Parsed:
    template: jinja2.Template
    loops_over_content: bool
    """Whether it reads a message's content as a list of parts."""
    variables: frozenset[str]
    """The names that it reads."""
    strings: frozenset[str]
    """Its string constants, among which are the roles that it knows."""


@lru_cache(maxsize=4)
def parse(source: str) -> Parsed:
    try:
        tree = _SANDBOX.parse(source)
        loops = any(_is_content(loop.iter) for loop in tree.find_all(nodes.For))
        names = frozenset(each.name for each in tree.find_all(nodes.Name) if each.ctx == "load")
        values = (each.value for each in tree.find_all(nodes.Const))
        strings = frozenset(each for each in values if isinstance(each, str))
        return Parsed(_SANDBOX.from_string(tree), loops, names, strings)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        line = f" on line {error.lineno}" if hasattr(error, "lineno") else ""
        raise RequestError(
            f"The chat template is not valid Jinja{line}: {error}", "chat_template"
        ) from None


def _is_content(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Filter() | nodes.Getitem(arg=nodes.Slice()):
            return _is_content(node.node)
        case nodes.Getitem(arg=nodes.Const(value="content")):
            return True
        case nodes.Getattr(attr="content") | nodes.Name(name="content"):
            return True
    return False
