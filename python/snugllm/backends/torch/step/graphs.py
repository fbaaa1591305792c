"""Captures the decoder for a few shapes of step, and replays it for the steps that fit one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from snugllm.arrays import Array
from snugllm.backends.interface import BackendSettings, Step
from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.step.arrays import blank_step, decoder_arrays
from snugllm.backends.torch.step.packing import Packing
from snugllm.backends.torch.step.rooms import Room
from snugllm.graph.model import Model


class Graphs:
    """All graphs read one input buffer and write one output buffer, and share a memory pool.

    Nothing in the pool outlives a replay, so the graphs may run in any order.
    """

    def __init__(
        self,
        model: Model,
        settings: BackendSettings,
        rooms: Sequence[Room],
        device: Device,
        decode: Callable[[Mapping[str, Tensor]], Tensor],
    ) -> None:
        self._rooms = rooms
        self._replays: dict[Room, Callable[[], None]] = {}

        def fullest(room: Room) -> dict[str, Array]:
            others = min(room.num_sequences, settings.max_num_seqs) - 1
            step = blank_step(model, settings, [1] * others + [room.num_rows - others])
            return decoder_arrays(model, settings, step, room)

        num_words = max(Packing(fullest(room)).num_words for room in rooms)
        self._words = device.empty((num_words,), torch.int32)
        shape = (max(rooms).num_rows, model.hidden_size)
        self._hidden = device.empty(shape, getattr(torch, settings.dtype))
        # Largest first: the pool then has blocks big enough for all the others to reuse.
        for room in sorted(rooms, reverse=True):
            arrays = fullest(room)
            packing = Packing(arrays)
            self._fill(packing.upload(arrays, device))
            hidden = self._hidden.narrow(0, 0, room.num_rows)
            self._replays[room] = device.capture(
                partial(_decode_into, hidden, decode, packing.views(self._words))
            )

    def room_for(self, step: Step) -> Room | None:
        batch = step.batch
        if step.drafts or (step.media_rows is not None and len(step.media_rows) > 0):
            return None
        counts = (len(batch.token_ids), len(batch.query_starts) - 1)
        num_outputs = len(batch.sample_rows) + (len(step.scoring.rows) if step.scoring else 0)
        fitting = (it for it in self._rooms if num_outputs <= it.num_rows and it.holds(*counts))
        return next(fitting, None)

    def replay(self, room: Room, words: Tensor) -> Tensor:
        """`words` is `decoder_arrays` for this room, packed. The next replay reuses the result."""
        self._fill(words)
        self._replays[room]()
        return self._hidden

    def _fill(self, words: Tensor) -> None:
        self._words.narrow(0, 0, len(words)).copy_(words)


def _decode_into(
    hidden: Tensor, decode: Callable[[Mapping[str, Tensor]], Tensor], inputs: Mapping[str, Tensor]
) -> None:
    hidden.copy_(decode(inputs))
