"""The formats in which models reason before they answer, and how to part the two."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from enum import Enum
from typing import Any

from snugllm.record import record
from snugllm.text.replies.message import MessageWriter
from snugllm.text.replies.scanner import Reading, Scanner, Write


class Start(Enum):
    """Where a prompt leaves the model."""

    BEFORE_REASONING = 0
    IN_REASONING = 1
    IN_ANSWER = 2


@record
class ReasoningFormat:
    opener: str
    closer: str
    implied: bool = False
    """Whether a reply reasons even though neither it nor the prompt has the opener."""
    next_message: str = ""
    answer_header: str = ""
    """In Harmony, what follows the closer, and what comes before every answer."""

    def start(self, prompt: str, continued: str | None) -> Start:
        """`continued` is the text of the last message, if the reply goes on with it."""
        if continued:
            is_open = continued.rfind(self.opener) > continued.rfind(self.closer)
            return Start.IN_REASONING if is_open else Start.IN_ANSWER
        end = prompt[-256:].rstrip()
        if end.endswith(self.answer_header or self.closer):
            return Start.IN_ANSWER
        is_open = self.implied or end.endswith(self.opener)
        return Start.IN_REASONING if is_open else Start.BEFORE_REASONING

    def skipped(self, start: Start) -> str:
        """What to add to a prompt so that a model which would reason answers at once."""
        if self.next_message and start is Start.BEFORE_REASONING:
            return self.opener + self.closer + self.next_message
        if start is Start.IN_REASONING:
            return f"{self.opener * self.implied}\n{self.closer}\n\n"
        return ""


THINK = ReasoningFormat("<think>", "</think>")
GEMMA = ReasoningFormat("<|channel>thought", "<channel|>")
MISTRAL = ReasoningFormat("[THINK]", "[/THINK]")
SEED = ReasoningFormat("<seed:think>", "</seed:think>")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    next_message="<|start|>assistant",
    answer_header="<|channel|>final<|message|>",
)
MARKED = (GEMMA, MISTRAL, SEED, THINK)
"""Those that are only a pair of marks."""

REASONING_FORMATS: dict[str, ReasoningFormat | None] = {
    **dict.fromkeys(("qwen3", "mimo", "nemotron_v3", "deepseek_v3", "deepseek_v4"), THINK),
    **dict.fromkeys(("glm45", "glm47", "holo2", "kimi_k2", "minimax_m2", "olmo3"), THINK),
    **dict.fromkeys(("poolside_v1", "step3", "step3p5"), THINK),
    "deepseek_r1": replace(THINK, implied=True),
    "gemma4": GEMMA,
    "mistral": MISTRAL,
    "openai_gptoss": HARMONY,
    "seed_oss": SEED,
    "none": None,
}

_SWITCHES = ("enable_thinking", "thinking")
_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_NEWLINES = re.compile(r"\n*")
_HEADER_STARTS = ("<|channel|>", "<|start|>", "<|message|>", "to=")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>")


def reasoning_format(parser: str | None, template: str) -> ReasoningFormat | None:
    """The named format, or else the one that a template knows."""
    if parser is not None:
        return REASONING_FORMATS[parser]
    if "<|channel|>" in template and "<|message|>" in template:
        return HARMONY
    known = (each for each in MARKED if each.opener in template or each.closer in template)
    return next(known, None)


def effort_variables(
    effort: str, names: Collection[str], form: ReasoningFormat | None
) -> dict[str, Any]:
    """`reasoning_effort` in the terms of a template that reads the variables `names`."""
    variables: dict[str, Any] = {name: effort != "none" for name in _SWITCHES if name in names}
    if "reasoning_effort" in names:
        variables["reasoning_effort"] = _LEVELS.get(effort, effort) if form is HARMONY else effort
    return variables


def read_reasoning(
    form: ReasoningFormat, start: Start, text: Scanner, message: MessageWriter, answer: Write
) -> Reading[None]:
    """Reasoning counts only at the start. The line ends round its marks belong to them."""
    if start is not Start.IN_ANSWER:
        text.hold()
        opened = yield from text.after_blanks(form.opener)
        blanks = text.release()
        if opened or start is Start.IN_REASONING:
            if opened:
                yield from text.run(_NEWLINES)
            else:
                message.reasoning(blanks.lstrip("\n"))
            text.skip((yield from text.until((f"\n{form.closer}", form.closer), message.reasoning)))
            yield from text.run(_NEWLINES)
        else:
            answer(blanks)
    yield from text.rest(answer)


def read_harmony(
    start: Start, text: Scanner, message: MessageWriter, answer: Write, with_calls: bool
) -> Reading[None]:
    """gpt-oss writes a series of messages. Each header names a channel, and maybe a recipient."""
    written: set[Write] = set()
    header = "<|channel|>analysis" if start is Start.IN_REASONING else ""
    while (yield from text.peek()):
        if start is Start.BEFORE_REASONING:
            text.hold()
            if (yield from text.after_blanks(*_HEADER_STARTS)) not in ("", "<|message|>"):
                text.skip((yield from text.until(("<|message|>",), len)))
                header = text.release()
                if not header.endswith("<|message|>"):
                    return
            else:
                header = ""
                answer(text.release())
        start, write = Start.BEFORE_REASONING, answer
        recipient = re.search(r"to=([^\s<]+)", header)
        if recipient and recipient[1].startswith("functions."):
            if with_calls:
                message.call(recipient[1].removeprefix("functions."))
                write = message.arguments
        elif recipient or "<|channel|>analysis" in header:
            write = message.reasoning
        if write in written and write != message.arguments:
            write("\n")
        if not (yield from text.sees(*_MESSAGE_ENDS)):
            written.add(write)
        if (end := (yield from text.until(_MESSAGE_ENDS, write))) != "<|start|>":
            text.skip(end)
