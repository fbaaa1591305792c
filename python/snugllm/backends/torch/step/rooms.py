"""The shapes of step that graphs are captured for. The backend and the planner follow this."""

from typing import NamedTuple

from snugllm.backends.interface import BackendSettings
from snugllm.config.compilation import CUDAGraphMode

# The largest sizes the graphs' pool, and a longer step gains less by a graph.
_MIXED_ROWS = (8, 16, 32, 64, 128, 256, 384, 512)


class Room(NamedTuple):
    num_rows: int
    num_sequences: int

    @property
    def is_for_decoding(self) -> bool:
        return self.num_sequences == self.num_rows

    def padding(self, num_tokens: int) -> list[int]:
        """The lengths of the sequences that fill it up."""
        missing = self.num_rows - num_tokens
        return [1] * missing if self.is_for_decoding else [missing] * (missing > 0)

    def holds(self, num_tokens: int, num_sequences: int) -> bool:
        if self.is_for_decoding:
            return num_tokens == num_sequences <= self.num_rows
        is_padded = num_tokens < self.num_rows
        return num_tokens <= self.num_rows and num_sequences + is_padded <= self.num_sequences


def rooms(settings: BackendSettings) -> list[Room]:
    """In the order in which a step tries them."""
    if not (config := settings.compilation):
        return []
    found = [Room(size, size) for size in sorted(config.cudagraph_capture_sizes or ())]
    if config.cudagraph_mode is CUDAGraphMode.FULL_AND_PIECEWISE:
        counts = {min(count, settings.max_num_batched_tokens) for count in _MIXED_ROWS} - {1}
        found += [Room(it, min(it - 1, settings.max_num_seqs + 1)) for it in sorted(counts)]
    return found
