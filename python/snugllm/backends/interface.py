"""What the engine asks of a backend, whether native, torch, or a group of ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Literal, Protocol

from snugllm.arrays import Array, Floats, Ints
from snugllm.graph.extents import Paging
from snugllm.graph.footprint import KVType
from snugllm.graph.weights import FloatType, HeldPanels, WeightFormat, WeightReader
from snugllm.record import record

if TYPE_CHECKING:
    from snugllm.config import CompilationConfig
    from snugllm.graph.adapters import AdapterSource


@record
class BackendSettings:
    """The sizes that the memory plan settled on, for one rank."""

    backend: Literal["native", "torch"]
    device: str
    """`cpu`, `cuda` or `cuda:<index>`."""
    dtype: FloatType
    kv_type: KVType
    block_size: int
    num_blocks: tuple[int, ...]
    """For each KV group."""
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    logits_rows: int
    """Logits are computed for at most this many rows at a time."""
    num_threads: int
    cores: tuple[int, ...] | None = None
    """One core to pin each thread to. None leaves placement to the OS."""
    spin: bool = True
    """False where ranks share cores, so that an idle thread yields at once."""
    compilation: CompilationConfig | None = None
    """With its mode and capture sizes resolved. None is eager."""
    offload_bytes: int = 0
    state_slots: int = 0
    paging: Paging | None = None


class Batch(Protocol):
    """One step's flat arrays, from the scheduler. T counts tokens and S sequences."""

    @property
    def token_ids(self) -> Ints:
        """`[T]`. Under overlap, `-1 - k` stands for sample `k` of the step before."""

    @property
    def positions(self) -> Ints:
        """`[T]`: each token's index in its sequence, and so in the KV cache."""

    @property
    def rotary_positions(self) -> Ints:
        """`[T]`, or `[T, axes]` in a model with several position axes."""

    @property
    def last_visible(self) -> Ints:
        """`[T]`: the position itself, or the last of the bidirectional span that holds it."""

    @property
    def query_starts(self) -> Ints:
        """`[S + 1]`: where each sequence's tokens start."""

    @property
    def slots(self) -> Sequence[Ints]:
        """`[T]` for each KV group; empty for a cross-attention group."""

    @property
    def block_tables(self) -> Sequence[Ints]:
        """`[S, widest]` for each KV group. -1 pads, and marks blocks that left the window."""

    @property
    def state_reads(self) -> Ints:
        """`[T]` with recurrent state. A sequence's first row has its slot, or -2 for zeros."""

    @property
    def state_writes(self) -> Ints:
        """`[T]` likewise: the slot that takes the state after a row. In both, -1 is none."""

    @property
    def sample_rows(self) -> Ints:
        """The rows from which a token is sampled."""

    @property
    def sample_sequences(self) -> Sequence[int]:
        """The sequence that each of `sample_rows` belongs to. A repeat marks a draft."""


@record
class PlainBatch:
    """A `Batch` that no scheduler made."""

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


@record
class SamplerSettings:
    """How one sequence is sampled. The sampler keeps the history that these refer to."""

    prompt_token_ids: Ints
    seed: int
    """0 to 2**64 - 1. A draw depends only on this and on how many tokens came before."""
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    """Masked until there are `min_tokens`."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[Sequence[int]] = ()
    pooled_from: int | None = None
    """Where the tokens from this id on are together likelier than any other, one of them is due."""
    num_logprobs: int | None = None
    """How many of the likeliest tokens to report beside the sampled one. None reports nothing."""
    output_token_ids: Sequence[int] = ()
    """What the sequence has sampled already."""
    logprob_token_ids: Sequence[int] = ()
    """With `num_logprobs`: more tokens to report."""


@record
class Scoring:
    """Rows of a batch whose next token is known, for prompt logprobs."""

    rows: Ints
    targets: Ints
    num_logprobs: Ints


@record
class Step:
    batch: Batch
    media_rows: Ints | None = None
    """The rows whose token embedding is replaced by a row of `media`."""
    media: Floats | None = None
    token_masks: Mapping[int, Ints] = field(default_factory=dict)
    """By index into `sample_rows`: bit `t % 32` of word `t // 32` allows token `t`."""
    scoring: Scoring | None = None
    adapter_slots: Ints | None = None
    """`[T]`, if any row has an adapter. Slot 0 is none."""
    drafts: bool = False
    """Whether the model's `drafter` runs in place of its decoder."""


TokenLogprobs = tuple[Ints, Floats, int]
"""Token ids, their raw logprobs, and the first one's rank from 1.

The first is the sampled or scored token; the likeliest follow, in falling order, and then those of
`logprob_token_ids`.
"""


@record
class StepResult:
    token_ids: list[int]
    """One for each of `sample_rows`. -1 where masks left no token, or the logits are not finite.

    A draft gives -1 too, unless the row before it sampled the draft's own token.
    """
    logprobs: Mapping[int, TokenLogprobs]
    """By index into `sample_rows`, for the sequences that asked."""
    scores: Sequence[TokenLogprobs] = ()
    """One for each row of the step's `scoring`."""


class Collectives(Protocol):
    """Joins the native backend's ranks."""

    def all_reduce(self, x: Floats) -> Floats:
        """The sum over ranks, bit-identical on all of them. May overwrite `x`."""

    def all_gather(self, x: Floats, widths: Sequence[int]) -> Floats:
        """Every rank's columns, side by side."""


class Backend(Protocol):
    """Runs one model. Called from one thread at a time."""

    @property
    def overlaps(self) -> bool:
        """Whether it pays to submit the next step before reading this one's result."""

    def load(self, weights: WeightReader) -> None:
        """Reads the weights and makes the KV cache. Also undoes `unload`."""

    def unload(self) -> None:
        """Gives back the weights, the KV cache and the arena."""

    def load_adapter(self, slot: int, adapter: AdapterSource) -> None:
        """Replaces what a slot held. Slots count from 1, and `unload` empties them all."""

    def add_sequence(self, sequence: int, settings: SamplerSettings) -> None:
        """Needed before the sequence first appears in `sample_sequences`."""

    def remove_sequence(self, sequence: int) -> None:
        """Forgets a sequence. An unknown one is ignored."""

    def encode(self, encoder: str, inputs: Mapping[str, Array]) -> Floats | None:
        """Runs one of the model's encoders on float32 and int32 inputs."""

    def submit(self, step: Step) -> Callable[[], StepResult]:
        """Starts a step, and returns the function that waits for its result."""

    def recover(self) -> None:
        """Forgets the steps that a failure left unfinished. Raises if no more can be run."""

    def release_blocks(self, group: int, blocks: Ints) -> None:
        """Tells the backend that these KV blocks hold nothing, so their pages may go to the OS."""

    def release_states(self, slots: Ints) -> None:
        """The same for slots of recurrent state."""

    def trim(self) -> None:
        """Gives back the arena and other working space until the next step needs it."""

    def memory_usage(self) -> Mapping[str, int]:
        """Bytes held now, as `weights_bytes`, `kv_cache_bytes` and `activation_bytes`."""

    def close(self) -> None:
        """Releases everything, threads included. Safe to call twice."""


class LocalBackend(Backend, Protocol):
    """One that holds a whole model in this process, and so can fill the weight cache."""

    def held_format(self, form: WeightFormat) -> WeightFormat:
        """What loading turns a matrix of this format into."""

    def panels(self) -> dict[str, HeldPanels]:
        """Every matrix, which these keep in memory."""
