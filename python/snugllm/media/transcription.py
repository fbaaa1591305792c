"""Speech to text: a recording is transcribed window by window, once its language is known."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from snugllm.media.errors import naming
from snugllm.media.prompt import MediaPreparer, MediaPrompt, Pass


@dataclass(frozen=True, eq=False)
class Recording(MediaPrompt):
    language_position: int | None = None
    """Of the token that stands in for a language yet to be detected, just after the start token."""
    language_token_ids: Sequence[int] = ()

    @classmethod
    def of(
        cls, prepared: MediaPrompt, prompt: str | Sequence[int], languages: Mapping[str, int]
    ) -> Recording:
        """The language is detected if the processor put its token in, and not the caller."""
        token_ids = prepared.token_ids.tolist()
        assumed = (
            token_ids.index(token_id)
            for token, token_id in languages.items()
            if token_id in token_ids
            and not (token in prompt if isinstance(prompt, str) else token_id in prompt)
        )
        return cls(
            prepared.token_ids,
            pieces=prepared.pieces,
            language_position=next(assumed, None),
            language_token_ids=sorted(languages.values()),
        )

    def passes(self) -> Generator[Pass, int, None]:
        if (position := self.language_position) is not None:
            # The model names the language itself, as its first token after the start token.
            start = self.token_ids[position - 1 : position]
            self.token_ids[position] = yield Pass(start, self.pieces[0], self.language_token_ids)
        for piece in self.pieces:
            yield Pass(self.token_ids, piece)


def transcription_prompt(
    preparer: MediaPreparer, audio: bytes, language: str | None, said_before: str | None
) -> tuple[dict[str, Any], float]:
    """The prompt that transcribes an audio file, and how many seconds the file lasts."""
    processor = preparer.settings.processor
    # Text alone leaves the language to be detected.
    text = (said_before or "").replace("<|", "< |")
    if language:
        text = processor.transcription_prompt(language, said_before)
    with naming("The file", "audio"):
        opened = preparer.reader.open("audio", audio, preparer.settings.reading)
    seconds = sum(each.header.num_samples for each in opened.pieces) / processor.sample_rate
    return {"prompt": text, "multi_modal_data": {"audio": opened}}, seconds
