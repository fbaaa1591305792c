"""The plan as users and the engine see it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugllm._native import Ledger
from snugllm.config.sizes import format_size
from snugllm.errors import ConfigError, RequestError
from snugllm.memory.pricing.runtime import stored_response_bytes
from snugllm.memory.probe.machine import probe_machine
from snugllm.memory.speed import TYPICAL_DISK_BANDWIDTH, Reads, measure_bandwidth, measure_disk

if TYPE_CHECKING:
    from snugllm.backends.interface import BackendSettings
    from snugllm.graph.model import Model
    from snugllm.media.footprint import MediaNeeds
    from snugllm.memory.advice import Advice
    from snugllm.memory.estimate import Estimate
    from snugllm.memory.pricing.draft import DraftPlan
    from snugllm.memory.pricing.footprints import EncoderRows, Footprint


@dataclass(frozen=True, repr=False)
class MemoryPlan:
    """The most memory that an engine will take, and the sizes that it runs with.

    Sizes are for one rank, the largest. A plan that does not fit shows the least that its
    arguments allow. `print(plan)` draws it as a table.
    """

    model_name: str
    fits: bool
    problem: str | None
    """Why it does not fit."""
    advice: tuple[Advice, ...]
    """If it does not fit: changes that each make it fit."""
    notes: tuple[str, ...]
    """What was fitted, and which settings have no effect."""

    peak_bytes: int
    """The sum of the nine entries that follow."""
    runtime_bytes: int
    weights_bytes: int
    kv_cache_bytes: int
    activation_bytes: int
    logits_bytes: int
    media_bytes: int
    graph_bytes: int
    request_bytes: int
    loading_bytes: int
    paged_bytes: int
    """Weights that stay on disk. `weights_bytes` counts only the slots that they are read into."""
    download_bytes: int
    """About what is yet to be downloaded."""
    packed_bytes: int
    """The disk that paging takes in the weight cache."""
    active_weights_bytes: int
    """All the weights, less the experts that one token does not choose."""
    estimates: tuple[str, ...]
    """The entries that are estimated, where the rest are computed or measured."""
    adapter_bytes: int
    """The part of `weights_bytes` that is room for LoRA adapters."""
    draft_bytes: int
    """The part that is a draft model's. Its cache and working space are in those entries."""
    host_bytes: int
    """RAM beside a GPU. 0 on a CPU."""
    structured_outputs_bytes: int
    """The most that using them adds to the peak. Fitting leaves room for it where it can."""
    start_bytes: int
    """The lowest limit under which these arguments start, with the unset sizes at their least."""
    chat_bytes: int
    """What is in use while one chat of `chat_tokens` runs. A GPU gives all its peak at once."""
    chat_tokens: int
    token_read_bytes: int
    """The weights and KV cache that one rank reads for each token, halfway through that chat."""
    needed_bytes: int
    """What the limit applies to: the peak, or the sum of the peaks of local ranks on a CPU."""
    limit_bytes: int
    limit_source: str

    kv_bytes_per_token: int
    """Over all layers. Those with a sliding window hold only their window's tokens."""
    kv_cache_tokens: int
    kv_cache_sequences: float
    """How many sequences of `max_model_len` tokens the cache holds at once."""
    kv_cache_dtype: str
    block_size: int
    num_blocks: tuple[int, ...]
    """For each KV group."""
    state_slots: int
    """Of recurrent state. They are part of `kv_cache_bytes`."""
    state_bytes_per_slot: int

    device: str
    backend: str
    tensor_parallel_size: int
    num_threads: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    cudagraph_capture_sizes: tuple[int, ...]
    mm_processor_cache_bytes: int
    max_queued_requests: int
    max_queued_bytes: int

    media: MediaNeeds | None = field(compare=False)
    ranks: tuple[Estimate, ...]
    _context_is_fitted: bool
    _paged_file: Path | None = field(compare=False)
    _grammar_shortfall: int
    _sequence_pool_bytes: int
    _draft: DraftPlan | None = field(compare=False)
    _reads: Reads = field(compare=False)
    _footprints: tuple[Footprint, ...] = field(compare=False)
    _settings: tuple[BackendSettings, ...] = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if not name.startswith("_")
        }
        return values | {
            "advice": [asdict(each) for each in self.advice],
            "media": [asdict(each) for each in self.media.limits] if self.media else [],
            "ranks": [{"peak_bytes": each.peak_bytes, **asdict(each)} for each in self.ranks],
        }

    def tokens_per_second(
        self, bandwidth: float | None = None, num_context_tokens: int | None = None
    ) -> float | None:
        """The speed to expect of one chat, from the bytes a second that a rank can read.

        Unset, that is measured here. None on a GPU or several ranks, where it cannot be.
        """
        speeds = self.speed_range(bandwidth, num_context_tokens)
        return speeds[1] if speeds else None

    def speed_range(
        self, bandwidth: float | None = None, num_context_tokens: int | None = None
    ) -> tuple[float, float] | None:
        """The speed if paged experts were chosen at random, and then `tokens_per_second`."""
        if self.model().pools:
            return None
        if bandwidth is None:
            if self.device != "cpu" or self.tensor_parallel_size > 1:
                return None
            bandwidth = measure_bandwidth(self.num_threads, probe_machine().available_bytes)
        disk = self._paged_file and measure_disk(self._paged_file)
        return self._reads.speed_range(
            num_context_tokens or self.chat_tokens // 2, bandwidth, disk or TYPICAL_DISK_BANDWIDTH
        )

    def require_fit(self) -> None:
        """Raises a `ConfigError` that lists the advice, unless the plan fits."""
        if not self.fits:
            from snugllm.memory.table import explain_misfit

            raise ConfigError(f"{self.model_name} does not fit. {explain_misfit(self)}")

    @property
    def context_is_fitted(self) -> bool:
        """For the engine: whether memory, and not the user or the model, set `max_model_len`."""
        return self._context_is_fitted

    def require_structured_outputs(self) -> None:
        """For the engine: raises a `RequestError` if they would pass the limit."""
        if self._grammar_shortfall:
            raise RequestError(
                f"Structured outputs take {format_size(self.structured_outputs_bytes)}, for which "
                f"the limit of {format_size(self.limit_bytes)} ({self.limit_source}) has no room. "
                f"Allow {-(-self._grammar_shortfall >> 20)} MiB more, as with memory_budget="
                f"{-(-(self.limit_bytes + self._grammar_shortfall) >> 20)}MiB.",
                "structured_outputs",
            )

    def ledger(self) -> Ledger:
        """For the engine: the pools that work reserves from while it runs."""
        return Ledger(
            {
                "queue": self.max_queued_bytes,
                "responses": stored_response_bytes(self.max_queued_bytes),
                "sequences": self._sequence_pool_bytes,
            }
        )

    def model(self, rank: int = 0) -> Model:
        """For the engine: the traced model that was planned."""
        return self._footprints[rank].model

    def backend_settings(self, rank: int = 0) -> BackendSettings:
        """For the engine: what a rank's backend is built with."""
        return self._settings[rank]

    def draft(self) -> DraftPlan | None:
        """For the engine: what a draft model is built with."""
        return self._draft

    def encoder_bytes(self, encoder_rows: EncoderRows) -> int:
        """For the engine: the working space that such encoder runs add to the decoder's."""
        return self._footprints[0].workspace(self._settings[0], encoder_rows).encoder_bytes

    def __repr__(self) -> str:
        from snugllm.memory.table import draw_table

        return draw_table(self)
