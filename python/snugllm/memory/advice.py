"""Finds changes to the arguments that make a plan fit, and plans again to prove each one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from snugllm.config import load_model_config
from snugllm.config.model_config import with_speculation
from snugllm.config.speculation import SHORTHANDS
from snugllm.errors import SnugError
from snugllm.media.footprint import media_savings
from snugllm.memory.paging import PagingFitter
from snugllm.memory.pricing.costs import Costs
from snugllm.memory.pricing.runtime import MIB
from snugllm.record import record

Change = dict[str, Any]
Ladder = list[Change]
"""Changes to one setting, mildest first."""

_GIB = 1 << 30
# Free memory moves, and advice must still hold when it is followed a minute later.
_DEPENDABLE_SHARE = 0.97
_MOST_RANKS = 8
_METHODS = ("int8", "int6", "int5", "int4", "int3")
# By the setting, or by the setting and its value. docs/quantization.md has the measurements.
_PRICES = {
    "quantization=int8": "8-bit weights lose almost no quality",
    "quantization=int6": "6-bit weights lose very little quality",
    "quantization=int5": "5-bit weights lose a little quality",
    "quantization=int4": "4-bit weights lose some quality",
    "quantization=int3": "3-bit weights lose much quality",
    "weight_paging": "experts and tables are read from disk as needed",
    "weight_paging=all": "every step reads weights from disk, which suits batch jobs",
    "kv_cache_dtype=int8": "an int8 cache loses almost no quality",
    "kv_cache_dtype=fp8": "an fp8 cache loses a little quality",
    "kv_cache_dtype": "slightly other logprobs",
    "dtype": "slightly other logprobs",
    "speculative_config=None": "with no speculation of any kind, answers come more slowly",
    "speculative_config": "a 4-bit draft model is right a little less often",
    "max_loras": "requests for other adapters wait",
    "max_num_seqs": "fewer requests at once",
    "max_num_batched_tokens": "long prompts are read more slowly",
    "max_queued_bytes": "a shorter queue, and smaller requests",
    "mm_processor_cache_gb": "repeated media are decoded again",
    "limit_mm_per_prompt": "fewer or smaller media",
    "mm_processor_kwargs": "less detail in media",
    "language_model_only": "no media",
    "compilation_config": "large batches are slower",
    "enforce_eager": "every step is slower",
    "cpu_offload_gb": "every step is much slower",
}


@record
class Advice:
    """One way to make a configuration fit."""

    args: Mapping[str, Any]
    """Engine arguments to lay over the present ones."""
    saves_bytes: int
    """How much less it needs at the least. 0 for a change that allows more memory instead."""
    max_model_len: int = 0
    """The context that the engine then has."""
    cost: str = ""
    """What is given up, in words."""

    def __getitem__(self, key: str) -> Any:
        """Reads like its entry in the plan's JSON."""
        return vars(self)[key]


def find_advice(fitter: PagingFitter) -> tuple[Advice, ...]:
    return _Adviser(fitter).advise()


class _Adviser:
    def __init__(self, fitter: PagingFitter) -> None:
        self._fitter, self._costs, self._args = fitter, fitter.costs, fitter.costs.args
        self._least = fitter.least()
        self._needed = self._costs.target.needed_bytes(self._costs.estimates(self._least))

    def advise(self) -> tuple[Advice, ...]:
        limits = [ladder for ladder in self._limits() if ladder]
        trades = [ladder for ladder in self._trades() if ladder]
        found = [self._first(ladder) for ladder in limits]
        if not any(found):
            found.append(self._combine({}, limits))
        for ladder in trades:
            found.append(self._first(ladder) or self._first_combined(ladder, limits))
        if not any(found):
            found.append(self._combine({}, [*limits, *trades]))
        if not any(found):
            found.append(
                self._first_combined([{"weight_paging": "all"}], limits)
                or self._try({"weight_paging": "all"})
                or self._combine({"weight_paging": "all"}, [*limits, *trades])
            )
        found += [self._first(ladder) for ladder in self._allowances()]
        distinct = (each for i, each in enumerate(found) if each and each not in found[:i])
        return tuple(map(self._priced, distinct))

    def _priced(self, advice: Advice) -> Advice:
        """A change that only just fits leaves a short context, whatever else it costs."""
        length = PagingFitter(self._costs_with(advice.args)).fit().max_model_len
        prices = [_PRICES.get(f"{n}={v}", _PRICES.get(n)) for n, v in advice.args.items()]
        cost = "; ".join([f"a context of {length:,} tokens", *dict.fromkeys(filter(None, prices))])
        return replace(advice, max_model_len=length, cost=cost)

    def _costs_with(self, change: Mapping[str, Any]) -> Costs:
        before, args = self._costs, self._args.replace(**change)
        is_new = "dtype" in change
        config = load_model_config(args) if is_new else with_speculation(args, before.config)
        return Costs(args, config, before.site, before.serving, before.traces)

    def _try(self, change: Change) -> Advice | None:
        """Plans again with a change. One that this model or device refuses is no advice."""
        try:
            costs = self._costs_with(change)
            target = costs.target
            if target.available_bytes is not None:
                dependable = int(target.available_bytes * _DEPENDABLE_SHARE)
                costs.target = replace(target, limit_bytes=min(target.limit_bytes, dependable))
            fitter = PagingFitter(costs)
            least = fitter.least()
            if fitter.problem(least):
                return None
        except SnugError:
            return None
        return Advice(change, max(0, self._needed - target.needed_bytes(costs.estimates(least))))

    def _first(self, ladder: Iterable[Change]) -> Advice | None:
        return next(filter(None, map(self._try, ladder)), None)

    def _first_combined(self, ladder: Ladder, limits: list[Ladder]) -> Advice | None:
        for change in ladder:
            # A trade that the lossless limits make needless is not worth offering beside them.
            if (advice := self._combine(change, limits)) and len(advice.args) > len(change):
                rest = {name: value for name, value in advice.args.items() if name not in change}
                return None if self._try(rest) else advice
        return None

    def _combine(self, fixed: Change, ladders: list[Ladder]) -> Advice | None:
        """Takes every ladder to its end, then eases each as far as still fits, last to first."""
        steps = [ladder[-1] for ladder in ladders]

        def merged(index: int, step: Change) -> Change:
            parts = [fixed, *steps[:index], step, *steps[index + 1 :]]
            return {name: value for part in parts for name, value in part.items()}

        # A ladder's last step may be one that this model refuses, so those are eased first.
        for index, ladder in enumerate(ladders):
            steps[index] = next((each for each in reversed(ladder) if self._valid(each)), {})
        best = self._try(merged(0, steps[0])) if steps else None
        for index in reversed(range(len(ladders))) if best else ():
            for step in ({}, *ladders[index]):
                if advice := self._try(merged(index, step)):
                    best, steps[index] = advice, step
                    break
        return best

    def _valid(self, change: Change) -> bool:
        try:
            self._costs_with(change)
        except SnugError:
            return False
        return True

    def _limits(self) -> Iterator[Ladder]:
        """Changes that leave the output as it is, for the requests that are still accepted."""
        args, least, ceiling = self._args, self._least, self._fitter.ceiling
        yield [{"max_model_len": each} for each in _falling(least.max_model_len, 128)]
        if ceiling.setting == "kv_cache_memory_bytes":
            sizes = _falling((ceiling.num_bytes or 0) // MIB, 1)
            yield [{"kv_cache_memory_bytes": each * MIB} for each in sizes] + [
                {"kv_cache_memory_bytes": None}
            ]
        if ceiling.num_blocks:
            yield [{"num_gpu_blocks_override": None}]
        if args.max_num_seqs or ceiling.setting:
            yield [{"max_num_seqs": each} for each in _falling(least.max_num_seqs, 1)]
        if args.max_num_batched_tokens:
            steps = _falling(args.max_num_batched_tokens, 32)
            yield [{"max_num_batched_tokens": each} for each in steps]
        if not args.enable_chunked_prefill:
            yield [{"enable_chunked_prefill": True}]
        if speculation := args.speculation:
            kept = {**speculation.draft, "num_speculative_tokens": speculation.most_tokens}
            rounded = {"speculative_config": kept | {"quantization": "int4"}}
            without = dict.fromkeys(("speculative_config", *SHORTHANDS))
            yield [rounded, without] if speculation.draft else [without]
        if args.enable_lora:
            yield [{"max_loras": each} for each in _falling(args.max_loras, 1)]
        if args.max_queued_bytes:
            sizes = _falling(least.max_queued_bytes // MIB, 8)
            yield [{"max_queued_bytes": each * MIB} for each in sizes]
        if self._costs.media(least.max_model_len):
            if cache := least.mm_processor_cache_bytes:
                smaller = (each for each in (8, 4, 2, 1, 0.5, 0.25, 0.1, 0) if each * _GIB < cache)
                yield [{"mm_processor_cache_gb": each} for each in smaller]
            yield media_savings(args, self._costs.config)
        graphs = self._costs.settings(least, 0).compilation
        if graphs and (largest := graphs.max_cudagraph_capture_size):
            mode = {"mode": int(graphs.mode or 0)}
            counts = range((largest - 1).bit_length(), 0, -1)
            yield [
                {
                    "compilation_config": {
                        **mode,
                        "cudagraph_capture_sizes": [1 << i for i in range(n)],
                    }
                }
                for n in counts
            ] + [{"enforce_eager": True}]

    def _trades(self) -> Iterator[Ladder]:
        """Changes that cost quality, speed or hardware."""
        args, costs = self._args, self._costs
        if costs.kv_type in ("float32", "float16", "bfloat16"):
            types = ("float16", "int8", "fp8") if costs.kv_type == "float32" else ("int8", "fp8")
            yield [{"kv_cache_dtype": each} for each in types]
        if args.weight_paging == "none":
            yield [{"weight_paging": "auto"}]
        if costs.config.dtype == "float32":
            yield [{"dtype": "bfloat16"}]
        # The best that fits, and int4 beside it, which leaves more room and is the fastest.
        methods = (
            _METHODS[_METHODS.index(args.quantization) + 1 :]
            if args.quantization in _METHODS
            else _METHODS
        )
        yield [{"quantization": each} for each in methods]
        if "int4" in methods:
            yield [{"quantization": "int4"}]
        # Local ranks on a CPU share one budget, so more of them would only add to it.
        size = args.tensor_parallel_size
        if costs.target.on_cuda or args.distributed_executor_backend == "ray":
            yield [{"tensor_parallel_size": each} for each in range(size + 1, _MOST_RANKS + 1)]
        elif size > 1:
            yield [{"tensor_parallel_size": each} for each in range(size - 1, 0, -1)]
        if costs.target.on_cuda:
            short = (self._needed - costs.target.limit_bytes) / _GIB
            first = math.ceil(args.cpu_offload_gb + max(short, 0.1))
            yield [{"cpu_offload_gb": each} for each in (first, first + 1, first + 2)]
        elif args.backend == "torch":
            yield [{"backend": "native"}]

    def _allowances(self) -> Iterator[Ladder]:
        """Changes that allow more memory."""
        costs, ceiling = self._costs, self._fitter.ceiling
        kv_bytes = max(costs.kv_bytes(self._least))
        more: Change = {}
        if ceiling.num_bytes is not None and kv_bytes > ceiling.num_bytes:
            more = {"kv_cache_memory_bytes": math.ceil(kv_bytes / MIB) * MIB}
            yield [more]
        needed = max(self._needed, self._fitter.start_bytes(), ceiling.num_bytes or 0)
        if costs.target.budget_bytes is not None and needed > costs.target.budget_bytes:
            more = {**more, "memory_budget": f"{math.ceil(needed / (16 * MIB)) * 16}MiB"}
            if self._args.gpu_memory_utilization is None:
                yield [more]
        if costs.target.on_cuda and self._args.memory_budget is None:
            yield [{"gpu_memory_utilization": each / 100} for each in range(10, 100, 5)]


def _falling(start: int, least: int) -> list[int]:
    """Round numbers below `start`: powers of two, and those half as large again."""
    numbers = {factor << shift for shift in range(start.bit_length()) for factor in (1, 3)}
    return sorted((each for each in numbers if least <= each < start), reverse=True)
