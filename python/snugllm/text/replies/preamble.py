"""Lets a reply reason first, within a budget, and then follow any one of several grammars."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from snugllm.arrays import Ints
from snugllm.text.replies.reasoning import ReasoningFormat, Start

if TYPE_CHECKING:
    from snugllm.text.grammar import Constraint, Foreseen, Grammar
    from snugllm.text.tokenizer import Tokenizer

_Way = tuple[tuple[int, ...], int]
"""Tokens that must come first, and the index of the grammar that follows them."""

_REASONING = -1


class _Anything:
    """Stands in for a `Constraint` that allows any answer, and for its `Grammar`."""

    source = b""
    is_json = finished = False
    error: str | None = None

    def __init__(self, mask: Ints) -> None:
        self.mask = mask

    def fork(self) -> _Anything:
        return self

    def accept(self, token_id: int) -> None:
        pass

    def ask(self, answered: Callable[[], object], ends: bool = False) -> None:
        answered()

    def foresee(self, drafts: list[int], answered: Foreseen) -> None:
        answered([self.mask] * len(drafts))

    def close(self) -> None:
        pass


class Preamble:
    """Stands in for a `Constraint`. Its own constraints see only the tokens of the answer."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: Sequence[int],
        form: ReasoningFormat | None,
        start: Start,
        answers: Sequence[tuple[str, Constraint | None]],
        budget: int | None = None,
    ) -> None:
        """Each of `answers` is a header that the model must write, and what holds after it.

        After `budget` tokens of reasoning, the model must write the closer.
        """
        self.tokenizer, self.budget = tokenizer, budget
        self._num_words = -(-vocab_size // 32)
        anything = _Anything(~self.mask_of(()))
        self.constraints = [constraint or anything for _, constraint in answers]
        # To end within the reasoning would be to end with no answer.
        self.free_mask = ~self.mask_of(eos_token_ids)
        direct = [(self._tokens(header), index) for index, (header, _) in enumerate(answers)]
        self.first_ways: list[_Way] = direct
        if form is None or start is Start.IN_ANSWER:
            return
        self.closer = form.closer.encode()
        self.last_of_closer = self._tokens(form.closer[-1])
        line, lines = self._tokens("\n"), self._tokens("\n\n")
        gaps = (
            [self._tokens(form.next_message)] if form.next_message else [(), line, line * 2, lines]
        )
        self.later_ways = [(gap + way, index) for gap in gaps for way, index in direct]
        closer = self._tokens(form.closer)
        self.closing_ways = [(closer + way, index) for way, index in self.later_ways]
        if start is Start.IN_REASONING:
            self.first_ways = [((), _REASONING)]
        else:
            self.first_ways = [*direct, (self._tokens(form.opener), _REASONING)]

    @property
    def source(self) -> bytes:
        return b"".join(constraint.source for constraint in self.constraints)

    def fork(self) -> PreambleGrammar:
        return PreambleGrammar(self)

    def mask_of(self, token_ids: Sequence[int]) -> Ints:
        mask = np.zeros(self._num_words, np.uint32)
        for token_id in token_ids:
            mask[token_id // 32] |= 1 << token_id % 32
        return mask.view(np.int32)

    def _tokens(self, text: str) -> tuple[int, ...]:
        """Without the space that some tokenizers put before a text."""
        if (token_id := self.tokenizer.token_to_id(text)) is not None:
            return (token_id,)
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return tuple(tokens[bool(tokens) and self.tokenizer.token_bytes(tokens[0]) == b" " :])


class PreambleGrammar:
    """Stands in for a `Grammar`: one sequence's ways that are still open."""

    def __init__(self, preamble: Preamble) -> None:
        self.mask = preamble.free_mask
        self.finished = False
        self.error: str | None = None
        self._preamble = preamble
        self._grammars: list[Grammar | _Anything] = [each.fork() for each in preamble.constraints]
        self._ways = preamble.first_ways
        self._advanced: set[int] = set()
        self._tail = b""
        self._num_thought = 0
        self._is_new = True

    @property
    def is_json(self) -> bool:
        return any(self._grammars[index].is_json for index in self._begun)

    def accept(self, token_id: int) -> None:
        preamble = self._preamble
        if self._is_reasoning:
            self._num_thought += 1
            text = self._tail + preamble.tokenizer.token_bytes(token_id)
            self._tail = text[-len(preamble.closer) :]
            if preamble.closer in text:
                self._ways = preamble.later_ways
            return
        word, bit = divmod(token_id, 32)
        moved = [(tokens[1:], index) for tokens, index in self._ways if tokens[:1] == (token_id,)]
        begun = [index for index in self._begun if int(self._grammars[index].mask[word]) >> bit & 1]
        # A token that only starts a mark may start an answer too. One that completes it decides.
        if any(not tokens for tokens, _ in moved):
            begun = []
            for index in self._advanced:
                self._grammars[index].close()
                self._grammars[index] = preamble.constraints[index].fork()
            self._advanced.clear()
        elif not moved:
            begun = begun or self._begun
        self._ways = [*dict.fromkeys(moved), *(((), index) for index in begun)]
        self._advanced.update(begun)
        for index in begun:
            self._grammars[index].accept(token_id)

    def ask(self, answered: Callable[[], object], ends: bool = False) -> None:
        """The first question goes to every grammar, so that a faulty one fails at once."""
        asked = self._grammars if self._is_new else [self._grammars[i] for i in self._begun]
        answers = itertools.count(1)

        def gather() -> None:
            if next(answers) >= len(asked):
                self._conclude()
                answered()

        for grammar in asked:
            grammar.ask(gather, ends)
        if not asked:
            gather()

    def foresee(self, drafts: list[int], answered: Foreseen) -> None:
        """It sees as far as the reasoning runs freely, or along the only way that is left."""
        if self._is_reasoning:
            answered([self._preamble.free_mask] * self._num_free(drafts))
        elif len(self._ways) == 1 and self._begun:
            self._grammars[self._begun[0]].foresee(drafts, answered)
        else:
            answered([])

    def close(self) -> None:
        for grammar in self._grammars:
            grammar.close()

    def _conclude(self) -> None:
        preamble, grammars = self._preamble, self._grammars
        errors = [each.error for each in grammars if each.error is not None]
        sound = [(tokens, i) for tokens, i in self._ways if i < 0 or grammars[i].error is None]
        if errors and (self._is_new or not sound):
            self.error = errors[0]
            return
        self._ways, self._is_new = sound, False
        if self._is_reasoning and self._num_thought == preamble.budget:
            self._ways = preamble.closing_ways
        if self._is_reasoning:
            # Only the closer's own last character may end it, and not a token that runs on.
            is_ending = self._tail.endswith(preamble.closer[:-1])
            self.mask = (
                preamble.mask_of(preamble.last_of_closer) if is_ending else preamble.free_mask
            )
            return
        self.finished = any(grammars[index].finished for index in self._begun)
        self.mask = preamble.mask_of([tokens[0] for tokens, _ in self._ways if tokens])
        for index in () if self.finished else self._begun:
            self.mask |= grammars[index].mask

    def _num_free(self, drafts: list[int]) -> int:
        """How many drafts leave the reasoning short of its closer and of its budget."""
        preamble, text = self._preamble, self._tail
        for count, draft in enumerate(drafts):
            text += preamble.tokenizer.token_bytes(draft)
            if preamble.closer[:-1] in text or self._num_thought + count + 1 == preamble.budget:
                return count
        return len(drafts)

    @property
    def _is_reasoning(self) -> bool:
        return self._ways == [((), _REASONING)]

    @property
    def _begun(self) -> list[int]:
        return [index for tokens, index in self._ways if not tokens and index != _REASONING]
