"""A traced model: its programs, its KV cache's shape and its rotary tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from snugllm.arrays import Floats, Ints
from snugllm.graph.experts import Experts
from snugllm.graph.program import Program
from snugllm.graph.values import Rows
from snugllm.graph.weights import WeightSpec
from snugllm.record import record

if TYPE_CHECKING:
    from snugllm.graph.adapters import AdapterRoom

TOKENS = Rows("tokens")
OUTPUTS = Rows("outputs", within=TOKENS)
MEDIA = Rows("media", within=TOKENS)
LOGITS = Rows("logits")


@record
class KVGroup:
    """Layers whose keys and values live and die together, and so share a block table."""

    num_layers: int
    num_kv_heads: int
    """On this rank."""
    head_size: int
    window: int | None = None
    """How many tokens a query sees, itself included."""
    cross_tokens: int | None = None
    """For cross attention: how many keys the encoder writes, once, for each sequence."""


@dataclass(frozen=True, eq=False)
class Rotary:
    """Describes the table that `rope` reads, which `rotary_table` fills on the host."""

    inverse_frequencies: Floats
    amplitude: float = 1.0
    axes: Ints | None = None
    """With several position axes: which one drives each frequency."""
    long_frequencies: Floats | None = None
    """LongRoPE's, for every token of a sequence that has more than `long_after`."""
    long_after: int | None = None
    growth: tuple[float, int] | None = None
    """With `(rate, period)`, a row grows by `1 + rate * ln(1 + position // period)`."""


@record
class Shard:
    """Which part of a model one rank runs."""

    rank: int = 0
    size: int = 1
    column_alignment: int | None = 1
    """A matrix may be cut between inputs only at multiples of this: the quantization group.

    None forbids it, as reordered columns require. A projection that cannot be cut between inputs
    gathers its input and is cut between outputs instead.
    """
    expert_parallel: bool = False
    """Each rank holds whole experts, rather than a part of every one."""


@dataclass(frozen=True, eq=False)
class Model:
    """One rank's programs.

    `decoder` takes `token_ids` and, if it wants them, `positions` (TOKENS); one table per entry of
    `rotaries` (TOKENS); `slots.<group>`; `output_rows` (OUTPUTS); and in a model with media,
    `media_rows` and `media` (MEDIA). With recurrent state it takes `state_reads` and
    `state_writes` (TOKENS). It returns the final hidden state of the output rows.
    `head` takes `hidden` (LOGITS) and returns whole-vocabulary logits, on every rank.
    """

    decoder: Program
    head: Program
    kv_groups: tuple[KVGroup, ...]
    vocab_size: int
    hidden_size: int
    rotaries: Mapping[str, Rotary] = field(default_factory=dict)
    encoders: Mapping[str, Program] = field(default_factory=dict)
    state_floats: int = 0
    """The size of one slot: a sequence's recurrent state in all layers, on this rank."""
    renames: tuple[tuple[str, str], ...] = ()
    """Regex substitutions that turn other layouts' tensor names into the published ones."""
    unused: tuple[str, ...] = ()
    """Regexes for the published names of tensors that may be present and are never read."""
    pools: bool = False
    """Whether it gives vectors rather than tokens: see `graph/whole.py`."""
    adapters: "AdapterRoom | None" = None
    drafter: Program | None = None
    """A cheap guess at `decoder`, for one row of each sequence: see `layers/prediction.py`."""

    @property
    def as_traced(self) -> "Model":
        """Without room for adapters. Weights are read for this, so that room changes no bit."""
        return self.adapters.base if self.adapters else self

    @property
    def programs(self) -> tuple[Program, ...]:
        programs = self.decoder, self.head, *self.encoders.values(), self.drafter
        return tuple(dict.fromkeys(filter(None, programs)))

    @cached_property
    def weights(self) -> dict[str, WeightSpec]:
        return {name: spec for each in self.programs for name, spec in each.weights.items()}

    @cached_property
    def step_matrices(self) -> list[WeightSpec]:
        """Those that a plain step may multiply by, unlike an encoder's or a drafter's."""
        return [spec for op in (*self.decoder.ops, *self.head.ops) for spec in op.matrices]

    @cached_property
    def step_matrix_names(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.step_matrices)

    @cached_property
    def mixtures(self) -> list[Experts]:
        return [op for op in self.decoder.ops if isinstance(op, Experts)]

    def idle_shares(self) -> dict[str, float]:
        """For each expert's matrix, by name: the share of tokens that pass it by, on average."""
        ops = [op for each in self.programs for op in each.ops if isinstance(op, Experts)]
        return {spec.name: 1 - op.top_k / op.num_experts for op in ops for spec in op.matrices}

    @property
    def num_position_axes(self) -> int:
        axes = [each.axes for each in self.rotaries.values() if each.axes is not None]
        return max((int(each.max()) + 1 for each in axes), default=1)

    @property
    def long_after(self) -> int | None:
        return next((each.long_after for each in self.rotaries.values() if each.long_after), None)

    @property
    def media_width(self) -> int:
        """Of a row of an encoder's output."""
        media = self.decoder.float_inputs.get("media")
        return media.width if media else self.hidden_size
