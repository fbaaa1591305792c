"""Turns one sequence's tokens into text as they arrive, and finds its stop strings."""

from __future__ import annotations

import codecs
from collections.abc import Collection
from typing import TYPE_CHECKING

from snugllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from snugllm.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Never gives out part of a character, or text that a stop string may yet take back."""

    __slots__ = (
        *("_after_added", "_forms", "_held", "_kept", "_params", "_tokenizer", "_utf8"),
        *("_open_chars", "stop_string"),
    )

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, kept: Collection[int] = ()
    ) -> None:
        """`kept` are special tokens that are never skipped, since a parser needs them."""
        self._tokenizer = tokenizer
        self._params = params
        self._kept = kept
        self._utf8 = _Utf8Decoder("replace")
        self._held = ""
        self._open_chars: dict[str, int] | None = None
        self._after_added = False
        self._forms: dict[str, str] | None = None
        self.stop_string: str | None = None
        """Set once one has matched. The text is then complete."""

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """The text that this token makes final."""
        params, tokenizer = self._params, self._tokenizer
        skipped = token_id in tokenizer.special_ids and token_id not in self._kept
        if skipped and params.skip_special_tokens:
            stand_in = self._stand_in(token_id)
            return stand_in and self._cut(stand_in, may_stop)
        data = tokenizer.token_bytes(token_id)
        if not params.spaces_between_special_tokens:
            is_added = token_id in tokenizer.added_ids
            if is_added and self._after_added:
                data = (tokenizer.id_to_token(token_id) or "").encode()
            self._after_added = is_added
        text = self._utf8.decode(data)
        return self._cut(text, may_stop) if params.stop else text

    def flush(self) -> str:
        """Whatever is still held, at the end of the sequence."""
        held, self._held = self._shown(self._held), ""
        return "" if self.stop_string else held + self._utf8.decode(b"", final=True)

    def _stand_in(self, token_id: int) -> str:
        """A skipped token that a stop string names joins the search as one character: a surrogate,
        which decoded text never holds. The stop string then gets a second form, with that."""
        spelling, mark = self._tokenizer.id_to_token(token_id) or "", chr(0xD800 + token_id % 0x800)
        forms = {}
        for stop in self._params.stop or ():
            if spelling in stop:
                forms[stop] = (self._forms or {}).get(stop, stop).replace(spelling, mark)
            elif stop[1:] and spelling.startswith(stop):
                forms[stop] = mark
        if not forms:
            return ""
        self._forms = (self._forms or {}) | forms
        return mark

    def _shown(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._forms else text

    def _cut(self, new: str, may_stop: bool) -> str:
        text = self._held + new
        stops = [(stop, stop) for stop in self._params.stop or ()]
        stops += (self._forms or {}).items()
        # Only matches that end in the new text count, and the one that ends first wins.
        starts = ((text.find(f, max(len(self._held) - len(f) + 1, 0)), s, f) for s, f in stops)
        matches = [(i + len(form), i, stop) for i, stop, form in starts if i >= 0]
        if matches and may_stop:
            _, start, stop = min(matches)
            self.stop_string = stop
            return self._shown(text[:start]) + stop * self._params.include_stop_str_in_output
        # An ending that could not become a stop string never will, so it is not tried again.
        tried = self._open_chars or {}
        self._open_chars = {
            form: len(text) - _possible_start(text, form, tried.get(form, len(text)) + len(new))
            for _, form in stops
        }
        keep = len(text) - max(self._open_chars.values())
        self._held = text[keep:]
        return self._shown(text[:keep])


def _possible_start(text: str, stop: str, most_chars: int) -> int:
    """Where the longest ending of `text` starts that more text could turn into `stop`."""
    start = text.find(stop[0], max(len(text) - min(len(stop) - 1, most_chars), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
