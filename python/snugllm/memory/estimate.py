"""The sizes that a plan chooses, and what they cost one rank."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    logits_rows: int
    max_queued_bytes: int
    num_blocks: tuple[int, ...] = ()
    mm_processor_cache_bytes: int = 0
    state_slots: int = 0


@dataclass(frozen=True)
class Estimate:
    """One rank's worst case on its device. The entries add up to the peak."""

    runtime_bytes: int
    weights_bytes: int
    kv_cache_bytes: int
    activation_bytes: int
    logits_bytes: int
    media_bytes: int
    graph_bytes: int
    request_bytes: int
    """Sequences in the engine, the bookkeeping of their blocks, and the server's queue."""
    loading_bytes: int
    """What starting up takes beyond the rest, which is not yet in use by then."""
    host_bytes: int = 0
    """RAM beside a GPU. It is no part of the peak."""

    @property
    def peak_bytes(self) -> int:
        return sum(vars(self).values()) - self.host_bytes
