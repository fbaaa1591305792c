"""Prometheus metrics, under vLLM's names so that existing dashboards work."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from snugllm.engine.async_engine import AsyncEngine
from snugllm.engine.request import Delta, Request
from snugllm.server.admission import RequestQueue

_LABELS = ("model_name", "engine")
_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5),
    *(2.5, 5, 7.5, 10, 20, 40, 80, 160, 320, 640, 2560),
)
_TIMES = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between two tokens of one completion.",
    "e2e_request_latency_seconds": "From a request's arrival to its last token.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "request_queue_time_seconds": "From entering the engine to first running.",
    "request_inference_time_seconds": "From first running to the last token.",
    "request_prefill_time_seconds": "From first running to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
}
_SIZES = {
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in a completion.",
    "iteration_tokens_total": "Tokens in one step.",
    "request_params_n": "A request's n.",
    "request_params_max_tokens": "A request's max_tokens.",
}
_COUNTS = {
    "prompt_tokens": "Prompt tokens read.",
    "prompt_tokens_cached": "Prompt tokens that came from the prefix cache.",
    "generation_tokens": "Tokens generated.",
}
_PAGING_COUNTS = {
    "expert_queries": "Times that a step asked for a paged expert.",
    "expert_hits": "Those that found it in a slot.",
    "expert_prefetch_hits": "Those that found its read begun on a guess.",
    "paged_read_bytes": "Bytes of weights read from disk.",
}
_ENGINE_COUNTS = {
    "num_preemptions": "Sequences set back to free their KV cache.",
    "prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Tokens found in the prefix cache.",
    "mm_cache_queries": "Items looked up in the media cache.",
    "mm_cache_hits": "Items found in the media cache.",
}


class Metrics:
    def __init__(self, async_engine: AsyncEngine, queue: RequestQueue, model_name: str) -> None:
        self.memory: Mapping[str, int] = {}
        """Live bytes by category. The caller refreshes it before each scrape."""
        self.registry = registry = CollectorRegistry()
        self._async_engine, self._queue = async_engine, queue
        self._labels = labels = (model_name, "0")
        sizes = _one_two_five(async_engine.engine.plan.max_model_len)
        self.histograms = {
            name: Histogram(
                f"vllm:{name}", text, _LABELS, registry=registry, buckets=buckets
            ).labels(*labels)
            for names, buckets in ((_TIMES, _SECONDS), (_SIZES, sizes))
            for name, text in names.items()
        }
        self.counters = {
            name: Counter(f"vllm:{name}", text, _LABELS, registry=registry).labels(*labels)
            for name, text in _COUNTS.items()
        }
        finished = Counter(
            "vllm:request_success",
            "Completions that ended, by the reason.",
            (*_LABELS, "finished_reason"),
            registry=registry,
        )
        self.finished = {
            reason: finished.labels(*labels, reason)
            for reason in ("stop", "length", "repetition", "abort", "error")
        }
        ProcessCollector(registry=registry)
        registry.register(self)
        async_engine.on_step = self.histograms["iteration_tokens_total"].observe

    def collect(self) -> Iterator[Metric]:
        """The figures that are read, rather than counted here."""
        stats, plan, queue = self._async_engine.stats, self._async_engine.engine.plan, self._queue
        for name, text, value in (
            ("vllm:num_requests_running", "Running sequences.", stats.num_requests_running),
            ("vllm:num_requests_waiting", "Waiting sequences.", stats.num_requests_waiting),
            ("vllm:kv_cache_usage_perc", "KV cache in use, 0 to 1.", stats.kv_cache_usage_perc),
            ("snugllm:queued_requests", "Requests that the server holds.", queue.num_requests),
            ("snugllm:memory_planned_bytes", "The plan's peak.", plan.peak_bytes),
        ):
            gauge = GaugeMetricFamily(name, text, labels=_LABELS)
            gauge.add_metric(self._labels, value)
            yield gauge
        for name, text in _ENGINE_COUNTS.items():
            counter = CounterMetricFamily(f"vllm:{name}", text, labels=_LABELS)
            counter.add_metric(self._labels, getattr(stats, name))
            yield counter
        for name, text in _PAGING_COUNTS.items():
            counter = CounterMetricFamily(f"snugllm:{name}", text, labels=_LABELS)
            counter.add_metric(self._labels, getattr(stats, name))
            yield counter
        for name, value in stats.drafts._asdict().items() if stats.drafts else ():
            by_place = isinstance(value, tuple)
            names = (*_LABELS, "position")[: len(_LABELS) + by_place]
            counter = CounterMetricFamily(f"vllm:spec_decode_{name}", "Speculation.", labels=names)
            for place, count in enumerate(value if by_place else [value]):
                counter.add_metric((*self._labels, str(place))[: len(names)], count)
            yield counter
        refused = CounterMetricFamily("snugllm:requests_refused", "429s given.", labels=_LABELS)
        refused.add_metric(self._labels, queue.num_refused)
        yield refused
        memory = GaugeMetricFamily(
            "snugllm:memory_bytes", "Memory in use.", labels=(*_LABELS, "category")
        )
        for category, num_bytes in self.memory.items():
            memory.add_metric((*self._labels, category.removesuffix("_bytes")), num_bytes)
        yield memory
        settings = {
            "engine": "0",
            "block_size": plan.block_size,
            "cache_dtype": plan.kv_cache_dtype,
            "enable_prefix_caching": self._async_engine.engine.args.enable_prefix_caching,
            "kv_cache_memory_bytes": plan.kv_cache_bytes,
            "num_gpu_blocks": sum(plan.num_blocks),
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "KV settings.", labels=list(settings))
        info.add_metric([str(each) for each in settings.values()], 1)
        yield info


class RequestTimer:
    """Records one prompt's completions as their deltas arrive."""

    def __init__(self, metrics: Metrics, request: Request, arrival_time: float) -> None:
        self._metrics, self._request = metrics, request
        self._arrival_time, self._queued_time = arrival_time, time.monotonic()
        self._num_open = request.params.n
        self._started = False
        # By completion: when its first and last tokens came, and how many it has.
        self._progress: dict[int, tuple[float, float, int]] = {}

    def record(self, delta: Delta) -> None:
        metrics, now = self._metrics, time.monotonic()
        if not self._started:
            self._started = True
            metrics.counters["prompt_tokens"].inc(len(self._request.prompt_token_ids))
            metrics.counters["prompt_tokens_cached"].inc(delta.num_cached_tokens)
            metrics.histograms["request_params_n"].observe(self._request.params.n)
        first, last, num_tokens = self._progress.pop(delta.index, (now, now, 0))
        if num_tokens:
            metrics.histograms["inter_token_latency_seconds"].observe(now - last)
        else:
            metrics.histograms["time_to_first_token_seconds"].observe(now - self._arrival_time)
        num_tokens += len(delta.token_ids)
        metrics.counters["generation_tokens"].inc(len(delta.token_ids))
        if delta.finish_reason is None:
            self._progress[delta.index] = (first, now, num_tokens)
            return
        self._num_open -= 1
        metrics.finished[delta.finish_reason].inc()
        scheduled = delta.scheduled_time
        for name, value in {
            "e2e_request_latency_seconds": now - self._arrival_time,
            "request_time_per_output_token_seconds": (now - first) / max(num_tokens - 1, 1),
            "request_queue_time_seconds": scheduled - self._queued_time,
            "request_inference_time_seconds": now - scheduled,
            "request_prefill_time_seconds": first - scheduled,
            "request_decode_time_seconds": now - first,
            "request_prompt_tokens": len(self._request.prompt_token_ids),
            "request_generation_tokens": num_tokens,
            "request_params_max_tokens": self._request.max_tokens,
        }.items():
            metrics.histograms[name].observe(value)

    def end(self, reason: str) -> None:
        """Counts the completions that never finished."""
        self._metrics.finished[reason].inc(self._num_open)
        self._num_open = 0


def _one_two_five(limit: int) -> Sequence[int]:
    steps = (step * 10**power for power in range(len(str(limit))) for step in (1, 2, 5))
    return [each for each in steps if each <= limit]
