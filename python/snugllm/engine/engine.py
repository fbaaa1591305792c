"""The engine: builds its parts from the memory plan, and gives their memory back on request."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, cast

from snugllm._native import Scheduler
from snugllm.backends import create_backend
from snugllm.backends.cpu.backend import CpuBackend
from snugllm.backends.interface import Backend, LocalBackend
from snugllm.config import EngineArgs, ModelConfig, load_model_config
from snugllm.engine.adapters import AdapterFinder, AdapterSlots
from snugllm.engine.defaults import load_sampling_defaults
from snugllm.engine.mixed_steps import mixed_prefill_tokens
from snugllm.engine.preparer import Preparer
from snugllm.engine.request import Delta, Request
from snugllm.engine.stats import EngineStats, StatsLog
from snugllm.engine.step.backlog import Backlog
from snugllm.engine.step.completion import Completion
from snugllm.engine.step.loop import StepLoop
from snugllm.engine.weight_keeper import WeightKeeper
from snugllm.errors import ConfigError, EngineError, RequestError
from snugllm.heap import keep_torch_tight, resident_bytes, trim_heap
from snugllm.logs import configure_logging
from snugllm.media.pipeline import Media
from snugllm.memory import MemoryPlan, make_plan
from snugllm.memory.pricing.kv_pools import count_snapshots
from snugllm.text.tokenizer import load_tokenizer
from snugllm.weights.tied_head import untie_trained_head

if TYPE_CHECKING:
    from snugllm._native import Released
    from snugllm.engine.pooling.inputs import InputReader
    from snugllm.engine.pooling.loop import PoolingLoop
    from snugllm.engine.pooling.request import PoolingRequest
    from snugllm.engine.speculation.draft_model import DraftModel
    from snugllm.engine.speculation.speculator import Speculator

logger = logging.getLogger(__name__)

# While it is busy, the engine looks this often for cached blocks that have been idle too long.
_SWEEP_SECONDS = 1.0


class Engine:
    """Use `preparer` from any thread, and everything else from one thread at a time."""

    def __init__(self, args: EngineArgs, serving: bool = False) -> None:
        started = time.monotonic()
        configure_logging()
        config = load_model_config(args)
        self.defaults = load_sampling_defaults(args, config)
        plan = _fitting_plan(args, config, serving)
        was_complete = config.files.is_complete
        if args.trust_remote_code:
            logger.info("trust_remote_code has no effect: a repository's code is never run.")
        self.tokenizer = None if args.skip_tokenizer_init else load_tokenizer(args, config)
        if config.draft and self.tokenizer:
            from snugllm.engine.speculation.vocabulary import require_same_vocabulary

            require_same_vocabulary(self.tokenizer, args, config)
        # What parsing the tokenizer freed must be gone before the weights arrive.
        trim_heap()
        # The plan knew neither of a head that was trained apart, nor that the hub would be asked.
        untied = untie_trained_head(args, config, plan.model())
        if untied is not args or config.files.is_complete != was_complete:
            args, config = (
                untied,
                dataclasses.replace(load_model_config(untied), files=config.files),
            )
            plan = _fitting_plan(args, config, serving)
        self.args, self.config, self.plan = args, config, plan
        keep_torch_tight(args.memory_budget, plan.backend, plan.device)
        self.media = Media(args, config, plan, self.tokenizer, serving=serving)
        defaults = self.media.sampling_defaults | self.defaults.values
        self.defaults = dataclasses.replace(self.defaults, values=defaults)
        preparer, completion = Preparer, Completion
        if self.media.required:
            from snugllm.engine.transcriber import SpeechPreparer, Transcriber

            preparer, completion = SpeechPreparer, Transcriber
        self.preparer = preparer(args, config, plan, self.tokenizer, self.media)
        self.adapters = AdapterFinder(args, plan.model())
        self._reader = pooler = None
        if config.pooling:
            from snugllm.engine.pooling.inputs import InputReader
            from snugllm.engine.pooling.loop import PoolingLoop, idle_scheduler
            from snugllm.engine.pooling.pooler import Pooler

            sizes = plan.max_model_len, plan.model().hidden_size
            self._reader = InputReader(config, config.pooling, self.preparer, *sizes)
            pooler = Pooler(config, config.pooling, plan.model(), args.load_format == "dummy")
        self.is_sleeping = False
        self.lost_rank: Future[EngineError] = Future()
        """Completes, on another thread, if a rank dies or is stuck, even while nothing runs."""
        self._refusal: str | None = None
        self._scheduler = idle_scheduler() if pooler else self._create_scheduler(serving)
        self._weights = WeightKeeper(plan.model(), config, args, plan.backend_settings())
        self._draft: DraftModel | None = None
        self._backend = self._create_backend()
        if self.preparer.grammars and isinstance(self._backend, CpuBackend):
            self.preparer.grammars.needs_room = self._backend.spare_slots.give_way
        self._speculator = self._create_speculator()
        self.ledger = plan.ledger()
        self._backlog = Backlog(2 * plan.max_num_seqs, self.ledger.claim("sequences"))
        new_completion = functools.partial(
            completion,
            tokenizer=self.tokenizer,
            eos_token_id=None if self.tokenizer is None else self.tokenizer.eos_token_id,
        )
        self._loop: StepLoop | PoolingLoop = StepLoop(
            self._scheduler,
            self._backend,
            self.media.encoder,
            self._backlog,
            new_completion,
            args.seed,
            self._speculator,
        )
        if pooler:
            self._loop = PoolingLoop(
                self._backend, pooler, plan.max_num_batched_tokens, plan.max_num_seqs
            )
        self._slots = AdapterSlots(args.max_loras * args.enable_lora, self._backend, self._loop.add)
        quiet = not serving if args.disable_log_stats is None else args.disable_log_stats
        self._stats_log = None if quiet else StatsLog()
        self._next_sweep = 0.0
        self._last_step: float | None = None
        logger.info("Loaded %s in %.1f s.", config.name, time.monotonic() - started)

    def add_request(self, request_id: str, request: Request | PoolingRequest) -> None:
        self.require_ready()
        self._slots.add(request_id, request)

    def abort(self, *request_ids: str) -> None:
        """Ids that are unknown or have finished are ignored."""
        self._loop.abort(*request_ids)
        self._slots.remove(*request_ids)

    def has_work(self) -> bool:
        return not self.is_sleeping and (self._loop.has_work() or self._slots.has_work())

    def step(self) -> list[Delta]:
        if self._stats_log is not None:
            self._stats_log.tick(self.stats)
        if self._weights.has_lost_entry and not self.is_sleeping:
            logger.warning("The weights are loaded again, since their cache entry was damaged.")
            self._loop.drain()
            self._put_away()
            self._take_up()
        self._set_busy(True)
        deltas = self._slots.admit() + self._loop.step()
        self._slots.remove(*(delta.request_id for delta in deltas if delta.finished))
        self._set_busy(self._loop.has_work())
        self._last_step = now = time.monotonic()
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_SECONDS
            self._release_idle(now - self.args.prefix_cache_idle_seconds)
        if self.media.encoder and (dead := self.media.encoder.take_dead_time()):
            self._release(self._scheduler.release_idle(dead))
        return deltas

    def idle(self) -> float | None:
        """Gives back what has lain unused. Returns the seconds until more will have, if any."""
        if self._stats_log is not None:
            self._stats_log.pause()
        if self._last_step is None or self.is_sleeping:
            return None
        cutoff = time.monotonic() - self.args.prefix_cache_idle_seconds
        self._release_idle(cutoff)
        if self._last_step <= cutoff:
            self._trim()
            return None
        oldest = self._scheduler.idle_since
        due = min(math.inf if oldest is None else oldest, self._last_step) - cutoff
        return min(max(due, _SWEEP_SECONDS), self._last_step - cutoff)

    def reset_prefix_cache(self) -> None:
        self._loop.drain()
        self._release(self._scheduler.reset_prefix_cache())
        if self._draft:
            self._draft.reset_prefix_cache()
        if not self._loop.has_work() and not self.is_sleeping:
            self._trim()

    def reset_mm_cache(self) -> None:
        self.media.reset()
        trim_heap()

    def sleep(self, level: int = 1) -> None:
        """Gives back the weights and every cache. Open requests wait, and are then recomputed."""
        if level not in (1, 2):
            raise ConfigError(f"The level of sleep must be 1 or 2, not {level!r}.")
        if not self.is_sleeping:
            self._loop.drain()
            self.is_sleeping = True
            self.preparer.release()
            self._put_away()

    def wake_up(self) -> None:
        if self.is_sleeping:
            self._take_up()
            self.is_sleeping = False

    def stats(self) -> EngineStats:
        scheduler, media = self._scheduler.stats(), self.media.stats()
        pooling = None if isinstance(self._loop, StepLoop) else self._loop
        traffic = self._backend.traffic() if isinstance(self._backend, CpuBackend) else (0, 0, 0, 0)
        return EngineStats(
            num_requests_running=pooling.num_open if pooling else scheduler.num_running,
            num_requests_waiting=scheduler.num_waiting
            + self._backlog.num_sequences
            + self._slots.num_waiting,
            kv_cache_usage_perc=scheduler.kv_cache_usage,
            used_blocks=sum(scheduler.used_blocks),
            step_tokens=self._loop.step_tokens,
            prompt_tokens=(pooling or scheduler).prompt_tokens,
            generation_tokens=self._loop.generation_tokens,
            num_preemptions=scheduler.num_preemptions,
            prefix_cache_queries=scheduler.prefix_cache_queries,
            prefix_cache_hits=scheduler.prefix_cache_hits,
            mm_cache_queries=media.hits + media.misses,
            mm_cache_hits=media.hits,
            expert_queries=traffic[0],
            expert_hits=traffic[1],
            expert_prefetch_hits=traffic[2],
            paged_read_bytes=traffic[3],
            drafts=None if self._speculator is None else self._speculator.totals,
        )

    def memory_usage(self) -> dict[str, int]:
        draft = self._draft.backend.memory_usage() if self._draft else {}
        return {
            "rss_bytes": resident_bytes(),
            **{it: size + draft.get(it, 0) for it, size in self._backend.memory_usage().items()},
            **self.media.memory_usage(),
        }

    def require_same_source(self) -> None:
        """Raises if the weights' files have changed since loading. Safe from any thread."""
        self._weights.require_same_source()

    def require_ready(self) -> None:
        """Raises what `add_request` would. Safe from any thread."""
        if self._refusal is not None:
            raise EngineError(self._refusal)
        if self.is_sleeping:
            raise EngineError("The engine is asleep. Call wake_up() first.")

    def require_pooling(self) -> InputReader:
        """Safe from any thread."""
        if self._reader is None:
            raise RequestError(
                f"{self.config.name} is running to generate text. For vectors or scores, start "
                "it with runner='pooling' (--runner pooling), or use a model made for them."
            )
        return self._reader

    def refuse_requests(self, reason: str) -> None:
        self._refusal = self._refusal or reason

    def close(self) -> None:
        self.refuse_requests("The engine is closed. Create a new one.")
        self.preparer.release()
        self.media.close()
        self._weights.close()
        self._backend.close()
        if self._draft:
            self._draft.close()

    def _create_scheduler(self, serving: bool) -> Scheduler:
        plan, model = self.plan, self.plan.model()
        streams_on_cpu = serving and plan.device == "cpu" and not self.args.max_num_batched_tokens
        return Scheduler(
            model.kv_groups,
            plan.num_blocks,
            block_size=plan.block_size,
            max_model_len=plan.max_model_len,
            max_num_seqs=plan.max_num_seqs,
            max_num_batched_tokens=plan.max_num_batched_tokens,
            enable_chunked_prefill=self.args.enable_chunked_prefill,
            enable_prefix_caching=self.args.enable_prefix_caching,
            mixed_prefill_tokens=mixed_prefill_tokens(plan) if streams_on_cpu else None,
            state_slots=plan.backend_settings().state_slots,
            max_snapshots=count_snapshots(plan.state_slots, plan.max_num_seqs),
            encoder_cache_rows=self.media.encoder_cache_rows,
            awaits_media=serving,
            num_position_axes=model.num_position_axes,
            long_after=model.long_after,
        )

    @property
    def _is_distributed(self) -> bool:
        return self.args.tensor_parallel_size > 1 or self.args.distributed_executor_backend == "ray"

    def _create_backend(self) -> Backend:
        backend: Backend
        if self._is_distributed:
            from snugllm.distributed import start_ranks

            backend = start_ranks(self.args, self.config, self.plan, self.lost_rank.set_result)
        else:
            backend = create_backend(self.plan.model(), self.plan.backend_settings())
        try:
            if draft := self.plan.draft():
                from snugllm.engine.speculation.draft_model import DraftModel

                self._draft = DraftModel(draft, backend, self.plan.model().vocab_size)
            self._load_weights(backend)
        except BaseException:
            backend.close()
            if self._draft:
                self._draft.close()
            raise
        return backend

    def _create_speculator(self) -> Speculator | None:
        if (settings := self.args.speculation) is None:
            return None
        from snugllm.engine.speculation.speculator import Speculator
        from snugllm.engine.speculation.worth import growth_of

        is_native, growth = self.plan.backend == "native", growth_of(self.plan.model())
        return Speculator(settings, self._scheduler, self._backend, self._draft, is_native, growth)

    def _load_weights(self, backend: Backend) -> None:
        if self._is_distributed:
            backend.load(None)  # type: ignore[arg-type]  # Each rank opens its own.
            if self.args.distributed_executor_backend != "ray":
                self._weights.require_same_source()
        else:
            self._weights.load(cast(LocalBackend, backend))
        if self._draft:
            self._draft.load()
        trim_heap()

    def _put_away(self) -> None:
        """No step may be in flight."""
        self._scheduler.restart()
        self.media.release()
        self._weights.finish()
        self._unload()
        trim_heap()

    def _take_up(self) -> None:
        try:
            self._load_weights(self._backend)
        except BaseException:
            self._unload()
            raise
        self.abort(*self._slots.reload())

    def _unload(self) -> None:
        self._backend.unload()
        if self._draft:
            self._draft.unload()

    def _set_busy(self, is_busy: bool) -> None:
        self._weights.engine_is_busy = is_busy
        if self._draft:
            self._draft.set_busy(is_busy)

    def _release_idle(self, cutoff: float) -> None:
        self._release(self._scheduler.release_idle(cutoff))
        if self._draft:
            self._draft.release_idle(cutoff)

    def _release(self, released: Released) -> None:
        for group, blocks in enumerate(released.blocks):
            if len(blocks) and not self.is_sleeping:
                self._backend.release_blocks(group, blocks)
        if len(released.state_slots) and not self.is_sleeping:
            self._backend.release_states(released.state_slots)
        if self.media.encoder:
            self.media.encoder.evict(released.evicted_outputs)

    def _trim(self) -> None:
        self._last_step = None
        self.preparer.release()
        self._backend.trim()
        if self._draft:
            self._draft.backend.trim()
        trim_heap()


def _fitting_plan(args: EngineArgs, config: ModelConfig, serving: bool) -> MemoryPlan:
    plan = make_plan(args, config, serving=serving)
    plan.require_fit()
    logger.info("%s", plan)
    return plan
