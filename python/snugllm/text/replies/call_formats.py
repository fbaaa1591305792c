"""The formats in which models write tool calls, by vLLM's names for them."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from snugllm.record import record
from snugllm.text.replies.arguments import GEMMA_QUOTE


@record
class CallFormat:
    openers: tuple[str, ...]
    closers: tuple[str, ...] = ()
    syntax: Literal["json", "xml", "gemma", "python", "mistral", "harmony"] = "json"
    """What stands between them. Each syntax also takes a JSON object, or a list of them."""
    bare: bool = False
    """Whether calls may lack an opener. Then only a reply that begins with a call to one of the
    request's tools has calls, and any other text is an ordinary answer."""
    inner_marks: tuple[str, ...] = ()

    # How calls with JSON arguments are written: in a history, and under a grammar.
    header: str = ""
    start: str = ""
    call: str = '{"name": "NAME", "arguments": ARGUMENTS}'
    between: str | None = ", "
    """None if a reply has at most one call."""
    end: str = ""

    @property
    def marks(self) -> tuple[str, ...]:
        """All that a tokenizer may hold as a special token."""
        return (*self.openers, *self.closers, *self.inner_marks)

    def around_arguments(self, name: str) -> tuple[str, str]:
        before, after = self.call.split("ARGUMENTS")
        return before.replace("NAME", name), after

    def write(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        written = []
        for name, arguments in calls:
            if self.syntax == "python":
                named = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
                written.append(f"{name}({named})")
            else:
                before, after = self.around_arguments(name)
                written.append(before + json.dumps(arguments, ensure_ascii=False) + after)
        return self.header + self.start + (self.between or "").join(written) + self.end

    def new_id(self) -> str:
        """Mistral's templates take only ids of 9 letters or digits."""
        digits = secrets.token_hex(16)
        return digits[:9] if self.syntax == "mistral" else f"call_{digits}"


def _tagged(opener: str, closer: str, gap: str) -> CallFormat:
    call = opener + gap + CallFormat.call + gap + closer
    return CallFormat((opener,), (closer,), call=call, between=gap)


def _listed(opener: str, closer: str = "") -> CallFormat:
    return CallFormat((opener,), (closer,) if closer else (), start=f"{opener}[", end=f"]{closer}")


HERMES = _tagged("<tool_call>", "</tool_call>", "\n")
# Qwen3-Coder often leaves out the outer tag.
QWEN_XML = replace(HERMES, openers=("<tool_call>", "<function="), syntax="xml")
GEMMA = replace(
    _tagged("<|tool_call>", "<tool_call|>", ""), syntax="gemma", inner_marks=(GEMMA_QUOTE,)
)
GRANITE = replace(
    _listed("<|tool_call|>"), openers=("<|tool_call|>", "<tool_call>"), closers=("</tool_call>",)
)
PHI = replace(
    _listed("functools"), openers=("functools", "<|tool_call|>"), closers=("<|/tool_call|>",)
)
JAMBA = _listed("<tool_calls>", "</tool_calls>")
LFM = replace(_listed("<|tool_call_start|>", "<|tool_call_end|>"), syntax="python")
PYTHON = CallFormat(
    ("<|python_start|>",), ("<|python_end|>",), "python", bare=True, start="[", end="]"
)
JSON_LIST = CallFormat((), bare=True, start="[", end="]")
LLAMA = CallFormat(
    ("<|python_tag|>",), bare=True, call='{"name": "NAME", "parameters": ARGUMENTS}', between="; "
)
MISTRAL_LIST = replace(
    _listed("[TOOL_CALLS]"), syntax="mistral", inner_marks=("[ARGS]", "[CALL_ID]")
)
MISTRAL = replace(
    MISTRAL_LIST, start="", call="[TOOL_CALLS]NAME[ARGS]ARGUMENTS", between="", end=""
)
HARMONY = CallFormat(
    (),
    syntax="harmony",
    inner_marks=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
    header="<|channel|>commentary",
    call=" to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    between=None,
)

CALL_FORMATS = {
    **dict.fromkeys(("hermes", "granite4"), HERMES),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "mimo", "step3p5"), QWEN_XML),
    **dict.fromkeys(("llama3_json", "llama4_json"), LLAMA),
    **dict.fromkeys(("pythonic", "llama4_pythonic"), PYTHON),
    "gemma4": GEMMA,
    "granite": GRANITE,
    "jamba": JAMBA,
    "lfm2": LFM,
    "mistral": MISTRAL,
    "openai": HARMONY,
    "phi4_mini_json": PHI,
}

# The first format whose every sign is in a template. Other models' formats resemble some of these.
_SIGNS: tuple[tuple[CallFormat | None, tuple[str, ...]], ...] = (
    (HARMONY, (r"<\|channel\|>", r"<\|message\|>")),
    (GEMMA, (r"<\|tool_call>",)),
    (LFM, (r"<\|tool_(call|list)_start\|>|List of tools: \[",)),
    (MISTRAL, (r"\[TOOL_CALLS\]", r"\[ARGS\]")),
    (MISTRAL_LIST, (r"\[TOOL_CALLS\]",)),
    (QWEN_XML, ("<tool_call>", "<function=", "<parameter=")),
    (None, ("<function=|<arg_key>|<invoke ",)),
    (GRANITE, (r"<\|tool_call\|>",)),
    (JAMBA, (r"<tool_calls>\[",)),
    (HERMES, ("<tool_call>",)),
    (PHI, (r"functools\[",)),
    (LLAMA, ("ipython", "parameters")),
)


def call_format(parser: str | None, template: str) -> CallFormat | None:
    """The named format, or else the one that a template teaches, if we can read it."""
    found = (form for form, signs in _SIGNS if all(re.search(each, template) for each in signs))
    taught = next(found, None)
    if parser is None or (parser == "mistral" and taught is MISTRAL_LIST):
        return taught
    return CALL_FORMATS[parser]
