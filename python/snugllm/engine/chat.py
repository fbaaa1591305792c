"""Makes a conversation into a prompt, for every way in."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from snugllm.holding import hold, holding
from snugllm.text.control_tokens import rendering_bytes
from snugllm.text.messages import Message, check_messages

if TYPE_CHECKING:
    from snugllm.media.pipeline import Media
    from snugllm.text.chat_template import ChatTemplate


def chat_prompt(
    template: ChatTemplate,
    media: Media,
    messages: Sequence[Message],
    *,
    chat_template: str | None = None,
    content_format: str = "auto",
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> tuple[dict[str, Any], bool]:
    """The prompt, and whether the tokenizer should add its special tokens.

    `chat_template` is a template's text, never a path. `options` go to `ChatTemplate.render`.
    """
    check_messages(messages)
    if chat_template is None and template.source(bool(tools)) is None:
        plain, fields = media.split_chat(messages, as_text=False)
        if (text := media.plain_prompt(plain)) is not None:
            # A speech model has no turns to forge, and its text is how to name the language.
            return {
                "prompt": text if media.required else template.render_plain(text),
                **fields,
            }, True
    dialect = template.dialect(chat_template, bool(tools))
    as_text = not template.takes_parts(dialect, content_format)
    writable = media.writable_placeholders(template.control_tokens(dialect))
    messages, fields = media.split_chat(messages, as_text, writable)
    supplied, spellings = (messages, tools, chat_template_kwargs), template.control_tokens(dialect)
    with holding(rendering_bytes(supplied, spellings.union(writable))):
        text = template.render(
            messages,
            source=chat_template,
            tools=tools,
            content_format=content_format,
            variables=chat_template_kwargs,
            placeholders=writable,
            **options,
        )
    hold.get()(sys.getsizeof(text) - len(text))
    return {"prompt": text, **fields}, False
