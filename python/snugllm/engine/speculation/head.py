"""Drafts with the model's own prediction head, in the rows that the scheduler has set aside."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from snugllm._native import Batch
from snugllm.backends.interface import Backend, PlainBatch, Step
from snugllm.engine.speculation.track import Pays, Track

# The head samples in the target's sampler, under ids that no sequence has.
_FIRST_ID = 1 << 62
_FIRST_GUESS, _GUESS_DECAY = 0.85, 0.85


class HeadDrafter:
    """The head needs its drafts' KV slots, so it runs once the step has been scheduled."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def draft(self, tracks: Sequence[Track], most_tokens: int, pays: Pays) -> None:
        for track in tracks:
            track.drafts = [0] * most_tokens
            track.guesses = [_FIRST_GUESS * _GUESS_DECAY**at for at in range(most_tokens)]

    def forget(self, sequence: int) -> None:
        self._backend.remove_sequence(_FIRST_ID + sequence)

    def fill(self, batch: Batch, tracks: Mapping[int, Track]) -> None:
        """Writes the drafts into their rows, and into the tracks."""
        counts = np.diff(batch.query_starts)
        drafting = {each for each, after in pairwise(batch.sample_sequences) if each == after}
        members = np.flatnonzero([each in drafting for each in batch.sequences])
        for track in tracks.values():
            track.drafts = []
        for track in map(tracks.__getitem__, drafting):
            settings = replace(track.settings, output_token_ids=track.output)
            self._backend.add_sequence(_FIRST_ID + track.sequence, settings)
        depth = 0
        while len(members := members[counts[members] > depth + 1]):
            rows = batch.query_starts[members] + depth
            sequences = [batch.sequences[each] for each in members]
            # Its hidden rows pass through the drafts' slots of state, which the step overwrites.
            part = PlainBatch(
                token_ids=batch.token_ids[rows],
                positions=batch.positions[rows],
                rotary_positions=batch.rotary_positions[rows],
                last_visible=batch.last_visible[rows],
                query_starts=np.arange(len(rows) + 1, dtype=np.int32),
                slots=[each[rows] for each in batch.slots],
                block_tables=[each[members] for each in batch.block_tables],
                state_reads=(batch.state_writes if depth else batch.state_reads)[rows],
                state_writes=batch.state_writes[rows + 1],
                sample_rows=np.arange(len(rows), dtype=np.int32),
                sample_sequences=[_FIRST_ID + each for each in sequences],
            )
            sampled = self._backend.submit(Step(part, drafts=True))().token_ids
            batch.token_ids[rows + 1] = np.maximum(sampled, 0)
            for sequence, token_id in zip(sequences, sampled, strict=True):
                tracks[sequence].drafts.append(token_id)
            depth += 1
