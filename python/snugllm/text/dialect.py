"""What one chat template can say, found by reading it and by trying it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from snugllm.errors import RequestError
from snugllm.text import rewording
from snugllm.text.jinja import parse, render_sandboxed
from snugllm.text.messages import normal_message, text_of, text_part
from snugllm.text.replies import reasoning
from snugllm.text.replies.call_formats import HERMES
from snugllm.text.rewording import Chat, Normal, Rewording

# Marks the end of a message that is to be continued. Some templates know transformers' spelling,
# and the space shows whether they trim.
_CONTINUE_MARK = "CONTINUE_FINAL_MESSAGE_TAG "

_FUNCTION = {
    "name": "probed_tool",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}},
}
_TOOL = {"type": "function", "function": _FUNCTION, **_FUNCTION}
_CALL = {"id": "123456789", "function": {"name": "probed_tool", "arguments": {"key": "a"}}}
_QUESTION = {"role": "user", "content": "a"}
_TOOL_USE: list[Normal] = [
    {"role": "system", "content": "a"},
    _QUESTION,
    {"role": "assistant", "reasoning": "a", "tool_calls": [_CALL | {"type": "function"}]},
    {"role": "tool", "content": "a", "tool_call_id": "123456789", "name": "probed_tool"},
    {"role": "assistant", "content": "a"},
    _QUESTION,
]


class Dialect:
    def __init__(self, source: str) -> None:
        self.source = source
        parsed = parse(source)
        self.variables, self.takes_parts = parsed.variables, parsed.loops_over_content
        self._strings = parsed.strings

    @cached_property
    def describes_tools(self) -> bool:
        if "tools" not in self.variables:
            return False
        text = self._probe([_QUESTION])
        return text is None or "probed_tool" in text

    @cached_property
    def sample(self) -> str:
        """A text with the marks that it writes."""
        return self._probe(_TOOL_USE) or self.source

    def adaptations(self, chat: Chat, as_parts: bool, describes_tools: bool) -> list[Rewording]:
        """What the template is known to need, whatever the messages."""
        thinks, knows = reasoning.reasoning_format(None, self.source), self._strings.__contains__
        untold = bool(chat.tools) and not describes_tools
        steps = {
            rewording.developer_as_system: not knows("developer"),
            rewording.describe_documents: chat.documents and "documents" not in self.variables,
            rewording.describe_tools: untold,
            rewording.results_as_user: untold and not knows("tool"),
            rewording.short_ids: chat.calls.syntax == "mistral",
            rewording.reasoning_as_part: thinks is reasoning.MISTRAL and as_parts,
            rewording.one_text_before_calls: thinks is reasoning.HARMONY,
        }
        return [step for step, needed in steps.items() if needed]

    def remedies(self, chat: Chat, variables: Mapping[str, Any], as_parts: bool) -> list[Rewording]:
        """The fewest and mildest with which it shows all of this conversation."""
        is_one_question = [message["role"] for message in chat.messages] == ["user"]
        if is_one_question and not chat.tools:
            return []
        outline, words = rewording.outline(chat)

        def missing(attempt: Chat) -> list[str] | None:
            with suppress(RequestError):
                shown = rewording.shown_words(self.run(attempt, variables, as_parts))
                return [word for word in words if word not in shown]
            return None

        if (dropped := missing(outline)) == []:
            return []
        kept = list(rewording.REMEDIES)
        best = rewording.apply(kept, outline)
        if (still_dropped := missing(best)) != []:
            if dropped is None or is_one_question:
                return []  # If it refuses the conversation, it will say why.
            raise RequestError(
                f"The chat template would leave out {words[(still_dropped or dropped)[0]]}. "
                "Use the roles system, user, assistant and tool, or give another chat_template.",
                "messages",
            )
        for remedy in reversed(rewording.REMEDIES):
            fewer = [each for each in kept if each is not remedy]
            attempt = rewording.apply(fewer, outline)
            if attempt == best or missing(attempt) == []:
                kept, best = fewer, attempt
        return kept

    def run(
        self, chat: Chat, variables: Mapping[str, Any], as_parts: bool, continued: bool = False
    ) -> str:
        messages = list(chat.messages)
        if continued:
            messages[-1] = _marked(messages[-1])
        values = {
            "messages": [_shaped(message, as_parts) for message in messages],
            "tools": chat.tools or None,
            "documents": chat.documents,
        }
        text = render_sandboxed(self.source, {**variables, **values})
        if not continued:
            return text
        before, mark, after = text.rpartition(_CONTINUE_MARK.strip())
        if not mark:
            raise RequestError(
                "The chat template leaves out the last message, so it cannot be continued.",
                "continue_final_message",
            )
        return before if after.startswith(" ") else before.rstrip()

    def _probe(self, messages: Sequence[Normal]) -> str | None:
        chat = Chat([normal_message(message) for message in messages], [_TOOL], None, HERMES)
        variables = {"bos_token": "", "eos_token": "", "add_generation_prompt": True}
        with suppress(RequestError):
            return self.run(chat, variables, self.takes_parts)
        return None


@lru_cache(maxsize=4)
def dialect_of(source: str) -> Dialect:
    return Dialect(source)


def _shaped(message: Normal, as_parts: bool) -> Normal:
    if as_parts and message["role"] != "tool":
        return message
    only_text = all(part["type"] == "text" for part in message["content"])
    return message | {"content": text_of(message)} if only_text else message


def _marked(message: Normal) -> Normal:
    *parts, last = message["content"]
    if last["type"] != "text":
        parts, last = [*parts, last], text_part("")
    return message | {"content": [*parts, text_part(last["text"] + _CONTINUE_MARK)]}
