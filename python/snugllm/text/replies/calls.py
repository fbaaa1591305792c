"""Finds the tool calls in an answer. Whatever fails to be one is passed on as content."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from snugllm.text.replies.arguments import (
    GEMMA_QUOTE,
    PYTHON_QUOTES,
    copy_json,
    copy_literal,
    escaped,
    parameter_types,
    typed_json,
)
from snugllm.text.replies.call_formats import CallFormat
from snugllm.text.replies.message import MessageWriter
from snugllm.text.replies.scanner import Mismatch, Reading, Scanner
from snugllm.text.unicode import well_formed

Schemas = Mapping[str, Mapping[str, Any]]
"""Each tool's parameters, by its name."""

_NAME = re.compile(r"""[^\s(){}\[\]<>,"']*""")
_IN_TAG = re.compile(r"[^<>\n]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>")


class CallParser:
    def __init__(
        self, form: CallFormat, tools: Schemas, text: Scanner, message: MessageWriter
    ) -> None:
        self._form, self._tools, self._text, self._message = form, tools, text, message

    def read(self, anywhere: bool) -> Reading[None]:
        """Without `anywhere`, calls count only at the start of the answer."""
        form, text, content = self._form, self._text, self._message.between_calls
        anywhere = anywhere and not form.bare
        while not anywhere or (yield from text.until(form.openers, content)):
            text.hold()
            try:
                opener = yield from (text.after_blanks if form.bare else text.expect)(*form.openers)
                yield from self._calls(opener)
                if (yield from text.after_blanks(*form.closers)):
                    text.hold()
            except Mismatch:
                if not anywhere:
                    break
            content(text.release())
        content(text.release())
        yield from text.rest(content)

    def _calls(self, opener: str) -> Reading[None]:
        text, syntax = self._text, self._form.syntax
        if opener == "<function=" and (yield from text.peek_after_blanks()) != "{":
            return (yield from self._xml_call(known_only=True))
        listed = yield from text.after_blanks("[")
        while True:
            if (yield from text.peek_after_blanks()) == "{":
                yield from self._json_call()
            elif syntax == "python":
                yield from self._literal_call("(", PYTHON_QUOTES)
            elif syntax == "gemma":
                yield from text.expect("call:")
                yield from self._literal_call("{", (GEMMA_QUOTE, *PYTHON_QUOTES))
            elif syntax == "mistral" and not listed:
                yield from self._mistral_call()
            elif syntax == "xml":
                yield from text.expect("<function=")
                yield from self._xml_call(known_only=False)
            else:
                raise Mismatch
            text.hold()
            if not (yield from text.after_blanks(",", ";")):
                break
        if listed and (yield from text.take("]")):
            text.hold()

    def _begin(self, name: object, known_only: bool = False) -> None:
        if not (isinstance(name, str) and name):
            raise Mismatch
        if (known_only or self._form.bare) and name not in self._tools:
            raise Mismatch
        self._text.release()
        self._message.call(well_formed(name))

    def _json_call(self) -> Reading[None]:
        """The arguments stream if the name came first, as it nearly always does."""
        text, streamed = self._text, False
        found: dict[str, str] = {}
        text.skip("{")
        while (yield from text.peek_after_blanks()) == '"':
            key = _loads((yield from self._whole(copy_json)))
            if self._form.bare and key not in (*_ARGUMENT_KEYS, "name", "type", "id"):
                raise Mismatch
            yield from text.after_blanks(":")
            is_object = (yield from text.peek_after_blanks()) == "{"
            if is_object and key in _ARGUMENT_KEYS and "name" in found and not streamed:
                self._begin(_loads(found["name"]))
                streamed = True
                yield from copy_json(text, self._message.arguments)
            else:
                found[key] = yield from self._whole(copy_json)
            yield from text.after_blanks(",")
        closed = yield from text.take("}")
        if streamed:
            return
        arguments = found.get("arguments", found.get("parameters"))
        if not closed or (arguments is None and self._form.bare):
            raise Mismatch
        value = _loads(arguments or "null")
        self._begin(_loads(found.get("name", "null")))
        arguments = "{}" if value is None else value if isinstance(value, str) else arguments
        self._message.arguments(well_formed(arguments or "{}"))

    def _literal_call(self, bracket: str, quotes: tuple[str, ...]) -> Reading[None]:
        name = yield from self._text.run(_NAME)
        yield from self._text.expect(bracket)
        self._begin(name)
        yield from copy_literal(self._text, self._message.arguments, bracket, quotes)

    def _mistral_call(self) -> Reading[None]:
        text = self._text
        name = yield from text.run(_NAME)
        if (yield from text.take("[CALL_ID]")):
            yield from text.run(_NAME)
        marked = yield from text.after_blanks("[ARGS]")
        if (yield from text.peek_after_blanks()) != "{" and not marked:
            raise Mismatch
        self._begin(name)
        yield from copy_json(text, self._message.arguments)

    def _xml_call(self, known_only: bool) -> Reading[None]:
        """Values are untyped text. Those that can only be strings stream."""
        text, write, separator = self._text, self._message.arguments, ""
        name = (yield from text.run(_IN_TAG)).strip()
        yield from text.expect(">")
        self._begin(name, known_only)
        write("{")
        while (yield from text.after_blanks("<parameter=")):
            key = (yield from text.run(_IN_TAG)).strip()
            yield from text.expect(">")
            if not (yield from text.sees(*_VALUE_ENDS)):
                yield from text.take("\n")
            write(f'{separator}"{escaped(key)}": ')
            separator = ", "
            types = parameter_types(self._tools.get(name, {}), key)
            if types == {"string"}:
                write('"')
                if (yield from text.until(_VALUE_ENDS, lambda piece: write(escaped(piece)))):
                    write('"')
            else:
                value = yield from self._whole(lambda text, write: text.until(_VALUE_ENDS, write))
                is_whole = yield from text.peek()
                write(typed_json(value, types) if is_whole else f'"{escaped(value)}')
            yield from text.after_blanks("</parameter>")
        # A call that was cut short keeps no closing brace, and so cannot pass for a whole one.
        if not (yield from text.take("</function>")) and not (yield from text.sees("</tool_call>")):
            raise Mismatch
        write("}")

    def _whole(self, copy: Callable[..., Reading[Any]]) -> Reading[str]:
        pieces: list[str] = []
        yield from copy(self._text, pieces.append)
        return "".join(pieces)


def _loads(source: str) -> Any:
    try:
        return json.loads(source, strict=False)
    except (ValueError, RecursionError):
        raise Mismatch from None
