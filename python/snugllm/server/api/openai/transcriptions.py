"""POST /v1/audio/transcriptions."""

from __future__ import annotations

import asyncio
import math
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from snugllm.engine.request import Request
from snugllm.errors import RequestError
from snugllm.server.admission import Ticket
from snugllm.server.api.openai.protocol import TranscriptionRequest
from snugllm.server.api.openai.sampling import sampling_params
from snugllm.server.http.exchange import Events, Reply
from snugllm.server.service import Service, reserve_request

_PARSE_BYTES = 64 << 10


class _FormParser(MultiPartParser):
    """Keeps the file in memory, where the queue has counted it."""

    spool_max_size = max_file_size = sys.maxsize


async def transcribe(service: Service, body: bytearray, headers: Headers, ticket: Ticket) -> Reply:
    fields, audio = await _read_form(body, headers)
    request = service.check(TranscriptionRequest, {"temperature": 0} | fields)
    engine = service.engine

    def prepare() -> tuple[Request, float]:
        prompt, seconds = engine.media.transcription(audio, request.language, request.prompt)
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


async def _read_form(body: bytearray, headers: Headers) -> tuple[dict[str, Any], bytes]:
    async def pieces() -> AsyncGenerator[bytes, None]:
        while body:
            yield bytes(body[:_PARSE_BYTES])
            del body[:_PARSE_BYTES]
            await asyncio.sleep(0)

    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("Send the audio as the 'file' of a multipart/form-data body.", "file")
    try:
        form = await _FormParser(headers, pieces(), max_files=1, max_fields=64).parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise RequestError(f"The multipart form cannot be read: {error}") from None
    try:
        file = form.get("file")
        if file is None or isinstance(file, str):
            raise RequestError("The form has no 'file'. Attach the audio under that name.", "file")
        fields = {name: value for name, value in form.items() if name != "file" and value}
        return fields, await file.read()
    finally:
        await form.close()
