"""Captures the decoder at a few batch sizes, and replays it for decode steps."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from snugllm.backends.interface import BackendSettings, Step
from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.step.arrays import blank_step, decoder_arrays
from snugllm.backends.torch.step.packing import Packing
from snugllm.graph.model import Model


class DecodeGraphs:
    """All graphs read one input buffer and write one output buffer, and share a memory pool.

    Nothing in the pool outlives a replay, so the graphs may run in any order.
    """

    def __init__(
        self,
        model: Model,
        settings: BackendSettings,
        sizes: Sequence[int],
        device: Device,
        decode: Callable[[Mapping[str, Tensor]], Tensor],
    ) -> None:
        self._sizes = sorted(sizes)
        self._replays: dict[int, Callable[[], None]] = {}
        # Largest first: the pool then has blocks big enough for all the others to reuse.
        for size in reversed(self._sizes):
            arrays = decoder_arrays(model, settings, blank_step(model, settings, [1] * size), size)
            packing = Packing(arrays)
            if not self._replays:
                self._words = device.empty((packing.num_words,), torch.int32)
                self._hidden = device.empty(
                    (size, model.hidden_size), getattr(torch, settings.dtype)
                )
            self._fill(packing.upload(arrays, device))
            hidden = self._hidden.narrow(0, 0, size)
            self._replays[size] = device.capture(
                partial(_decode_into, hidden, decode, packing.views(self._words))
            )

    def size_for(self, step: Step) -> int | None:
        """The smallest graph that holds the step, if each of its sequences has one text token."""
        batch = step.batch
        num_tokens = len(batch.token_ids)
        has_media = step.media_rows is not None and len(step.media_rows) > 0
        if has_media or step.drafts or num_tokens != len(batch.query_starts) - 1:
            return None
        num_outputs = len(batch.sample_rows) + (len(step.scoring.rows) if step.scoring else 0)
        index = bisect_left(self._sizes, max(num_tokens, num_outputs))
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, size: int, words: Tensor) -> Tensor:
        """`words` is `decoder_arrays` at this size, packed. The next replay reuses the result."""
        self._fill(words)
        self._replays[size]()
        return self._hidden

    def _fill(self, words: Tensor) -> None:
        self._words.narrow(0, 0, len(words)).copy_(words)


def _decode_into(
    hidden: Tensor, decode: Callable[[Mapping[str, Tensor]], Tensor], inputs: Mapping[str, Tensor]
) -> None:
    hidden.copy_(decode(inputs))
