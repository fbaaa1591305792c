"""Sequences under a grammar, each of which sits out the steps until its next mask has come."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from snugllm.arrays import Ints

if TYPE_CHECKING:
    from snugllm._native import Batch
    from snugllm.text.grammar import Grammar
    from snugllm.text.replies.preamble import PreambleGrammar

# Most masks come within this, and their sequences then stay in one batch.
_PATIENCE_SECONDS = 0.02


class Constrained:
    def __init__(self) -> None:
        self._grammars: dict[int, Grammar | PreambleGrammar] = {}
        self._waiting: dict[int, Callable[[], None]] = {}
        self._recent: set[int] = set()
        self._answered: queue.SimpleQueue[int] = queue.SimpleQueue()

    def __bool__(self) -> bool:
        return bool(self._grammars)

    def __contains__(self, sequence: int) -> bool:
        return sequence in self._grammars

    def add(self, sequence: int, grammar: Grammar | PreambleGrammar) -> None:
        self._grammars[sequence] = grammar

    def remove(self, sequence: int) -> None:
        if grammar := self._grammars.pop(sequence, None):
            grammar.close()
            self._waiting.pop(sequence, None)
            self._recent.discard(sequence)

    def is_waiting(self, sequence: int) -> bool:
        return sequence in self._waiting

    def ask(self, sequence: int, then: Callable[[], None], ends: bool = False) -> None:
        """`answers` gives `then` back once the grammar is up to date."""
        self._waiting[sequence] = then
        self._recent.add(sequence)
        answered = self._answered
        self._grammars[sequence].ask(lambda: answered.put(sequence), ends)

    def answers(self, is_idle: bool) -> Iterator[Callable[[], None]]:
        """Waits a little for those that were asked last, or for any if nothing else can run."""
        deadline, recent, self._recent = time.monotonic() + _PATIENCE_SECONDS, self._recent, set()
        with contextlib.suppress(queue.Empty):
            for _ in range(len(self._waiting) + self._answered.qsize()):
                seconds = max(0, deadline - time.monotonic()) if recent or is_idle else 0
                sequence, is_idle = self._answered.get(timeout=seconds), False
                recent.discard(sequence)
                if then := self._waiting.pop(sequence, None):
                    yield then

    def masks(self, batch: Batch) -> dict[int, Ints]:
        """By sampled row. That of a draft which the grammar has not passed in time allows none."""
        masks: dict[int, Ints] = {}
        drafted: dict[int, list[int]] = {}
        sequences = batch.sample_sequences if self._grammars else ()
        for row, sequence in enumerate(sequences):
            if not (grammar := self._grammars.get(sequence)):
                continue
            if row and sequences[row - 1] == sequence:
                masks[row] = np.zeros_like(grammar.mask)
                drafted.setdefault(sequence, []).append(row)
            else:
                masks[row] = grammar.mask
        if not drafted:
            return masks
        foreseen: queue.SimpleQueue[dict[int, Ints]] = queue.SimpleQueue()

        def gather(rows: list[int], answer: list[Ints]) -> None:
            foreseen.put(dict(zip(rows, answer, strict=False)))

        for sequence, rows in drafted.items():
            drafts = batch.token_ids[batch.sample_rows[rows]].tolist()
            self._grammars[sequence].foresee(drafts, partial(gather, rows))
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with contextlib.suppress(queue.Empty):
            for _ in drafted:
                masks |= foreseen.get(timeout=max(0, deadline - time.monotonic()))
        return masks
