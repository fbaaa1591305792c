"""A request's conversation as a prompt, and the formats in which the model will answer it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from snugllm.errors import RequestError
from snugllm.server.api.openai.protocol import Conversation, Message
from snugllm.server.service import Service
from snugllm.text.prompts import with_processor_kwargs
from snugllm.text.replies import call_formats, reasoning
from snugllm.text.replies.call_formats import CallFormat
from snugllm.text.replies.reasoning import ReasoningFormat, Start

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rendered:
    prompt: dict[str, Any]
    add_special_tokens: bool
    calls: CallFormat | None
    """None if the template teaches a format that we cannot read."""
    reasoning: ReasoningFormat | None
    start: Start


def render_conversation(
    service: Service, request: Conversation, messages: Sequence[Message]
) -> Rendered:
    settings, template = service.settings, service.tokenizer.template
    if request.chat_template is not None and not settings.trust_request_chat_template:
        raise RequestError(
            "A request may bring its own chat_template only if the server was started with "
            "--trust-request-chat-template.",
            "chat_template",
        )
    tools = [
        {"type": tool.type, "function": tool.function.model_dump(exclude_unset=True)}
        for tool in request.tools or ()
    ]
    if settings.exclude_tools_when_tool_choice_none and request.tool_choice == "none":
        tools = []
    source = request.chat_template or template.source(bool(tools)) or ""
    dialect = template.dialect(source, bool(tools)) if source else None
    calls = call_formats.call_format(settings.tool_call_parser, source)
    if tools and not (dialect and template.describes_tools(dialect)):
        calls = calls or call_formats.HERMES
        tools = [] if request.tool_choice == "none" else tools
    thinks = reasoning.reasoning_format(settings.reasoning_parser, source)
    if calls is call_formats.HARMONY:
        thinks = reasoning.HARMONY

    effort, knobs = request.reasoning_effort, {}
    if effort is not None and dialect is not None:
        knobs = reasoning.effort_variables(effort, dialect.variables, thinks)
    variables = {**settings.default_chat_template_kwargs, **knobs}
    variables |= request.chat_template_kwargs or {}
    if request.documents is not None:
        variables["documents"] = request.documents
    prompt, add_special_tokens = service.engine.preparer.chat(
        [message.model_dump() for message in messages],
        chat_template=request.chat_template,
        content_format=settings.chat_template_content_format,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        tools=tools or None,
        chat_template_kwargs=variables,
        calls=calls,
    )
    if request.mm_processor_kwargs:
        prompt = with_processor_kwargs(prompt, request.mm_processor_kwargs)
    if request.media_io_kwargs:
        prompt["media_io_kwargs"] = request.media_io_kwargs

    start, skipped = Start.BEFORE_REASONING, ""
    if thinks is not None:
        continued = messages[-1].text if request.continue_final_message else None
        start = thinks.start(prompt["prompt"], continued)
        if effort == "none" and request.add_generation_prompt:
            prompt["prompt"] += (skipped := thinks.skipped(start))
            start = thinks.start(skipped, None) if skipped else start
    if effort is not None and not (knobs or skipped or (effort == "none" and thinks is None)):
        _note_idle_effort()
    return Rendered(prompt, add_special_tokens, calls, thinks, start)


@cache
def _note_idle_effort() -> None:
    logger.info("Requests give reasoning_effort, for which this model's template has no setting.")
