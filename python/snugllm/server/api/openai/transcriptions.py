"""POST /v1/audio/transcriptions."""

from __future__ import annotations

import math
from contextlib import aclosing
from typing import Any

from snugllm.engine.request import Request
from snugllm.server.admission import Ticket
from snugllm.server.api.openai.protocol import TranscriptionRequest
from snugllm.server.api.openai.sampling import sampling_params
from snugllm.server.api.route import Events, Reply
from snugllm.server.service import Service, reserve_request


async def transcribe(service: Service, request: TranscriptionRequest, ticket: Ticket) -> Reply:
    request.temperature = request.temperature or 0
    engine = service.engine

    def prepare() -> tuple[Request, float]:
        prompt, seconds = engine.media.transcription(request.file, request.language, request.prompt)
        params = sampling_params(request, engine.defaults, engine.plan.max_model_len)
        return reserve_request(ticket, engine.preparer.prepare(prompt, params)), seconds

    prepared, seconds = await service.prepare(prepare, ticket, media=True)
    usage = {"type": "duration", "seconds": math.ceil(seconds)}
    events = _events(service, prepared, ticket, usage)
    if request.stream:
        return events
    async with aclosing(events):
        async for event in events:
            text: str = event.get("text", "")
    return text if request.response_format == "text" else {"text": text, "usage": usage}


async def _events(
    service: Service, prepared: Request, ticket: Ticket, usage: dict[str, Any]
) -> Events:
    """Each event is in OpenAI's form and in vLLM's at once, since their keys do not clash."""
    head = {"object": "transcription.chunk", "model": service.names[0]}
    text = ""
    async with aclosing(service.generate([prepared], ticket)) as deltas:
        async for _, delta in deltas:
            news = delta.text if text else delta.text.lstrip()
            text += news
            choice = {"delta": {"content": news}, "finish_reason": delta.finish_reason}
            yield head | {"type": "transcript.text.delta", "delta": news, "choices": [choice]}
    yield head | {"type": "transcript.text.done", "text": text, "choices": [], "usage": usage}
