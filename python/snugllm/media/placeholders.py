"""Replaces a prompt's placeholders with the tokens of its items, and finds where those landed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from snugllm.arrays import Ints
from snugllm.config.multimodal import Modality
from snugllm.media.errors import MediaError
from snugllm.media.processors.interface import Layout, Processor

if TYPE_CHECKING:
    from snugllm.text.tokenizer import Tokenizer

Layouts = Mapping[Modality, Sequence[Layout]]
Order = list[tuple[Modality, int]]
"""The items, as they appear in the prompt."""


class TooLong(Exception):
    """The prompt is sure to pass the context, and was not tokenized to its end."""


class Expander:
    def __init__(self, processor: Processor, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._processor = processor
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len

    def expand(
        self, prompt: str | Sequence[int], layouts: Layouts, add_special_tokens: bool
    ) -> tuple[Ints, Order, Ints]:
        """The token ids, the order of the items, and the positions that take their embeddings."""
        order = [(modality, i) for modality, each in layouts.items() for i in range(len(each))]
        if not self._processor.placeholders:
            flat = [layouts[modality][index] for modality, index in order]
            ids = self._processor.build_prompt(prompt, flat, self._encode)
        elif isinstance(prompt, str):
            ids, order = self._expand_text(prompt, layouts, add_special_tokens)
        else:
            ids, order = self._expand_ids(list(prompt), layouts)
        token_ids = np.asarray(ids, np.int32)
        positions = np.flatnonzero(np.isin(token_ids, list(self._embedding_ids(layouts))))
        expected = _num_embeddings(layouts)
        if len(positions) != expected:
            tokens = {self._processor.embedding_tokens[modality] for modality in layouts}
            raise MediaError(
                f"The prompt has {len(positions):,} tokens {' or '.join(sorted(tokens))} once "
                f"expanded, and its media fill {expected:,}. Remove that token from the text.",
                "prompt",
            )
        return token_ids, order, positions.astype(np.int32)

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        ids = self._tokenizer.encode_within(text, self._max_model_len, add_special_tokens)
        if ids is None:
            raise TooLong
        return list(ids)

    def _embedding_ids(self, layouts: Layouts) -> dict[int, Modality]:
        tokens = self._processor.embedding_tokens
        found = {self._tokenizer.token_to_id(tokens[m]): m for m in layouts if m in tokens}
        return {token_id: m for token_id, m in found.items() if token_id is not None}

    def _placeholders(self, layouts: Layouts) -> dict[str, Modality]:
        """One that is ordinary text, such as `<video>`, is one only where there are such items."""
        return {
            text: modality
            for modality, text in self._processor.placeholders.items()
            if modality in layouts or self._tokenizer.token_to_id(text) is not None
        }

    def _expand_text(
        self, prompt: str, layouts: Layouts, add_special_tokens: bool
    ) -> tuple[list[int], Order]:
        placeholders = self._placeholders(layouts)
        parts = re.split(f"({'|'.join(map(re.escape, placeholders))})", prompt)
        order = self._match([placeholders[each] for each in parts[1::2]], layouts)
        parts[1::2] = [layouts[modality][index].text for modality, index in order]
        return self._encode("".join(parts), add_special_tokens), order

    def _expand_ids(self, ids: list[int], layouts: Layouts) -> tuple[list[int], Order]:
        embedding = self._embedding_ids(layouts)
        found = [embedding[each] for each in ids if each in embedding]
        num_items = sum(map(len, layouts.values()))
        if len(found) == _num_embeddings(layouts) > num_items:
            return ids, self._order_of_expanded(found, layouts)
        if not all(0 <= each < len(self._tokenizer) for each in ids):
            raise MediaError("A token id of the prompt is outside the vocabulary.", "prompt")
        # Through the text where that keeps the caller's ids, since an item's own text may merge
        # with its neighbours, and some placeholders are no single token.
        text = self._tokenizer.decode(ids, skip_special_tokens=False)
        single = {self._tokenizer.token_to_id(t): m for t, m in self._placeholders(layouts).items()}
        if None in single or self._encode(text) == ids:
            return self._expand_text(text, layouts, False)
        order = self._match([single[each] for each in ids if each in single], layouts)
        texts = (layouts[modality][index].text for modality, index in order)
        runs = (self._encode(next(texts)) if each in single else [each] for each in ids)
        return [each for run in runs for each in run], order

    def _order_of_expanded(self, found: list[Modality], layouts: Layouts) -> Order:
        """For ids that another processor expanded. `found` has an entry for each embedding."""
        seen: list[Modality] = []
        start = 0
        while start < len(found):
            modality, index = found[start], seen.count(found[start])
            seen.append(modality)
            if index >= len(layouts[modality]):
                break
            start += layouts[modality][index].num_embeddings
        return self._match(seen, layouts)

    def _match(self, found: Sequence[Modality], layouts: Layouts) -> Order:
        counts = Counter(found)
        for modality, placeholder in self._processor.placeholders.items():
            num_items = len(layouts.get(modality, ()))
            if counts[modality] != num_items:
                written = self._processor.chat_placeholders.get(modality, placeholder).strip()
                raise MediaError(
                    f"The prompt has {counts[modality]} {modality} placeholder(s) and "
                    f"{num_items} {modality} item(s). Write {written} once for each item.",
                    "prompt",
                )
        indices = {modality: iter(range(count)) for modality, count in counts.items()}
        return [(modality, next(indices[modality])) for modality in found]


def rotary_positions(
    num_tokens: int, items: Sequence[tuple[Layout, Ints]], num_axes: int
) -> Ints | None:
    """For models whose media take fewer positions than tokens, on several axes."""
    if all(layout.positions is None for layout, _ in items):
        return None
    result = np.empty((num_tokens, num_axes), np.int32)
    done = following = 0
    for positions, where in (span for item in items for span in _spans(*item)):
        start = int(where[0])
        result[done:start] = np.arange(following, following + start - done)[:, None]
        done, following = start + len(where), following + start - done
        if where[-1] != done - 1:
            raise MediaError("The tokens of one item must follow each other.", "prompt")
        result[start:done] = positions + following
        following += int(positions.max()) + 1
    result[done:] = np.arange(following, following + num_tokens - done)[:, None]
    return result


def _spans(layout: Layout, where: Ints) -> list[tuple[Ints, Ints]]:
    """An item with fewer positions than tokens repeats them, and may have text in between."""
    assert layout.positions is not None
    return [(layout.positions, each) for each in where.reshape(-1, len(layout.positions))]


def _num_embeddings(layouts: Layouts) -> int:
    return sum(layout.num_embeddings for each in layouts.values() for layout in each)
