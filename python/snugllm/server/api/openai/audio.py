"""POST /v1/audio/transcriptions and /v1/audio/translations."""

from __future__ import annotations

from contextlib import aclosing
from typing import Any, Literal, cast

from pydantic import StrictBytes, model_validator

from snugllm.engine.request import Request
from snugllm.errors import RequestError
from snugllm.media.speech.prompter import Task
from snugllm.media.speech.transcript import TIMED_FORMATS, Format, Transcript
from snugllm.media.speech.transcription import Recording
from snugllm.server.admission import Ticket
from snugllm.server.api.openai.protocol import Sampled
from snugllm.server.api.openai.sampling import sampling_params
from snugllm.server.api.route import Events, Reply
from snugllm.server.service import Service, reserve_request

# The text, and with timestamps the segments too, as objects and then as JSON.
_TEXT_BYTES_PER_SECOND, _TIMED_BYTES_PER_SECOND = 100, 800


class AudioRequest(Sampled):
    file: StrictBytes
    language: str | None = None
    prompt: str | None = None
    response_format: Format = "json"
    timestamp_granularities: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_lists(cls, body: dict[str, Any]) -> dict[str, Any]:
        """OpenAI's clients put brackets after a list's name."""
        return {name.removesuffix("[]"): value for name, value in body.items()}


async def transcribe(service: Service, request: AudioRequest, ticket: Ticket) -> Reply:
    return await _answer(service, request, ticket, "transcribe")


async def translate(service: Service, request: AudioRequest, ticket: Ticket) -> Reply:
    return await _answer(service, request, ticket, "translate")


async def _answer(
    service: Service,
    request: AudioRequest,
    ticket: Ticket,
    kind: Literal["transcribe", "translate"],
) -> Reply:
    timed, engine = request.response_format in TIMED_FORMATS, service.engine
    _check_timestamps(request, timed)
    if request.temperature == 0:
        # In this API 0 asks for greedy decoding that may fall back, which is our default.
        request.model_fields_set.discard("temperature")

    def prepare() -> Request:
        task = Task(kind if kind == "translate" else None, request.language, timed)
        params = sampling_params(request, engine.defaults, engine.plan.max_model_len)
        prompt = engine.media.transcription(request.file, task, request.prompt)
        return reserve_request(ticket, engine.preparer.prepare(prompt, params))

    prepared = await service.prepare(prepare, ticket, media=True)
    transcript = cast(Recording, prepared.media).transcript
    rate = _TIMED_BYTES_PER_SECOND if timed else _TEXT_BYTES_PER_SECOND
    ticket.reserve(int(transcript.seconds * rate))
    events = _events(service, prepared, ticket, transcript)
    if request.stream:
        return events
    async with aclosing(events):
        async for event in events:
            text: str = event.get("text", "")
    return transcript.render(text, request.response_format)


def _check_timestamps(request: AudioRequest, timed: bool) -> None:
    name = "timestamp_granularities"
    if set((request.timestamp_granularities or "segment").split(",")) != {"segment"}:
        raise RequestError(f"Timestamps are given for segments only. Set {name} to segment.", name)
    if request.timestamp_granularities and not timed:
        raise RequestError(f"{name} needs the response_format verbose_json, srt or vtt.", name)
    if request.stream and timed:
        raise RequestError(
            f"A stream holds only text. Leave stream out to get {request.response_format}.",
            "stream",
        )


async def _events(
    service: Service, prepared: Request, ticket: Ticket, transcript: Transcript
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
    done = {"type": "transcript.text.done", "text": text, "choices": []}
    yield head | done | {"usage": transcript.usage}
