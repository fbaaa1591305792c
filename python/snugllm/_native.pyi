"""The Rust extension. Bad input raises `ValueError` and changes nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from snugllm.arrays import Array, Floats, Ints
from snugllm.backends import interface
from snugllm.backends.cpu.lowering import Lowered
from snugllm.backends.cpu.runner import Runner
from snugllm.backends.interface import SamplerSettings, TokenLogprobs
from snugllm.graph.adapters import Factors
from snugllm.graph.footprint import KVType
from snugllm.graph.model import KVGroup, Model, Rotary
from snugllm.graph.weights import Extent, Slab, WeightFormat

__version__: str

# Scheduling

def blocks_needed(
    group: KVGroup,
    *,
    block_size: int,
    num_tokens: int,
    max_num_batched_tokens: int,
    num_seqs: int = 1,
) -> int:
    """The most blocks of `group` that `num_seqs` sequences of `num_tokens` hold at once."""

@final
class Scheduler:
    """Decides what each step computes, and owns the KV blocks and the prefix cache.

    Call `schedule`, run the batch, then `update`. To overlap steps, call `schedule` once more
    before `update`: at most two batches are in flight, and they must run and be confirmed in
    order. Times are seconds on any monotonic clock. Use it from one thread at a time.
    """

    def __new__(
        cls,
        kv_groups: Sequence[KVGroup],
        num_blocks: Sequence[int],
        *,
        block_size: int,
        max_model_len: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        mixed_prefill_tokens: int | None = None,
        enable_chunked_prefill: bool = True,
        enable_prefix_caching: bool = True,
        max_cached_blocks: Sequence[int] | None = None,
        state_slots: int = 0,
        max_snapshots: int | None = None,
        encoder_cache_rows: int = 0,
        awaits_media: bool = False,
        num_position_axes: int = 1,
        long_after: int | None = None,
    ) -> Scheduler:
        """`max_cached_blocks` bounds, for each group, the blocks that only the prefix cache holds.

        `mixed_prefill_tokens` bounds the prefill in a step that also decodes, if it can be split.
        `state_slots` hold recurrent state, of which the cache alone keeps `max_snapshots` at most.
        `encoder_cache_rows` bounds the rows of all encoder outputs held at once.
        A sequence that grows past `long_after` tokens is computed again, with LongRoPE's rotations.
        """

    def add(
        self,
        sequence: int,
        prompt_token_ids: Ints,
        *,
        max_tokens: int,
        stop_token_ids: Sequence[int] = (),
        priority: int = 0,
        cache_salt: str | None = None,
        score_prompt: bool = False,
        media: Sequence[tuple[bytes, Ints, bool]] = (),
        rotary_positions: Ints | None = None,
        cross_key: bytes | None = None,
    ) -> None:
        """Queues a sequence, or refuses one that could never finish.

        `max_tokens` is cut to what `max_model_len` leaves. Lower priorities go first. For `n > 1`,
        add each child with the same prompt: they share its prefill through the prefix cache.

        `score_prompt` computes every prompt row despite the cache, and reports each just once.

        Each of `media`, in prompt order, is a key that identifies the encoder's output; the rising
        prompt positions that take its rows; and whether each consecutive run of those positions
        attends bidirectionally, and so is never split.

        `rotary_positions` is `[len(prompt), axes]`. Output tokens continue from its maximum.
        `cross_key` identifies the encoder's input, and is needed with a cross-attention group.
        """

    def abort(self, sequence: int) -> bool:
        """Drops a sequence and frees its blocks. False if it is unknown or has finished."""

    def set_paused(self, sequence: int, is_paused: bool) -> bool:
        """Keeps a sequence out of the steps, or lets it back. False if it is unknown or ended."""

    def propose(self, sequence: int, drafts: Sequence[int]) -> None:
        """Guesses its next tokens. Those with room in the next batch are further rows to sample."""

    def steer(self, sequence: int, token_ids: Sequence[int]) -> bool:
        """For a draft model: replaces what it sampled since the last call. False if it cannot."""

    def abort_media(self, key: bytes) -> list[int]:
        """Says that the encoder failed on a media or cross key of the batch just scheduled.

        Drops and returns the sequences that depend on it, and caches none of their tainted blocks.
        The batch still runs, with any finite values in the item's rows, and is confirmed as usual.
        """

    @property
    def awaited_media(self) -> tuple[int, int | None] | None:
        """With `awaits_media`: a sequence that the last step left short of an encoder's output.

        Beside it is an index into its `media`, or None for its cross-attention keys.
        """

    def offer_media(self) -> None:
        """Lets a batch ask for the awaited run. The offer lapses if another is awaited first."""

    def schedule(self) -> Batch | None:
        """The next step. None if nothing is queued, or all of it awaits `update`."""

    def update(
        self, token_ids: Sequence[int], now: float = 0.0
    ) -> list[tuple[int, Literal["stop", "length", "error"]]]:
        """Confirms the oldest batch in flight, given one token for each of its `sample_rows`.

        Returns the sequences that finished, which are then forgotten. -1 ends one with `error`.
        Tokens of sequences that ended after the batch was scheduled are ignored.
        """

    def roll_back(self) -> list[int]:
        """Takes back the batches in flight, and returns the unfinished sequences that were in them.

        Nothing that those batches should have filled is ever used, and all else stays cached. The
        sequences keep their confirmed tokens and are recomputed, unless they are aborted.
        """

    def __contains__(self, sequence: int) -> bool:
        """Whether it has been added, and has not ended."""

    def restart(self) -> None:
        """Forgets the batches in flight, all KV contents and all encoder outputs.

        Sequences keep their confirmed tokens and are recomputed. Call it after an unload.
        """

    def release_idle(self, cutoff: float) -> Released:
        """Gives up the blocks and encoder outputs that nothing has used after `cutoff`.

        While a batch is in flight, reporting them is put off to a later call.
        """

    def reset_prefix_cache(self) -> Released:
        """Makes every later lookup miss, and gives up all that is not in use."""

    @property
    def idle_since(self) -> float | None:
        """The lowest `cutoff` for which `release_idle` finds something, if there is one."""

    @property
    def num_unfinished(self) -> int: ...
    @property
    def num_in_flight(self) -> int: ...
    def stats(self) -> SchedulerStats: ...

@final
class Batch:
    """One step. The fields up to `sample_sequences` are those that a backend reads.

    Before running it: drop `evicted_outputs`, then run `encoder_runs` and `cross_runs`.
    """

    token_ids: Ints
    positions: Ints
    rotary_positions: Ints
    last_visible: Ints
    query_starts: Ints
    slots: list[Ints]
    block_tables: list[Ints]
    state_reads: Ints
    state_writes: Ints
    sample_rows: Ints
    sample_sequences: list[int]
    sequences: list[int]
    """In the order of `query_starts` and of the block tables' rows."""
    admitted: list[tuple[int, int]]
    """Sequences that run for the first time, each with its number of cached prompt tokens."""
    preempted: list[int]
    score_rows: Ints
    """The prompt rows to score, and in `score_targets` the token that follows each."""
    score_targets: Ints
    score_runs: list[tuple[int, int, int]]
    """Splits `score_rows`: a sequence, the prompt position of its first target, and a count."""
    evicted_outputs: list[int]
    encoder_runs: list[tuple[int, int, int]]
    """An output id, a sequence and an index into its `media`: encode it, and keep it by that id."""
    media_rows: Ints
    """The rows that take encoder outputs: those of `media_slices`, joined in order."""
    media_slices: list[tuple[int, int, int]]
    """An output id, and the start and stop of its rows."""
    cross_runs: list[tuple[int, Ints]]
    """A sequence whose encoder must write its cross-attention keys now, and their slots."""

@final
class Released:
    blocks: list[Ints]
    """For each KV group, in rising order: blocks whose pages can go back to the OS."""
    state_slots: Ints
    evicted_outputs: list[int]

@final
class SchedulerStats:
    num_running: int
    num_waiting: int
    used_blocks: list[int]
    """For each KV group: held by sequences."""
    cached_blocks: list[int]
    """Held only by the prefix cache."""
    resident_blocks: list[int]
    """Written and not released since: used, cached or free."""
    kv_cache_usage: float
    """The used share of the fullest group, or of the state slots, from 0 to 1."""
    encoder_cache_rows: int
    num_preemptions: int
    """This and the rest count from the start."""
    prompt_tokens: int
    generation_tokens: int
    prefix_cache_queries: int
    """In tokens, as are the hits."""
    prefix_cache_hits: int

# The ledger

@final
class Ledger:
    """Named pools of bytes, which the claims on them never pass. Safe from any thread."""

    def __new__(cls, capacities: dict[str, int]) -> Ledger: ...
    def claim(self, pool: str) -> Claim:
        """An empty claim. What it holds goes back when it is dropped."""
    def usage(self) -> dict[str, PoolUsage]: ...

@final
class Claim:
    held_bytes: int
    def grow(self, num_bytes: int, headroom_bytes: int = 0) -> Shortage | None:
        """Takes more, if that leaves `headroom_bytes` of the pool free. Otherwise says why not."""
    def shrink(self, num_bytes: int) -> None: ...
    def release(self) -> None: ...

@final
class Shortage:
    needed_bytes: int
    limit_bytes: int
    is_passing: bool
    """Whether the claim would fit once others have been given back."""

@final
class PoolUsage:
    capacity_bytes: int
    used_bytes: int
    peak_bytes: int

# Preprocessed media

def media_key(*parts: bytes | NDArray[np.uint8]) -> bytes:
    """The 32-byte BLAKE3 hash of the parts and their lengths. Arrays must be C-contiguous."""

@final
class MediaCache:
    """An LRU by bytes that never passes its capacity. Safe to use from several threads.

    An entry is a payload and a small header. The payload comes back as a flat, read-only view of
    Rust's memory, which pins the entry for as long as it, or any view of it, lives.
    """

    def __new__(cls, capacity_bytes: int) -> MediaCache: ...
    def get(self, key: bytes) -> tuple[NDArray[np.uint8], bytes] | None:
        """The payload and the header. Counts as a hit or a miss."""

    def reserve(self, num_bytes: int, header: bytes = b"") -> NDArray[np.uint8] | None:
        """Makes room for a payload, to be filled in place. The room is held until the array dies.

        None, with nothing evicted, if it cannot fit.
        """

    def commit(self, key: bytes, payload: NDArray[np.uint8]) -> None:
        """Makes an entry of the very array that `reserve` gave, which becomes a read-only view."""

    def __contains__(self, key: bytes) -> bool: ...
    def shrink(self, num_bytes: int) -> None:
        """Evicts until at most `num_bytes` are held, or only pinned entries are left."""

    def clear(self) -> None:
        """Forgets every entry. A pinned one counts as held until its last view dies."""

    def stats(self) -> MediaCacheStats: ...

@final
class MediaCacheStats:
    hits: int
    misses: int
    evictions: int
    num_entries: int
    used_bytes: int
    """With each entry's bookkeeping."""
    capacity_bytes: int

# Sampling

@final
class Sampler:
    """Draws tokens from C-contiguous `[rows, vocab]` logits, which it leaves unchanged.

    Given an executor, it spreads the rows over that one's threads. Equal logits rank by token id.
    """

    def __new__(cls, vocab_size: int) -> Sampler: ...
    def add(self, sequence: int, settings: SamplerSettings) -> None: ...
    def remove(self, sequence: int) -> None:
        """An unknown sequence is ignored."""

    def sample(
        self,
        logits: Floats,
        sequences: Sequence[int],
        token_masks: Mapping[int, Ints],
        executor: Executor | None = None,
    ) -> tuple[list[int], dict[int, TokenLogprobs]]:
        """A token for each row, which joins its sequence's history, and logprobs by row.

        The token is -1 where masks left none, or the logits hold NaN or positive infinity.
        """

    def score(
        self, logits: Floats, targets: Ints, num_logprobs: Ints, executor: Executor | None = None
    ) -> list[TokenLogprobs]:
        """The logprobs of a known next token for each row."""

    def trim(self) -> None:
        """Gives back the working space until it is next needed."""

# The CPU executor

def crc32(data: NDArray[np.uint8], so_far: int) -> int:
    """The same as `zlib.crc32`."""

def instruction_sets() -> list[str]:
    """Those that this CPU can run, the best first."""

def read_bandwidth(num_threads: int, probe_bytes: int) -> float:
    """The most bytes a second that so many threads read from RAM."""

def fma_rate(num_threads: int) -> float:
    """Their float32 operations a second, in registers."""

@final
class Executor:
    """Owns a model's packed weights, KV cache, arena and threads. Dropping it frees them all."""

    def __new__(
        cls,
        kv_groups: Sequence[KVGroup],
        num_blocks: Sequence[int],
        *,
        kv_type: KVType,
        block_size: int,
        matrix_bytes: int,
        instruction_set: str,
        num_threads: int,
        cores: Sequence[int],
        spin: bool,
    ) -> Executor: ...
    @property
    def pinning_refused(self) -> bool: ...
    def attach(
        self,
        paths: Sequence[Path],
        extents: Sequence[tuple[Extent, bool]],
        pool_bytes: int,
        stay_shared: bool,
    ) -> None:
        """Each extent comes with whether it is paged. The others are checked now."""
    def lend_idle_memory(self, arena_bytes: int, most_spare_bytes: int) -> None:
        """Lets paged weights use unwritten KV blocks and state slots, and the arena's idle room."""
    def pager(self) -> Pager | None: ...
    def traffic(self) -> tuple[int, int, int, int]:
        """Paged experts asked for, found in a slot, and foreseen; and the bytes read."""
    def panels(self, matrix: int) -> Panels: ...
    def add_matrix(
        self,
        form: WeightFormat,
        shape: Sequence[int],
        order: Ints | None,
        stored: tuple[int, int] | None = None,
    ) -> int:
        """With `stored`, it is already at that byte of that extent."""
    def write_rows(self, matrix: int, slab: Slab) -> None: ...
    def add_vector(self, values: Floats) -> int: ...
    def load_adapter(
        self,
        slot: int,
        factors: Iterable[Factors],
        num_sites: int,
        num_bytes: int,
        element_bytes: int,
    ) -> None:
        """Empties the slot first, and leaves it empty if `factors` raises."""
    def add_program(self, program: Lowered) -> int:
        """Here and in `run`, one op's fault is a `ValueError` of the reason and the op's number."""
    def run(
        self,
        program: int,
        row_counts: Sequence[int],
        floats: Sequence[Floats],
        indices: Sequence[Ints],
        batch: interface.Batch | None,
        out: Floats,
        exchange: Callable[[int, Floats], Floats] | None,
        observe: Callable[[int, float, Floats], None] | None,
    ) -> None:
        """`exchange` performs a collective op. `observe` gets each op's seconds and result."""
    def release_blocks(self, group: int, blocks: Ints) -> None: ...
    def reserve_states(self, num_slots: int, slot_floats: int) -> None: ...
    def release_states(self, slots: Ints) -> None: ...
    def rest(self) -> None: ...
    def trim(self) -> None: ...
    def usage(self) -> tuple[int, int, int]:
        """The committed bytes of the weights, the KV cache and the arena."""

Stepped: TypeAlias = tuple[
    int,
    list[tuple[int, int]],
    list[int],
    list[int],
    dict[int, TokenLogprobs],
    list[tuple[int, str]],
]
"""A batch's number of tokens, `admitted` and `sample_sequences`; its samples; who finished."""

@final
class Stepper:
    """Runs a model's steps. An op's fault also carries the number of its program."""

    def __new__(
        cls,
        model: Model,
        executor: Executor,
        sampler: Sampler | None,
        decoder: Runner,
        head: Runner,
        logits_rows: int,
    ) -> Stepper: ...
    def step(
        self, scheduler: Scheduler, adapter_slots: dict[int, int], now: float
    ) -> Stepped | Batch | None:
        """Schedules, runs and updates. None if idle. A batch that fails stays in flight.

        A batch with media or rows to score comes back unrun, for the caller to complete.
        """
    def run(
        self, step: interface.Step
    ) -> tuple[list[int], dict[int, TokenLogprobs], list[TokenLogprobs]]:
        """The middle stage alone. Gives the fields of a `StepResult`."""
    logits_bytes: int
    def trim(self) -> None: ...

def decoder_inputs(model: Model, step: interface.Step) -> dict[str, Array]:
    """What the decoder declares, by name. Its output rows are the sampled, then the scored."""

def rotary_table(rotary: Rotary, positions: Ints) -> Floats:
    """Cosines then sines, for `[rows]` or `[rows, axes]` positions."""

def weight_codings() -> list[tuple[str, int, bool, int, int]]:
    """The table of weight formats: each kind's name, then the fields of its `Coding`."""

class StoreError(OSError):
    """Packed weights could not be read, or fail their checksum."""

@final
class Pager:
    def borrow_spare(self, num_bytes: int) -> None:
        """Keeps its further slots to so many bytes, from any thread and even during a step."""

@final
class Panels:
    def read(self, start: int, most_bytes: int) -> bytes: ...

def pack_panels(form: WeightFormat, shape: Sequence[int], slab: Slab) -> bytes: ...
def unpack_panels(form: WeightFormat, shape: Sequence[int], panels: Array) -> list[Array]:
    """The bytes of each array of `Slab.packed`, in order, padded to 16 rows of 32 inputs."""

def multiplier_bytes(form: WeightFormat) -> int:
    """What one row's multipliers take in each group."""

def matrix_bytes(form: WeightFormat, shape: Sequence[int]) -> int:
    """What an `Executor` takes for a matrix, with its column order if it has one."""

@final
class Quantizer:
    """Quantizes float weights on threads of its own, with the GIL released."""

    def __new__(cls, num_threads: int) -> Quantizer: ...
    def quantize(
        self,
        data: Array,
        dtype: str,
        width: int,
        kind: str,
        *,
        group_size: int = 0,
        importance: Floats | None = None,
        peak: float | None = None,
    ) -> tuple[Array, Floats, Floats]:
        """Flat codes, scales and (for int4) zeros, from the bytes of rows of `width` floats."""
