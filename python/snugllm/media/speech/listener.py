"""Turns a prompt with audio into a `Recording`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from snugllm.media.errors import naming
from snugllm.media.prompt import MediaPreparer
from snugllm.media.reader import Opened
from snugllm.media.speech.prompter import Prompter, Task
from snugllm.media.speech.transcript import Transcript
from snugllm.media.speech.transcription import Recording
from snugllm.record import record


@record
class _Order(Opened):
    """Audio that carries its task through `multi_modal_data`."""

    task: Task


@record
class Listener:
    preparer: MediaPreparer
    prompter: Prompter

    def order(self, audio: object, task: Task, said: str | None) -> dict[str, Any]:
        self.prompter.check(task)
        with naming("The file", "audio"):
            opened = self.preparer.reader.open("audio", audio, {}, self.preparer.settings.reading)
        return {"prompt": said or "", "multi_modal_data": {"audio": _Order(opened.pieces, task)}}

    def prepare(self, given: str | Sequence[int], fields: Mapping[str, Any]) -> Recording:
        audio = (fields.get("multi_modal_data") or {}).get("audio")
        task = audio.task if isinstance(audio, _Order) else None
        prompt = self.prompter.prompt(given, task)
        prepared = self.preparer.prepare(prompt.token_ids, fields, False)
        assert prepared is not None
        rate = self.preparer.settings.processor.sample_rate
        seconds = sum(each.header.num_samples for each in prepared.pieces) / rate
        return Recording(
            prepared.token_ids,
            pieces=prepared.pieces,
            prompter=self.prompter,
            prompt=prompt,
            timestamps=task is not None and task.timestamps,
            sample_rate=rate,
            transcript=Transcript(seconds, self.prompter.kind_of(task), prompt.language),
        )
