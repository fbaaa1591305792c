"""A recording's segments, and the forms in which they are written."""

from __future__ import annotations

import html
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from snugllm.media.speech.languages import NAMES

Format = Literal["json", "text", "verbose_json", "srt", "vtt"]

TIMED_FORMATS = ("verbose_json", "srt", "vtt")


@dataclass(frozen=True, slots=True)
class Segment:
    """As in OpenAI's API. The last four describe the window that holds it."""

    id: int
    seek: int
    """Where that window starts, in hundredths of a second."""
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass
class Transcript:
    seconds: float
    task: str = "transcribe"
    language: str | None = None
    """None until speech has been heard, unless it was given."""
    temperature: float = 0.0
    """That of each window's first attempt."""
    seconds_done: float = 0.0
    is_cut: bool = False
    """Whether a window's words reached the limit on their length."""
    segments: list[Segment] = field(default_factory=list)
    """Only where timestamps were asked for."""

    def render(self, text: str, form: Format) -> str | dict[str, Any]:
        """`text` is the completion's."""
        if form == "text":
            return text
        if form in ("srt", "vtt"):
            return self._subtitles(form)
        document = {"text": text, "usage": self.usage}
        if form == "json":
            return document
        return {
            "task": self.task,
            "language": NAMES.get(self.language or "", self.language or ""),
            "duration": round(self.seconds, 3),
            "segments": [asdict(each) for each in self.segments],
        } | document

    @property
    def usage(self) -> dict[str, Any]:
        return {"type": "duration", "seconds": math.ceil(self.seconds)}

    def _subtitles(self, form: str) -> str:
        is_srt = form == "srt"
        cues = [] if is_srt else ["WEBVTT\n\n"]
        for each in self.segments:
            # A blank line would end the cue, and an arrow start another. WebVTT has markup.
            line = " ".join(each.text.split())
            line = line.replace("-->", "\u2192") if is_srt else html.escape(line, quote=False)
            times = (_clock(time, "," if is_srt else ".") for time in (each.start, each.end))
            number = f"{each.id + 1}\n" if is_srt else ""
            cues.append(f"{number}{' --> '.join(times)}\n{line}\n\n")
        return "".join(cues)


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    whole, part = divmod(milliseconds, 1000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}{point}{part:03}"
