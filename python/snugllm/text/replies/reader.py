"""Reads one choice's text as it grows, with the same result however it is split."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from snugllm.text.replies import reasoning
from snugllm.text.replies.call_formats import HARMONY, HERMES, CallFormat
from snugllm.text.replies.calls import CallParser, Schemas
from snugllm.text.replies.message import MessageWriter
from snugllm.text.replies.reasoning import ReasoningFormat, Start
from snugllm.text.replies.scanner import Reading, Scanner


@dataclass(frozen=True)
class ReplyShape:
    """What a request's replies may hold. All its choices share one."""

    reasoning: ReasoningFormat | None = None
    start: Start = Start.BEFORE_REASONING
    calls: CallFormat | None = None
    calls_anywhere: bool = True
    """False if the answer is JSON, in whose strings a mark is only text."""
    named_tool: str | None = None
    """If set, the answer is nothing but this tool's arguments."""
    tools: Schemas = field(default_factory=dict)
    parallel: bool = True
    own_format: CallFormat = HERMES
    """The model's, which decides the ids even of calls that were forced into another."""
    hidden: tuple[str, ...] = ()
    """Those of `marks` that are special tokens, and must not show in the text."""

    @property
    def marks(self) -> tuple[str, ...]:
        marks = self.calls.marks if self.calls else ()
        if self.reasoning is reasoning.HARMONY:
            return marks + HARMONY.marks
        return marks + ((self.reasoning.opener, self.reasoning.closer) if self.reasoning else ())


class ReplyReader:
    def __init__(self, shape: ReplyShape) -> None:
        self._message = message = MessageWriter(
            shape.own_format.new_id, shape.parallel, shape.hidden
        )
        self._text, self._answer = text, answer = Scanner(), Scanner()
        self._answering = answering = _read_answer(shape, answer, message)

        def on_answer(piece: str) -> None:
            answer.add(piece)
            next(answering, None)

        if shape.reasoning is reasoning.HARMONY:
            with_calls = shape.calls is HARMONY
            self._reading = reasoning.read_harmony(
                shape.start, text, message, on_answer, with_calls
            )
        elif shape.reasoning is not None:
            self._reading = reasoning.read_reasoning(
                shape.reasoning, shape.start, text, message, on_answer
            )
        else:
            self._reading = text.rest(on_answer)

    @property
    def num_calls(self) -> int:
        return self._message.num_calls

    def feed(self, text: str, final: bool) -> dict[str, Any]:
        """What is new, as the `delta` of a chat chunk."""
        self._text.add(text, final)
        next(self._reading, None)
        if final:
            self._answer.add("", final)
            next(self._answering, None)
        return self._message.take(final)


def _read_answer(shape: ReplyShape, text: Scanner, message: MessageWriter) -> Reading[None]:
    if shape.named_tool is not None:
        if (yield from text.peek()):
            message.call(shape.named_tool)
            yield from text.rest(message.arguments)
    elif shape.calls is None or shape.calls is HARMONY:
        yield from text.rest(message.content)
    else:
        yield from CallParser(shape.calls, shape.tools, text, message).read(shape.calls_anywhere)
