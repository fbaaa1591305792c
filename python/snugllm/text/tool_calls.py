"""Finds tool calls in generated text, giving the same result however the text is split."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CallFormat:
    """The marks around each `{"name": ..., "arguments": ...}`. Whitespace in them is free."""

    openers: tuple[str, ...]
    """What may begin a call, up to and including its brace."""
    closer: str
    tagged: bool
    """Whether the marks are unmistakable. Otherwise only a reply that begins with a call to one
    of the request's tools has calls, and any other JSON is an ordinary answer."""


HERMES = CallFormat(("<tool_call>{",), "</tool_call>", tagged=True)
BARE_JSON = CallFormat(("{", "[{", ",{", ";{", "<|python_tag|>{"), "]", tagged=False)
FORMATS = {"hermes": HERMES, "llama3_json": BARE_JSON}

_HEADER = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


def detect_format(chat_template: str) -> CallFormat | None:
    """The format that a chat template teaches its model, if we can read it."""
    if "<tool_call>" in chat_template and not re.search("<function=|<arg_key>", chat_template):
        return HERMES
    return BARE_JSON if "ipython" in chat_template and "parameters" in chat_template else None


class CallReader:
    """Reads one choice's text, and gives what is new as the `delta` of a chat chunk."""

    def __init__(self, form: CallFormat, names: Collection[str], parallel: bool = True) -> None:
        self.num_calls = 0
        self._form, self._names, self._parallel = form, names, parallel
        self._read: Callable[[str], None] = self._outside
        self._held = ""  # Text that may yet prove to be a mark, or the start of a call.
        self._call_start = 0
        self._depth, self._in_string, self._escaped = 0, False, False
        self._content: list[str] = []
        self._calls: dict[int, dict[str, Any]] = {}

    def feed(self, text: str, final: bool) -> dict[str, Any]:
        for character in text:
            self._read(character)
        if final and (self._held.strip() or not self.num_calls):
            self._release(len(self._held))
        delta: dict[str, Any] = {}
        if content := "".join(self._content):
            delta["content"] = content
        if calls := [call for index, call in self._calls.items() if self._parallel or not index]:
            delta["tool_calls"] = calls
        self._content, self._calls = [], {}
        return delta

    def _outside(self, character: str) -> None:
        self._held += character
        if character.isspace():
            return
        marks = (*self._form.openers, self._form.closer) if self.num_calls else self._form.openers
        while self._held:
            mark = "".join(self._held.split())
            if mark in self._form.openers:
                self._call_start = len(self._held) - 1
                self._depth, self._in_string, self._escaped = 1, False, False
                self._read = self._header
            elif mark in marks:
                self._held = ""
            elif not any(each.startswith(mark) for each in marks):
                self._not_a_call(len(self._held) - len(self._held.lstrip()) + 1)
                continue
            return

    def _header(self, character: str) -> None:
        self._held += character
        self._track_nesting(character)
        if character == "{" and self._depth == 2:
            match = _HEADER.fullmatch(self._held, self._call_start)
            if match and self._is_tool(match[1]):
                self._begin(match[1], "{")
                self._read = self._arguments
        elif self._depth == 0:
            self._read = self._outside
            if not self._whole_call():
                self._not_a_call(len(self._held))

    def _arguments(self, character: str) -> None:
        index = self.num_calls - 1
        call = self._calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
        call["function"]["arguments"] += character
        self._track_nesting(character)
        if self._depth == 1:
            self._read = self._trailer

    def _trailer(self, character: str) -> None:
        self._track_nesting(character)
        if self._depth == 0:
            self._read = self._outside
        elif character == "<" and not self._in_string:  # The model left out the last brace.
            self._read, self._held = self._outside, character

    def _plain(self, character: str) -> None:
        self._content.append(character)

    def _whole_call(self) -> bool:
        """Takes a call whose keys came in an unusual order, and so could not be streamed."""
        try:
            call = json.loads(self._held[self._call_start :])
        except (ValueError, RecursionError):
            return False
        arguments = call.get("arguments", call.get("parameters", {} if self._form.tagged else None))
        if arguments is None or not self._is_tool(call.get("name")):
            return False
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        self._begin(_encodable(call["name"]), _encodable(arguments))
        return True

    def _is_tool(self, name: object) -> bool:
        return isinstance(name, str) and (self._form.tagged or name in self._names)

    def _begin(self, name: str, arguments: str) -> None:
        self._calls[self.num_calls] = _new_call(self.num_calls, name, arguments)
        self.num_calls += 1
        self._held = ""

    def _not_a_call(self, length: int) -> None:
        self._release(length if self._form.tagged else len(self._held))
        if not self._form.tagged:
            self._read = self._plain

    def _release(self, length: int) -> None:
        self._content.append(self._held[:length])
        self._held = self._held[length:]

    def _track_nesting(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        else:
            self._depth += (character in "{[") - (character in "}]")


class NamedCallReader:
    """The same for a reply that is nothing but the arguments of one given tool."""

    def __init__(self, name: str) -> None:
        self.num_calls = 0
        self._name = name

    def feed(self, text: str, final: bool) -> dict[str, Any]:
        if self.num_calls == 0:
            self.num_calls = 1
            return {"tool_calls": [_new_call(0, self._name, text)]}
        return {"tool_calls": [{"index": 0, "function": {"arguments": text}}]} if text else {}


def _new_call(index: int, name: str, arguments: str) -> dict[str, Any]:
    return {
        "index": index,
        "id": f"call_{uuid.uuid4().hex}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _encodable(text: str) -> str:
    """JSON escapes can spell half of a surrogate pair, which UTF-8 cannot carry."""
    return text.encode(errors="replace").decode()
