"""The host's half of sampling: each sequence's history, turned into arrays for one step.

The device keeps nothing for a sequence, so idle ones cost it no memory. Under overlap the host
has not seen a sequence's newest token. The arrays then name that token by its index among the
samples of the step before, and the device looks it up.
"""

import hashlib
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from snugllm.arrays import Array, Ints
from snugllm.backends.interface import SamplerSettings

RANDOM_BITS = 31
SEEN = 0.5
"""A token's tally is this, if it is in the prompt or the output, plus its count in the output."""


class History:
    def __init__(self, settings: SamplerSettings, vocab_size: int) -> None:
        self.settings = settings
        self.num_outputs = 0
        """Read or not."""
        self.unread: int | None = None
        """The index of the newest token among its step's samples, until that step is read."""
        self._num_read = 0
        self._recent: deque[int] = deque(maxlen=max(map(len, settings.bad_words), default=0))
        self.penalties = (
            settings.repetition_penalty,
            settings.frequency_penalty,
            settings.presence_penalty,
        )
        self.penalised = self.penalties != (1, 0, 0)
        prompt = settings.prompt_token_ids[: None if settings.repetition_penalty != 1 else 0]
        # A prompt may hold placeholders that have no logit.
        self.seen: Array = np.unique(prompt[(prompt >= 0) & (prompt < vocab_size)])
        self.tallies: Array = np.full(len(self.seen), SEEN, np.float32)
        self.biased = np.fromiter(settings.logit_bias.keys(), np.int32)
        self.biases = np.fromiter(settings.logit_bias.values(), np.float32)
        self.stop_ids = [token for token in settings.stop_token_ids if 0 <= token < vocab_size]
        self.mask: Ints | None = None
        if settings.allowed_token_ids is not None:
            allowed = np.zeros(32 * _num_words(vocab_size), bool)
            allowed[list(settings.allowed_token_ids)] = True
            self.mask = np.packbits(allowed, bitorder="little").view("<i4")
        named = (*settings.logit_bias, *(token for word in settings.bad_words for token in word))
        if not all(0 <= token < vocab_size for token in named):
            # On a GPU an index out of range would end the process's CUDA context.
            raise ValueError(f"a token id lies outside the vocabulary of {vocab_size}")
        for token in settings.output_token_ids:
            self.expect(0)
            self.append(token)

    def expect(self, index: int) -> None:
        self.num_outputs += 1
        self.unread = index

    def append(self, token: int) -> None:
        """Takes the oldest token that is expected."""
        self._num_read += 1
        if self._num_read == self.num_outputs:
            self.unread = None
        if token < 0:
            return
        self._recent.append(token)
        if self.penalised:
            at = int(np.searchsorted(self.seen, token))
            if at == len(self.seen) or self.seen[at] != token:
                self.seen = np.insert(self.seen, at, token)
                self.tallies = np.insert(self.tallies, at, SEEN)
            self.tallies[at] += 1

    def random(self) -> int:
        key = self.settings.seed.to_bytes(8, "little") + self.num_outputs.to_bytes(8, "little")
        digest = hashlib.blake2b(key, digest_size=4).digest()
        return int.from_bytes(digest, "little") >> (32 - RANDOM_BITS)

    def bans(self) -> tuple[list[int], list[tuple[int, int]]]:
        """The tokens that may not come next, and pairs of an unread token and one that it bans."""
        certain = list(self.stop_ids) if self.num_outputs < self.settings.min_tokens else []
        conditional = []
        recent = list(self._recent)
        for *prefix, last in filter(None, self.settings.bad_words):
            trigger = prefix.pop() if prefix and self.unread is not None else None
            if prefix and recent[-len(prefix) :] != prefix:
                continue
            if trigger is None:
                certain.append(last)
            else:
                conditional.append((trigger, last))
        return certain, conditional


def sampling_arrays(
    histories: Sequence[History], token_masks: Mapping[int, Ints], vocab_size: int
) -> dict[str, Array]:
    """What `sampler.sample` needs for these rows. A stage that no row needs has no arrays.

    A "place" is `row * vocab_size + token`.
    """
    return {
        **_mask_arrays(histories, token_masks, vocab_size),
        **_bias_arrays(histories, vocab_size),
        **_penalty_arrays(histories, vocab_size),
        **_pool_arrays(histories, vocab_size),
        **_draw_arrays(histories, vocab_size),
    }


def _num_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def _mask_arrays(
    histories: Sequence[History], token_masks: Mapping[int, Ints], vocab_size: int
) -> dict[str, Array]:
    rows = [
        row for row, each in enumerate(histories) if each.mask is not None or row in token_masks
    ]
    if not rows:
        return {}
    masks = np.full((len(rows), _num_words(vocab_size)), -1, np.int32)
    for mask, row in zip(masks, rows, strict=True):
        for given in (histories[row].mask, token_masks.get(row)):
            if given is not None:
                # A tokenizer's mask may end before the model's vocabulary does.
                mask[: len(given)] &= given[: len(mask)].view(np.int32)
                mask[len(given) :] = 0
    return {"mask_rows": np.array(rows), "masks": masks}


def _bias_arrays(histories: Sequence[History], vocab_size: int) -> dict[str, Array]:
    places: list[Array] = []
    biases: list[Array] = []
    bans = []
    for row, history in enumerate(histories):
        base = row * vocab_size
        certain, conditional = history.bans()
        if certain:
            places.append(base + np.array(certain))
            biases.append(np.full(len(certain), -np.inf))
        if len(history.biased):
            places.append(base + history.biased)
            biases.append(history.biases)
        bans += [(history.unread, trigger, base + token) for trigger, token in conditional]
    arrays = {"bans": np.array(bans).T} if bans else {}
    if places:
        arrays.update(bias_places=np.concatenate(places), biases=np.concatenate(biases))
    return arrays


def _penalty_arrays(histories: Sequence[History], vocab_size: int) -> dict[str, Array]:
    penalised = [(row * vocab_size, each) for row, each in enumerate(histories) if each.penalised]
    if not penalised:
        return {}
    arrays = {
        "penalties": np.array([each.penalties for each in histories], np.float32).T,
        "tally_places": np.concatenate([base + each.seen for base, each in penalised]),
        "tallies": np.concatenate([each.tallies for _, each in penalised]),
    }
    if unread := [(each.unread, base) for base, each in penalised if each.unread is not None]:
        arrays["unread"] = np.array(unread).T
    return arrays


def _pool_arrays(histories: Sequence[History], vocab_size: int) -> dict[str, Array]:
    starts = [each.settings.pooled_from for each in histories]
    if all(each is None for each in starts):
        return {}
    return {"pool_starts": np.array([vocab_size if each is None else each for each in starts])}


def _draw_arrays(histories: Sequence[History], vocab_size: int) -> dict[str, Array]:
    settings = [history.settings for history in histories]
    if not any(each.temperature for each in settings):
        return {}
    shaping = [(each.temperature, each.min_p, each.top_p) for each in settings]
    top_k = [each.top_k if 0 < each.top_k < vocab_size else 0 for each in settings]
    return {
        "shaping": np.array(shaping, np.float32).T,
        "top_k": np.array(top_k),
        "random": np.array([history.random() for history in histories]),
    }
