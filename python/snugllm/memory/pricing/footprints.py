"""What one rank's traced model takes on its device, for each backend."""

from collections.abc import Mapping
from functools import cache, cached_property, lru_cache
from typing import Protocol

from snugllm.backends.interface import BackendSettings
from snugllm.graph import footprint, ops
from snugllm.graph.extents import Group, group_matrices
from snugllm.graph.model import LOGITS, MEDIA, OUTPUTS, TOKENS, Model
from snugllm.graph.placement import place
from snugllm.graph.program import Program
from snugllm.graph.weights import FloatType, WeightFormat
from snugllm.record import record

EncoderRows = Mapping[str, Mapping[str, int]]
"""For each encoder, the row counts of its largest run."""

# A thread that samples holds the candidates of one row.
_SAMPLER_BYTES_PER_TOKEN = 12
_ROTARY_BYTES = 20


@record
class Workspace:
    """Programs take turns in one space, so each entry is what it adds to those before it."""

    activation_bytes: int
    logits_bytes: int
    encoder_bytes: int
    graph_bytes: int = 0


class Footprint(Protocol):
    model: Model
    formats: Mapping[str, WeightFormat]
    weights_bytes: int
    idle_bytes: int
    """The part of the weights that belongs to experts which one token does not choose."""
    offloaded_bytes: int
    spare_blocks: int
    """What the backend allocates beyond each KV pool."""

    def workspace(self, settings: BackendSettings, encoders: EncoderRows) -> Workspace: ...


class NativeFootprint:
    offloaded_bytes = 0
    spare_blocks = 0

    def __init__(self, model: Model, formats: Mapping[str, WeightFormat]) -> None:
        self.model, self.formats = model, formats
        self.weights_bytes = sum(
            footprint.weight_bytes(spec, formats.get(name)) for name, spec in model.weights.items()
        )
        self.idle_bytes = int(
            sum(
                share * footprint.weight_bytes(model.weights[name], formats[name])
                for name, share in model.idle_shares().items()
            )
        )
        self._place = cache(place)
        # Fitting asks for the same few runs again and again.
        self._run_bytes = lru_cache(maxsize=32)(self._measure_run)

    @cached_property
    def groups(self) -> list[Group]:
        return group_matrices(self.model, self.formats)

    def workspace(self, settings: BackendSettings, encoders: EncoderRows) -> Workspace:
        model, threads = self.model, settings.num_threads

        def run_bytes(program: Program, rows: Mapping[str, int]) -> int:
            return self._run_bytes(program, tuple(rows.items()), threads)

        step = run_bytes(model.decoder, _decoder_rows(model, settings))
        if model.drafter:
            step = max(step, run_bytes(model.drafter, _decoder_rows(model, settings)))
        head = max(step, run_bytes(model.head, {LOGITS.name: settings.logits_rows}))
        encoding = (run_bytes(model.encoders[name], rows) for name, rows in encoders.items())
        # Outside the arena are the inputs, whose rotary tables begin as float64, and the outputs.
        row_bytes = 4 * model.hidden_size + sum(
            (_ROTARY_BYTES if name in model.rotaries else 4) * each.width
            for name, each in model.decoder.float_inputs.items()
        )
        if model.pools:
            rows = settings.max_num_batched_tokens
            pooling = run_bytes(model.head, {LOGITS.name: rows}) + rows * _pooled_bytes(model)
            return Workspace(step + rows * row_bytes + pooling, 0, 0)
        samplers = min(threads, settings.logits_rows)
        token_bytes = 4 * (settings.logits_rows + bool(model.drafter))
        token_bytes += samplers * _SAMPLER_BYTES_PER_TOKEN
        return Workspace(
            activation_bytes=step + settings.max_num_batched_tokens * row_bytes,
            logits_bytes=head - step + model.vocab_size * token_bytes,
            encoder_bytes=max([head, *encoding]) - head,
        )

    def arena_bytes(self, settings: BackendSettings) -> int:
        """The part of the activations that is given back while steps are short."""
        rows = tuple(_decoder_rows(self.model, settings).items())
        return self._run_bytes(self.model.decoder, rows, settings.num_threads)

    def _measure_run(
        self, program: Program, rows: tuple[tuple[str, int], ...], threads: int
    ) -> int:
        counts = dict(rows)
        arena = self._place(program).arena_bytes(counts)
        # A collective's result passes through Python, which copies it twice.
        results = (op.out for op in program.ops if isinstance(op, ops.Collective))
        exchange = max((8 * each.width * counts[each.rows.name] for each in results), default=0)
        return arena + footprint.scratch_bytes(program, counts, threads) + exchange


class TorchFootprint:
    spare_blocks = 1

    def __init__(
        self,
        model: Model,
        formats: Mapping[str, WeightFormat],
        dtype: FloatType,
        offload_bytes: int,
    ) -> None:
        from snugllm.backends.torch.footprint import weight_bytes

        self.model, self.formats = model, formats
        weights = weight_bytes(model, formats, dtype, offload_bytes)
        self.weights_bytes = weights.resident
        self.idle_bytes = weights.idle
        self.offloaded_bytes = weights.offloaded
        self._in_transit_bytes = weights.in_transit

    def workspace(self, settings: BackendSettings, encoders: EncoderRows) -> Workspace:
        from snugllm.backends.torch import footprint as estimates

        model, dtype = self.model, settings.dtype
        context = (settings.block_size, settings.max_model_len)
        step = estimates.activation_bytes(model.decoder, _decoder_rows(model, settings), dtype)
        encoding = (
            estimates.activation_bytes(model.encoders[name], rows, dtype)
            for name, rows in encoders.items()
        )
        beside = estimates.step_bytes(model, settings.device, *context, settings.max_num_seqs)
        if model.pools:
            beside += settings.max_num_batched_tokens * (
                4 * model.hidden_size + _pooled_bytes(model)
            )
        graphs = estimates.graph_bytes(model, settings)
        # The graphs' pool has its own room for offloaded weights in transit.
        pooled = self._in_transit_bytes if graphs else 0
        return Workspace(
            activation_bytes=step + beside + self._in_transit_bytes,
            logits_bytes=estimates.logits_bytes(model, settings.logits_rows, dtype),
            encoder_bytes=max([step, *encoding]) - step,
            graph_bytes=graphs + pooled,
        )


def _pooled_bytes(model: Model) -> int:
    """For each token of a step: its indices, and its result while that is pooled and copied."""
    return 256 + 12 * (model.hidden_size + (model.head.output.width if model.head.output else 0))


def _decoder_rows(model: Model, settings: BackendSettings) -> dict[str, int]:
    """With prompt logprobs every token is an output row."""
    tokens = settings.max_num_batched_tokens
    media = tokens if "media" in model.decoder.float_inputs else 0
    return {TOKENS.name: tokens, OUTPUTS.name: tokens, MEDIA.name: media}
