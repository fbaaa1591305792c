"""Prices any choice of sizes for one model, one set of arguments and one device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from snugllm.backends.interface import BackendSettings
from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.compilation import resolve_compilation
from snugllm.errors import ConfigError
from snugllm.graph.adapters import with_adapters
from snugllm.graph.extents import Paging
from snugllm.graph.footprint import KVType, kv_bytes_per_token
from snugllm.graph.model import Shard
from snugllm.media.footprint import MediaNeeds, active_modalities, media_needs
from snugllm.memory.estimate import Estimate, Sizes
from snugllm.memory.pricing import runtime
from snugllm.memory.pricing.draft import DRAFT_RUNTIME_BYTES, DraftPlan, draft_sizes, require_usable
from snugllm.memory.pricing.extras import adapter_bytes, dense_bytes
from snugllm.memory.pricing.footprints import Footprint, NativeFootprint, TorchFootprint
from snugllm.memory.pricing.tokenizer import reserve_for_tokenizer
from snugllm.memory.probe.target import Site, choose_target, count_local_ranks
from snugllm.memory.probe.threads import assign_threads
from snugllm.models import build_model
from snugllm.weights import find_source
from snugllm.weights.sources import STAGING_BYTES

_BLOCK_SIZE = 16
# Each draft needs a slot of recurrent state. Beyond these, drafts borrow the slots that are free.
_MOST_DRAFT_SLOTS = 4

Traces = dict[tuple[object, ...], Sequence[Footprint]]
"""Each rank's footprint, by the arguments that shape it. Re-planning then seldom traces."""


class Costs:
    def __init__(
        self, args: EngineArgs, config: ModelConfig, site: Site, serving: bool, traces: Traces
    ) -> None:
        self.args, self.config, self.site, self.serving = args, config, site, serving
        self.target = choose_target(args, site)
        self.block_size = args.block_size or _BLOCK_SIZE
        if self.target.backend == "native" and self.block_size % _BLOCK_SIZE:
            raise ConfigError(
                f"block_size is {self.block_size}, but the CPU backend needs a multiple of 16."
            )
        self.kv_type = self._choose_kv_type()
        self.offload_bytes = int(args.cpu_offload_gb * (1 << 30)) if self.target.on_cuda else 0
        self.threads = assign_threads(site.machine, args, self.target.on_cuda)
        self.chunks_prompts = args.enable_chunked_prefill and not config.pooling
        self.paging: Paging | None = None
        self.traces = traces
        self.footprints = self._trace()
        self.model = self.footprints[0].model
        self.kv_bytes_per_token = [
            [kv_bytes_per_token(group, self.kv_type) for group in each.model.kv_groups]
            for each in self.footprints
        ]
        """By rank, then by KV group."""
        self.state_bytes = [4 * each.model.state_floats for each in self.footprints]
        """One slot of recurrent state, by rank."""
        self._tokenizer = reserve_for_tokenizer(args, config, self.model.vocab_size)
        possible = not args.skip_tokenizer_init
        self.grammar_bytes = runtime.grammar_bytes(self.model.vocab_size) if possible else 0
        """The least that structured outputs need, from the first request that has them."""
        self._media: dict[int, MediaNeeds | None] = {}
        speculation = args.speculation if self.model.state_floats else None
        self._draft_slots = min(speculation.most_tokens, _MOST_DRAFT_SLOTS) if speculation else 0
        self.draft = config.draft and Costs(*config.draft, site, False, traces)
        if self.draft:
            require_usable(self.draft, self)

    def draft_plan(self, sizes: Sizes) -> DraftPlan | None:
        if not (draft := self.draft):
            return None
        settings = draft.settings(draft_sizes(draft, sizes), 0)
        return DraftPlan(draft.args, draft.config, draft.model, settings)

    def media(self, max_model_len: int) -> MediaNeeds | None:
        if max_model_len not in self._media:
            needs = media_needs(self.args, self.config, self.model, max_model_len)
            self._media[max_model_len] = needs
        return self._media[max_model_len]

    def kv_bytes(self, sizes: Sizes) -> list[int]:
        """For each rank: its blocks, its slots of recurrent state, and a draft model's blocks."""
        draft = self.draft.kv_bytes(draft_sizes(self.draft, sizes))[0] if self.draft else 0
        ranks = zip(self.footprints, self.kv_bytes_per_token, self.state_bytes, strict=True)
        return [
            draft
            + (sizes.state_slots + self._draft_slots + each.spare_blocks) * slot_bytes
            + self.block_size
            * sum(
                (count + each.spare_blocks) * token_bytes
                for count, token_bytes in zip(sizes.num_blocks, groups, strict=True)
            )
            for each, groups, slot_bytes in ranks
        ]

    def settings(self, sizes: Sizes, rank: int) -> BackendSettings:
        target, threads = self.target, self.threads[rank]
        compilation = None
        if target.backend == "torch":
            compilation = resolve_compilation(
                self.args.compilation_config,
                enforce_eager=self.args.enforce_eager or self.model.pools,
                device=target.device,
                max_num_seqs=sizes.max_num_seqs,
                max_num_batched_tokens=sizes.max_num_batched_tokens,
            )
        return BackendSettings(
            backend=target.backend,
            device=self._device(rank),
            dtype=self.config.dtype,
            kv_type=self.kv_type,
            block_size=self.block_size,
            num_blocks=sizes.num_blocks,
            max_model_len=sizes.max_model_len,
            max_num_seqs=sizes.max_num_seqs,
            max_num_batched_tokens=sizes.max_num_batched_tokens,
            logits_rows=sizes.logits_rows,
            num_threads=threads.count,
            cores=threads.cores,
            spin=threads.spin,
            compilation=compilation,
            offload_bytes=self.offload_bytes,
            state_slots=sizes.state_slots + self._draft_slots,
            paging=self.paging,
        )

    def estimates(self, sizes: Sizes) -> list[Estimate]:
        kv_bytes = self.kv_bytes(sizes)
        return [self._estimate(sizes, rank, each) for rank, each in enumerate(kv_bytes)]

    def _estimate(self, sizes: Sizes, rank: int, kv_bytes: int) -> Estimate:
        footprint, target = self.footprints[rank], self.target
        media = self.media(sizes.max_model_len)
        settings = self.settings(sizes, rank)
        work = footprint.workspace(settings, media.encoder_rows if media else {})
        process = runtime.process_bytes(self.args, settings, rank)
        process += runtime.EXPERT_MATRIX_BYTES * self._count_expert_matrices(rank)
        weights_bytes = footprint.weights_bytes + adapter_bytes(footprint.model, settings)
        process += footprint.model.adapters.loading_bytes if footprint.model.adapters else 0
        requests = parsing = 0
        host_media = self._piped_media_bytes(media, sizes)
        if rank == 0:
            # The first rank's share includes the engine that drives them all.
            process += runtime.SERVER_BYTES if self.serving else 0
            configs = [self.config, *([self.draft.config] if self.draft else [])]
            process += 0 if all(each.files.is_complete for each in configs) else runtime.HUB_BYTES
            parsing = process + self._tokenizer.loading_bytes
            process += self._tokenizer.resident_bytes + dense_bytes(self.config)
            requests = runtime.request_bytes(sizes, self.block_size) + sizes.max_queued_bytes
            requests += runtime.stored_response_bytes(sizes.max_queued_bytes)
            if media:
                host_media += media.encoder_cache_bytes + media.working_bytes
                host_media += sizes.mm_processor_cache_bytes

        if (draft := self.draft) and (planned := self.draft_plan(sizes)):
            own = draft.footprints[0].workspace(planned.settings, {})
            work = replace(work, **{it: vars(work)[it] + size for it, size in vars(own).items()})
            weights_bytes += draft.footprints[0].weights_bytes
            parsing = max(parsing, process + draft._tokenizer.loading_bytes)
            process += DRAFT_RUNTIME_BYTES
        if self.args.speculative_config:
            requests += runtime.speculation_bytes(sizes, self.block_size) * (rank == 0)

        host = loading = 0
        if self.paging:
            weights_bytes += self.paging.pool_bytes - self.paging.disk_bytes
        if target.on_cuda:
            from snugllm.backends.torch.footprint import reserve_bytes

            busy = process + footprint.offloaded_bytes + max(requests + host_media, STAGING_BYTES)
            host = max(busy, parsing)
            process = reserve_bytes(target.context_bytes, len(self.footprints))
            requests = host_media = 0
        else:
            loaded = process + weights_bytes
            busy = loaded + kv_bytes + sum(vars(work).values()) + requests + host_media
            loading = max(busy, parsing, loaded + STAGING_BYTES) - busy
        return Estimate(
            runtime_bytes=process,
            weights_bytes=weights_bytes,
            kv_cache_bytes=kv_bytes,
            activation_bytes=work.activation_bytes,
            logits_bytes=work.logits_bytes,
            media_bytes=work.encoder_bytes + host_media,
            graph_bytes=work.graph_bytes,
            request_bytes=requests,
            loading_bytes=loading,
            host_bytes=host,
        )

    def _count_expert_matrices(self, rank: int) -> int:
        """A worker's own. The engine that drives several has traced them all."""
        traced = self.footprints if rank == 0 and len(self.footprints) > 1 else []
        models = (each.model for each in (self.footprints[rank], *traced))
        return sum(3 * len(op.experts) for each in models for op in each.mixtures)

    def _piped_media_bytes(self, media: MediaNeeds | None, sizes: Sizes) -> int:
        """A worker's own copy of a step's media rows, and of one encoder run's inputs."""
        workers = len(self.footprints) > 1 or self.args.distributed_executor_backend == "ray"
        if media is None or not workers:
            return 0
        encoders = self.model.encoders
        inputs = (
            sum(rows[each.rows.name] * each.width for each in encoders[name].float_inputs.values())
            for name, rows in media.encoder_rows.items()
        )
        step = sizes.max_num_batched_tokens * self.model.media_width
        return 2 * 4 * (step + max(inputs, default=0))

    def _device(self, rank: int) -> str:
        device = self.target.device
        if not self.target.on_cuda or count_local_ranks(self.args) == 1:
            return device
        return f"cuda:{int(device.partition(':')[2] or 0) + rank}"

    def _choose_kv_type(self) -> KVType:
        if self.args.kv_cache_dtype != "auto":
            return cast(KVType, self.args.kv_cache_dtype)
        # The native kernels widen either 16-bit type to float32, and float16 keeps 3 more bits.
        native = self.target.backend == "native"
        return "float16" if native and self.config.dtype != "float32" else self.config.dtype

    def _trace(self) -> Sequence[Footprint]:
        args, config = self.args, self.config
        size, modalities = args.tensor_parallel_size, active_modalities(args, config)
        backend = self.target.backend
        shape = (size, args.enable_expert_parallel, modalities, args.quantization, config.dtype)
        adapters = (args.max_loras, args.max_lora_rank) if args.enable_lora else None
        source_key = (config.name, args.revision, repr(args.hf_overrides), config.predicts_ahead)
        key = (*source_key, *shape, adapters, backend, self.offload_bytes)
        if key not in self.traces:
            source = find_source(config, args)
            cuts = (source.column_alignment, args.enable_expert_parallel or source.expert_parallel)
            models = [build_model(config, Shard(i, size, *cuts), modalities) for i in range(size)]
            formats = [source.formats(model) for model in models]
            if adapters:
                models = [
                    with_adapters(model, *adapters, forms if backend == "native" else None)
                    for model, forms in zip(models, formats, strict=True)
                ]
            self.traces[key] = [
                NativeFootprint(model, forms)
                if backend == "native"
                else TorchFootprint(model, forms, config.dtype, self.offload_bytes)
                for model, forms in zip(models, formats, strict=True)
            ]
        return self.traces[key]
