"""Structured outputs: which tokens may come next.

llguidance can overflow its stack, allocate gigabytes or compute for minutes on a short input, so
it runs in a worker process (`text/matching`). Nothing here but `Grammars.check` waits for that.
"""

from __future__ import annotations

import hashlib
import heapq
import itertools
import json
import logging
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from snugllm.arrays import Ints
from snugllm.config.sizes import format_size
from snugllm.errors import RequestError
from snugllm.record import record
from snugllm.sampling_params import StructuredOutputsParams
from snugllm.scope import caller
from snugllm.text.structural_tag import tag_grammar
from snugllm.worker import Worker, WorkerDied

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

    from snugllm.text.matching.matchers import Reply
    from snugllm.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

FIELD = "structured_outputs"
# Room for any usual indentation, but not for the endless blank lines that small models write.
JSON_WHITESPACE: JsonCompileOptions = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
# For compiling, or for one mask. Other constrained outputs wait this long at most, and a restart.
_CALL_SECONDS = 1.0
_REPLAYED_TOKEN_SECONDS = 1e-4
_IDLE_SECONDS = 60
# A constraint whose last mask took longer is not asked about drafts.
_FORESEEN_MASK_SECONDS = 0.005

Foreseen = Callable[[list[Ints]], object]
"""Takes the masks that follow the first drafts, one for each."""


@record
class Constraint:
    """What a request asks of its output. Its sequences share it."""

    grammars: Grammars
    source: bytes
    digest: bytes
    is_json: bool

    def fork(self) -> Grammar:
        return Grammar(self)


class Grammar:
    """One sequence's position in a constraint. `ask` brings the three results up to date."""

    _ids = itertools.count()

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint
        self.is_json = constraint.is_json
        self.mask: Ints = np.empty(0, np.int32)
        """Bit `t % 32` of word `t // 32` is set if token `t` may come next."""
        self.finished = False
        """Whether the output is complete and nothing may follow it."""
        self.error: str | None = None
        self._id = next(self._ids)
        self._token_ids = array("I")
        self._num_sent: int | None = None
        self._seconds = 0.0
        self._is_closed = False
        self._can_foresee = True

    def accept(self, token_id: int) -> None:
        self._token_ids.append(token_id)

    def ask(self, answered: Callable[[], object], ends: bool = False) -> None:
        """`answered` is called on another thread. `ends` says that the output stops here."""
        self._is_closed = False
        self.constraint.grammars._post(_Question(self, ends, answered))

    def foresee(self, drafts: list[int], answered: Foreseen) -> None:
        """Asks what may follow each draft, and stays where it is. It must be up to date."""
        if self._can_foresee and self._seconds < _FORESEEN_MASK_SECONDS:
            self.constraint.grammars._post(_Foresight(self, len(self._token_ids), drafts, answered))
        else:
            answered([])

    def close(self) -> None:
        """Frees its matcher until the next question. One that is open may go unanswered."""
        self._is_closed = True
        if self._num_sent is not None:
            self.constraint.grammars._closed.append(self._id)


@record
class _Question:
    grammar: Grammar
    ends: bool
    answered: Callable[[], object]
    is_retry: bool = False
    """Whether the worker has died of it beside other constraints. It now gets one to itself."""


@record
class _Foresight:
    grammar: Grammar
    num_tokens: int
    drafts: list[int]
    answered: Foreseen


class Grammars:
    """The constraints of one vocabulary, for any thread. It costs nothing until used.

    One thread puts the questions to the worker. New constraints get half of its time at most, and
    of the others the cheapest go first, so a costly one delays little but itself.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: Iterable[int],
        data_bytes: int,
        room_bytes: int,
    ) -> None:
        """Of the worker's `data_bytes`, `room_bytes` are for the constraints themselves."""
        self._vocabulary = vocabulary = _Vocabulary(tokenizer, vocab_size, eos_token_ids)
        self._tokenizer, self._room_bytes = tokenizer, room_bytes
        self.worker = Worker(
            "snugllm.text.matching.matchers:Matchers",
            # The other half is for the one that is being compiled or is growing.
            lambda: (*vocabulary.spelling(), vocabulary.eos_token_ids, room_bytes // 2),
            data_bytes,
            answer=vocabulary.tokenize,
        )
        self.needs_room: Callable[[bool], None] = lambda _: None
        """Is told True before the worker starts, and False once it has ended for a while."""
        self._changed = threading.Condition()
        self._new: deque[_Question] = deque()
        self._running: list[tuple[float, int, _Question | _Foresight]] = []
        self._arrivals = itertools.count()
        self._closed: deque[int] = deque()
        self._thread: threading.Thread | None = None
        self._new_after = 0.0
        self._is_unwanted = False

    def constraint(self, params: StructuredOutputsParams) -> Constraint:
        if not self._vocabulary.eos_token_ids:
            raise RequestError(
                "Structured outputs need an end-of-sequence token, and this model names none. "
                "Set eos_token_id through hf_overrides.",
                FIELD,
            )
        whitespace = JSON_WHITESPACE
        if params.disable_any_whitespace:
            whitespace = {"whitespace_flexible": False}
        elif params.whitespace_pattern is not None:
            whitespace = {"whitespace_pattern": params.whitespace_pattern}
        fields = {name: getattr(params, name) for name in ("json", "regex", "choice", "grammar")}
        if params.structural_tag is not None:
            fields["grammar"] = tag_grammar(params.structural_tag, self._tokenizer, whitespace)
        try:
            source = json.dumps(fields | {"whitespace": whitespace}, ensure_ascii=False).encode()
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError(f"The output constraint is not valid: {error}", FIELD) from None
        digest = hashlib.blake2b(source, key=caller.get().encode(), digest_size=16).digest()
        return Constraint(self, source, digest, params.json is not None or bool(params.json_object))

    def check(self, constraint: Constraint) -> None:
        """Raises now what its first sequence would fail with."""
        grammar, answered = constraint.fork(), threading.Event()
        grammar.ask(answered.set)
        answered.wait()
        grammar.close()
        if grammar.error is not None:
            raise RequestError(grammar.error, FIELD)

    def release(self) -> None:
        """Ends the worker once no question is open. The next one starts it again."""
        with self._changed:
            thread, self._is_unwanted = self._thread, True
            self._changed.notify()
            is_idle = not (self._new or self._running)
        if thread is not None and is_idle and thread is not threading.current_thread():
            thread.join(2 * _CALL_SECONDS)

    def _post(self, question: _Question | _Foresight) -> None:
        with self._changed:
            self._is_unwanted = False
            if isinstance(question, _Question) and question.grammar._num_sent is None:
                self._new.append(question)
            else:
                rank = (question.grammar._seconds, next(self._arrivals))
                heapq.heappush(self._running, (*rank, question))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="snugllm-masks", daemon=True)
                self._thread.start()
            self._changed.notify()

    def _run(self) -> None:
        self.needs_room(True)
        while question := self._next():
            if question.grammar._is_closed:
                continue
            if isinstance(question, _Foresight):
                question.answered(self._foresee(question))
            else:
                self._settle(question)
            del question

    def _settle(self, question: _Question) -> None:
        grammar, started = question.grammar, time.monotonic()
        is_new = grammar._num_sent is None
        reply = self._answer(question)
        if reply is None:
            question = replace(question, is_retry=True)
            if is_new and time.monotonic() - started > _CALL_SECONDS / 2:
                # The others have waited long enough, and go on before it is tried again.
                self._new_after = 2 * time.monotonic() - started
                self._new.appendleft(question)
                return
            reply = self._answer(question)
        assert reply is not None
        mask, grammar.error, grammar._seconds = reply
        grammar._num_sent = len(grammar._token_ids)
        grammar.finished = mask is None
        if mask is not None:
            grammar.mask = self._words(mask)
        if is_new:
            self._new_after = 2 * time.monotonic() - started
        if grammar._is_closed:
            grammar.close()
        question.answered()

    def _foresee(self, question: _Foresight) -> list[Ints]:
        """A draft may lead where the output never goes, so a failure here fails no request."""
        arguments = question.grammar._id, question.num_tokens, question.drafts
        try:
            masks = self.worker.call("foresee", *arguments, seconds=_CALL_SECONDS)
        except Exception as error:
            logger.warning("A structured output goes on without drafts: %s", error)
            question.grammar._can_foresee, masks = False, []
        return list(map(self._words, masks))

    def _words(self, mask: bytes) -> Ints:
        return np.frombuffer(mask, np.int32, -(-self._vocabulary.size // 32))

    def _next(self) -> _Question | _Foresight | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._new or self._running or self._is_unwanted, _IDLE_SECONDS
            )
            if self._running and (not self._new or time.monotonic() < self._new_after):
                return heapq.heappop(self._running)[2]
            if self._new:
                return self._new.popleft()
            self.worker.close()
            self.needs_room(False)
            self._thread = None
            return None

    def _answer(self, question: _Question) -> Reply | None:
        """None if what the others held may have left it too little memory."""
        if question.is_retry:
            self.worker.close()
        is_alone = self.worker.pid is None
        try:
            return self._call(question)
        except WorkerDied as death:
            if death.cause in ("memory", "unknown") and not is_alone:
                return None
            return None, self._explain(death), 0.0
        except Exception as error:
            logger.error("The worker of structured outputs has failed.", exc_info=error)
            return None, f"The output constraint could not be followed: {error!r:.400}.", 0.0

    def _call(self, question: _Question) -> Reply:
        grammar, constraint = question.grammar, question.grammar.constraint

        def call(source: object, token_ids: array[int]) -> Any:
            closed = [self._closed.popleft() for _ in range(len(self._closed))]
            arguments = (grammar._id, source, token_ids, question.ends, closed)
            seconds = _CALL_SECONDS + len(token_ids) * _REPLAYED_TOKEN_SECONDS
            return self.worker.call("advance", *arguments, seconds=seconds)

        reply: Reply | None = None
        if grammar._num_sent is not None:
            reply = call(None, grammar._token_ids[grammar._num_sent :])
        return reply or call((constraint.digest, constraint.source), grammar._token_ids)

    def _explain(self, death: WorkerDied) -> str:
        return "The output constraint " + {
            "memory": f"needs more than the {format_size(self._room_bytes)} that the plan keeps "
            "for constraints (see structured_outputs_bytes). Simplify it, or raise memory_budget.",
            "time": f"takes more than the limit of {_CALL_SECONDS:g} s to compile or to follow for "
            "one token. Simplify it: long repetitions and long lists of choices cost the most.",
            "stack": "is nested past the limit of its compiler's stack. Flatten it.",
        }.get(death.cause, f"could not be followed: {death}.")


class _Vocabulary:
    """What the worker needs of the engine's tokenizer."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Iterable[int]) -> None:
        self.size = size
        self.eos_token_ids = [each for each in eos_token_ids if each < size]
        self._tokenizer = tokenizer
        self._special = tokenizer.special_ids.union(self.eos_token_ids)
        self._spelling: tuple[bytes, array[int]] | None = None

    def spelling(self) -> tuple[bytes, array[int]]:
        """All tokens' bytes, and the offsets between them."""
        if self._spelling is None:
            data, ends = bytearray(), array("I", [0])
            for each in range(self.size):
                # llguidance keeps a token that begins with 0xFF out of all text.
                data += b"\xff" * (each in self._special) + self._tokenizer.token_bytes(each)
                ends.append(len(data))
            self._spelling = bytes(data), ends
        return self._spelling

    def tokenize(self, text: str) -> list[int] | None:
        """The usual tokens for a text, if they spell exactly that.

        `encode`'s do not if it adds a leading space, normalises, or finds a special token.
        """
        wanted = text.encode()
        for context in ("", "\n"):
            token_ids = self._tokenizer.encode(context + text, add_special_tokens=False)
            start, spelt = len(token_ids), b""
            while start and len(spelt) < len(wanted):
                start -= 1
                spelt = self._tokenizer.token_bytes(token_ids[start]) + spelt
            if spelt == wanted and self._special.isdisjoint(token_ids[start:]):
                return token_ids[start:]
        return None
