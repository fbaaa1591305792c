"""Turns one sequence's tokens into text as they arrive, and finds its stop strings."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import TYPE_CHECKING

from snugllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from snugllm.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Never gives out part of a character, or text that a stop string may yet take back."""

    __slots__ = ("_after_added", "_held", "_params", "_tokenizer", "_utf8", "stop_string")

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._utf8 = _Utf8Decoder("replace")
        self._held = ""
        self._after_added = False
        self.stop_string: str | None = None
        """Set once one has matched. The text is then complete."""

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """The text that this token makes final."""
        params, tokenizer = self._params, self._tokenizer
        if params.skip_special_tokens and token_id in tokenizer.special_ids:
            return ""
        data = tokenizer.token_bytes(token_id)
        if not params.spaces_between_special_tokens:
            is_added = token_id in tokenizer.added_ids
            if is_added and self._after_added:
                data = (tokenizer.id_to_token(token_id) or "").encode()
            self._after_added = is_added
        text = self._utf8.decode(data)
        return self._cut(text, params.stop, may_stop) if params.stop else text

    def flush(self) -> str:
        """Whatever is still held, at the end of the sequence."""
        held, self._held = self._held, ""
        return "" if self.stop_string else held + self._utf8.decode(b"", final=True)

    def _cut(self, new: str, stops: Sequence[str], may_stop: bool) -> str:
        text = self._held + new
        # Only matches that end in the new text count, and the one that ends first wins.
        starts = ((text.find(s, max(len(self._held) - len(s) + 1, 0)), s) for s in stops)
        matches = [(i + len(stop), i, stop) for i, stop in starts if i >= 0]
        if matches and may_stop:
            end, start, self.stop_string = min(matches)
            return text[: end if self._params.include_stop_str_in_output else start]
        keep = min(_possible_start(text, stop) for stop in stops)
        self._held = text[keep:]
        return text[:keep]


def _possible_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` starts that more text could turn into `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
