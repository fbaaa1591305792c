"""Each sequence's place in its constraint, kept for as long as there is memory for it."""

from __future__ import annotations

import ctypes
import json
import sys
import time
from array import array
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from snugllm.text.matching import CUT_SHORT
from snugllm.text.matching.answers import Violation, check_answer
from snugllm.text.matching.notation import WHOLE, translate
from snugllm.worker import ask

if TYPE_CHECKING:
    from llguidance import LLMatcher

# About 18 MiB, a fifth of llguidance's own limit. A matcher that reaches it is built again.
_MAX_LEXER_STATES = 50_000
_MAX_GRAMMAR_SYMBOLS = 50_000
# The worker's time and memory bound a mask. The library's own bound depends on what a matcher has
# cached, so one that was built again would fail where the first went on.
_MASK_FUEL = 1 << 40
# Tokens that a JSON string allows wholesale. Each such class costs another trie, and this one
# gives all the speed of llguidance's several.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,30}']
_SLICE_TOKEN_BYTES = 100
# Only the first token of a forced text decides the mask.
_TOKENIZED_CHARS = 256
_KEPT_STARTS = 8
# Masks for drafts are begun for this long.
_FORESIGHT_SECONDS = 0.005

Reply = tuple[bytes | None, str | None, float]
"""The next mask, or None at the end; what is wrong, if anything; the seconds that the mask took."""


class _Entry:
    def __init__(self, matcher: LLMatcher, schemas: dict[str, str]) -> None:
        self.matcher = matcher
        self.schemas = schemas
        self.token_ids = array("I")
        self.num_bytes = 0


class Matchers:
    """A matcher grows with every mask. One that is built again from its tokens is small, so the
    largest are dropped when memory is short, and that changes no result."""

    def __init__(
        self, tokens: bytes, ends: array[int], eos_token_ids: list[int], room_bytes: int
    ) -> None:
        self._library = library = _import_llguidance()
        slice_bytes = len(ends) * _SLICE_TOKEN_BYTES
        slices = _SLICES if room_bytes > 3 * slice_bytes else []
        self._trie = library.LLTokenizer(
            _Vocabulary(tokens, ends, eos_token_ids[0]), eos_token=eos_token_ids, slices=slices
        )
        self._limits = library.LLParserLimits(
            max_lexer_states=_MAX_LEXER_STATES,
            max_grammar_size=_MAX_GRAMMAR_SYMBOLS,
            step_lexer_fuel=_MASK_FUEL,
            verbose_errors=False,
        )
        self._room_bytes = room_bytes - slice_bytes * len(slices)
        self._starts: dict[bytes, _Entry] = {}
        self._entries: dict[int, _Entry] = {}
        self._held_bytes = 0

    def advance(
        self,
        sequence: int,
        source: tuple[bytes, bytes] | None,
        token_ids: array[int],
        ends: bool,
        closed: list[int],
    ) -> Reply | None:
        """Takes a sequence's new tokens, or all of them with the `source`: a digest and the fields
        of `StructuredOutputsParams` as JSON. None asks for the latter.

        `ends` says that the output stops here. The `closed` sequences are forgotten.
        """
        for each in closed:
            self._take(each)
        entry = self._take(sequence)
        if source is not None:
            try:
                start = self._start(*source)
            except Violation as error:
                return None, str(error), 0.0
            before = _heap_bytes()
            entry = _Entry(start.matcher.deep_copy(), start.schemas)
        elif entry is None:
            return None
        else:
            before = _heap_bytes()
        matcher = entry.matcher
        entry.token_ids += token_ids
        matcher.consume_tokens(token_ids.tolist())
        started = time.process_time()
        mask = None if ends or matcher.is_stopped() else matcher.compute_bitmask()
        seconds = time.process_time() - started
        if matcher.is_error():
            problem = (
                f"The output constraint could not be followed: {_reason(matcher)} Simplify it."
            )
            return None if source is None else (None, problem, seconds)
        if mask is None:
            return None, self._conclude(entry), seconds
        entry.num_bytes += _heap_bytes() - before
        self._entries[sequence] = entry
        self._held_bytes += entry.num_bytes
        while self._held_bytes > self._room_bytes:
            self._take(max(self._entries, key=lambda each: self._entries[each].num_bytes))
        return mask, None, seconds

    def foresee(self, sequence: int, num_tokens: int, drafts: list[int]) -> list[bytes]:
        """The mask after each draft, up to the first that is not allowed or ends the output.

        There are none unless the sequence has a matcher that has taken `num_tokens`.
        """
        entry, deadline = self._entries.get(sequence), time.process_time() + _FORESIGHT_SECONDS
        masks: list[bytes] = []
        if entry is None or len(entry.token_ids) != num_tokens:
            return masks
        # Some grammars cannot be rolled back.
        matcher = entry.matcher.deep_copy()
        for draft in drafts:
            if not matcher.try_consume_tokens([draft]) or matcher.is_stopped():
                break
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                break
            masks.append(mask)
            if time.process_time() > deadline:
                break
        return masks

    def _take(self, sequence: int) -> _Entry | None:
        entry = self._entries.pop(sequence, None)
        self._held_bytes -= entry.num_bytes if entry else 0
        return entry

    def _start(self, digest: bytes, source: bytes) -> _Entry:
        """The compiled constraint, which its sequences copy."""
        starts = self._starts
        if digest not in starts:
            while starts and (
                len(starts) >= _KEPT_STARTS
                or sum(each.num_bytes for each in starts.values()) > self._room_bytes // 4
            ):
                del starts[next(iter(starts))]
            starts[digest] = self._compile(source)
        return starts[digest]

    def _compile(self, source: bytes) -> _Entry:
        try:
            grammar, schemas = translate(json.loads(source), self._library.LLMatcher)
        except (ValueError, TypeError, RecursionError) as error:
            raise Violation(f"The output constraint is not valid: {str(error)[:400]}") from None
        before = _heap_bytes()
        matcher = self._library.LLMatcher(self._trie, grammar, log_level=0, limits=self._limits)
        # The first mask is the dearest, and shows a constraint that no text can satisfy.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise Violation(f"The output constraint cannot be used: {_reason(matcher)}")
        entry = _Entry(matcher, schemas)
        entry.num_bytes = _heap_bytes() - before
        return entry

    def _conclude(self, entry: _Entry) -> str | None:
        """What keeps the finished output from satisfying its schemas."""
        matcher, trie = entry.matcher, self._trie
        if not (matcher.is_stopped() or matcher.is_accepting()) and WHOLE in entry.schemas:
            return CUT_SHORT
        if not matcher.is_stopped() and matcher.is_accepting():
            matcher.consume_token(trie.eos_token)  # This ends the last capture.
        text = trie.decode_bytes([i for i in entry.token_ids if not trie.is_special_token(i)])
        try:
            for name, answer in ((WHOLE, text), *matcher.get_captures()):
                if name in entry.schemas:
                    check_answer(entry.schemas[name], answer)
        except Violation as error:
            return str(error)
        return None


class _Vocabulary:
    """The engine's tokenizer in the form that llguidance reads, which saves loading a second."""

    is_tokenizer_wrapper = True
    bos_token_id = None
    special_token_ids = ()

    def __init__(self, tokens: bytes, ends: array[int], eos_token_id: int) -> None:
        self.eos_token_id = eos_token_id
        self._tokens, self._ends = tokens, ends
        self._by_byte = {data[0]: each for each, data in enumerate(self) if len(data) == 1}

    @property
    def tokens(self) -> _Vocabulary:
        """A list of them would leave the heap in pieces."""
        return self

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return self._tokens[self._ends[index] : self._ends[index + 1]]

    def __iter__(self) -> Iterator[bytes]:
        return (self._tokens[start:end] for start, end in pairwise(self._ends))

    def __call__(self, text: str) -> list[int]:
        """The tokens of a text that the grammar leaves no choice about."""
        usual: list[int] = ask(text[:_TOKENIZED_CHARS]) or []
        rest = text[_TOKENIZED_CHARS:] if usual else text
        return usual + [self._by_byte[byte] for byte in rest.encode() if byte in self._by_byte]


def _import_llguidance() -> Any:
    """Its package imports `importlib.metadata`, which takes 4 MiB and is not needed here."""
    if "llguidance" not in sys.modules:
        spec: ModuleSpec | None = PathFinder.find_spec("llguidance")
        package = sys.modules["llguidance"] = type(sys)("llguidance")
        package.__path__ = list((spec and spec.submodule_search_locations) or ())
    # A full heap would leave no room to map a library later.
    import llguidance._lib as library
    import llguidance.gbnf_to_lark  # noqa: F401

    return library


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_uint * 10),)


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo", None) if sys.platform == "linux" else None
if _mallinfo is not None:
    _mallinfo.restype = _Mallinfo


def _heap_bytes() -> int:
    """What malloc has given out. Without glibc, nothing is dropped until the process dies."""
    if _mallinfo is None:
        return 0
    counts = _mallinfo().counts
    return int(counts[4] + counts[7])


def _reason(matcher: LLMatcher) -> str:
    words = matcher.get_error().replace("<non-verbose/>", "")[:1000].split()
    return " ".join(words)[:400].rstrip(".") + "."
