"""Makes a `MemoryPlan`, from config.json and the small files beside it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from snugllm.config import EngineArgs, ModelConfig, load_model_config
from snugllm.config.sizes import format_size
from snugllm.memory.advice import find_advice
from snugllm.memory.estimate import Estimate, Sizes
from snugllm.memory.fitting import Fitter
from snugllm.memory.memory_plan import MemoryPlan
from snugllm.memory.paging import PagingFitter
from snugllm.memory.pricing import runtime
from snugllm.memory.pricing.costs import Costs, Traces
from snugllm.memory.pricing.extras import adapter_bytes
from snugllm.memory.pricing.kv_pools import KV_SPACE, Pools, count_snapshots
from snugllm.memory.probe.machine import Machine, probe_machine
from snugllm.memory.probe.target import Site
from snugllm.memory.speed import CHAT_TOKENS, Reads

_TORCH_ESTIMATES = (
    "runtime_bytes",
    "activation_bytes",
    "logits_bytes",
    "media_bytes",
    "graph_bytes",
)
_QUEUED_REQUESTS = 256
_MOST_BUDGET_MIB = 1 << 20
_AT_LEAST = ("Sizes that were left unset are shown at their smallest.",)


def plan(model: str, *, serving: bool = False, **engine_args: Any) -> MemoryPlan:
    """The memory that `LLM(model, **engine_args)` would take. No weight is downloaded or read.

    With `serving`, the plan is that of `snugllm serve` and `AsyncLLM`. A `memory_budget` may
    describe another machine: with `device="cuda"` it needs neither a GPU nor torch.
    """
    return make_plan(EngineArgs.create(model=model, **engine_args), serving=serving, starting=False)


def make_plan(
    args: EngineArgs,
    config: ModelConfig | None = None,
    *,
    serving: bool = False,
    starting: bool = True,
    machine: Machine | None = None,
) -> MemoryPlan:
    """`starting` says that the plan will run here, so that it is held to what this machine has."""
    site = Site(machine or probe_machine(), starting)
    costs = Costs(args, config or load_model_config(args), site, serving, {})
    fitter = PagingFitter(costs)
    sizes = fitter.fit()
    problem = fitter.problem(sizes)
    advice = find_advice(fitter) if problem else ()

    target, ranks, groups = costs.target, costs.estimates(sizes), costs.model.kv_groups
    largest = max(range(len(ranks)), key=lambda rank: ranks[rank].peak_bytes)
    settings = tuple(costs.settings(sizes, rank) for rank in range(len(ranks)))
    graphs = settings[0].compilation
    own = [index for index, group in enumerate(groups) if not group.cross_tokens]
    unbounded = [index for index in own if not groups[index].window] or own
    queued = args.max_queued_requests
    chat_tokens = min(CHAT_TOKENS, sizes.max_model_len)
    reads = Reads.of(costs, largest, _borrowed_bytes(costs, sizes, 0))
    footprint = costs.footprints[largest]
    adapters = adapter_bytes(footprint.model, settings[largest])
    return MemoryPlan(
        model_name=args.model,
        fits=problem is None,
        problem=problem,
        advice=advice,
        notes=(
            *target.notes,
            *_ignored(fitter),
            *fitter.notes(),
            *(_AT_LEAST if problem else _fitted(fitter, sizes)),
        ),
        peak_bytes=ranks[largest].peak_bytes,
        **asdict(ranks[largest]),
        paged_bytes=costs.paging.disk_bytes if costs.paging else 0,
        download_bytes=fitter.disk.download_bytes,
        packed_bytes=fitter.disk.packed_bytes if costs.paging else 0,
        active_weights_bytes=footprint.weights_bytes + adapters - footprint.idle_bytes,
        adapter_bytes=adapters,
        draft_bytes=costs.draft.footprints[0].weights_bytes if costs.draft else 0,
        estimates=_estimates(costs),
        structured_outputs_bytes=fitter.grammar_bytes(sizes),
        start_bytes=fitter.start_bytes(),
        chat_bytes=_chat_bytes(costs, sizes, ranks, chat_tokens),
        chat_tokens=chat_tokens,
        token_read_bytes=reads.total_bytes(chat_tokens // 2),
        needed_bytes=target.needed_bytes(ranks),
        limit_bytes=target.limit_bytes,
        limit_source=target.limit_source,
        kv_bytes_per_token=sum(costs.kv_bytes_per_token[largest][index] for index in own),
        kv_cache_tokens=costs.block_size * min((sizes.num_blocks[i] for i in unbounded), default=0),
        kv_cache_sequences=Pools(costs, sizes).count_sequences(),
        kv_cache_dtype=costs.kv_type,
        block_size=costs.block_size,
        num_blocks=sizes.num_blocks,
        state_slots=sizes.state_slots,
        state_bytes_per_slot=costs.state_bytes[largest],
        device=target.device,
        backend=target.backend,
        tensor_parallel_size=len(ranks),
        num_threads=settings[0].num_threads,
        max_model_len=sizes.max_model_len,
        max_num_seqs=sizes.max_num_seqs,
        max_num_batched_tokens=sizes.max_num_batched_tokens,
        cudagraph_capture_sizes=tuple(graphs.cudagraph_capture_sizes or ()) if graphs else (),
        mm_processor_cache_bytes=sizes.mm_processor_cache_bytes,
        max_queued_requests=(
            max(_QUEUED_REQUESTS, 2 * sizes.max_num_seqs) if queued is None else queued
        ),
        max_queued_bytes=sizes.max_queued_bytes,
        media=costs.media(sizes.max_model_len),
        ranks=tuple(ranks),
        _sequence_pool_bytes=runtime.sequence_pool_bytes(sizes, costs.block_size),
        _context_is_fitted=_context_is_fitted(costs, sizes),
        _grammar_shortfall=fitter.grammar_shortfall(sizes),
        _reads=reads,
        _paged_file=fitter.disk.sample_file() if costs.paging else None,
        _footprints=tuple(costs.footprints),
        _settings=settings,
        _draft=costs.draft_plan(sizes),
    )


def budget_for_context(
    args: EngineArgs, config: ModelConfig, num_tokens: int, *, serving: bool = False
) -> str:
    """As a command's flags, what would give a context that was fitted at least this length."""
    num_tokens = min(num_tokens, config.max_position)
    site = Site(probe_machine(), starting=False)
    traces: Traces = {}

    def suffices(mebibytes: int) -> bool:
        changed = args.replace(memory_budget=mebibytes << 20, gpu_memory_utilization=None)
        fitter = PagingFitter(Costs(changed, config, site, serving, traces))
        sizes = fitter.fit()
        return sizes.max_model_len >= num_tokens and not fitter.problem(sizes)

    # A smaller budget can give more context, by paging weights that this one holds.
    too_little = Costs(args, config, site, serving, traces).target.limit_bytes >> 20
    enough = too_little + 128
    while not suffices(enough):
        if enough > _MOST_BUDGET_MIB:  # The KV cache's own ceiling is what cuts it.
            return f"--max-model-len {num_tokens}, and a --memory-budget or KV cache to match"
        too_little, enough = enough, 2 * enough
    while enough - too_little > 1:
        middle = (too_little + enough) // 2
        too_little, enough = (too_little, middle) if suffices(middle) else (middle, enough)
    return f"--memory-budget {enough}MiB"


def _context_is_fitted(costs: Costs, sizes: Sizes) -> bool:
    return (costs.args.max_model_len or -1) < 0 and sizes.max_model_len < costs.config.max_position


def _chat_bytes(costs: Costs, sizes: Sizes, ranks: Sequence[Estimate], num_tokens: int) -> int:
    """Pages are committed on use, so the rest of each ceiling costs nothing yet."""
    if not costs.target.on_cuda:
        kv_bytes = costs.kv_bytes(_chat_sizes(costs, sizes, num_tokens))
        unused = dict.fromkeys(("logits_bytes", "media_bytes", "request_bytes", "loading_bytes"), 0)
        ranks = [
            replace(rank, kv_cache_bytes=each, **unused)
            for rank, each in zip(ranks, kv_bytes, strict=True)
        ]
    unheld = costs.paging.disk_bytes - costs.paging.pool_bytes if costs.paging else 0
    borrowed = min(_borrowed_bytes(costs, sizes, num_tokens), max(unheld, 0))
    return costs.target.needed_bytes(ranks) + borrowed


def _chat_sizes(costs: Costs, sizes: Sizes, num_tokens: int) -> Sizes:
    chat = Pools(costs, replace(sizes, max_model_len=num_tokens)).at(0)
    # Over its turns a chat leaves as many snapshots as the cache may keep.
    slots = 1 + count_snapshots(sizes.state_slots, sizes.max_num_seqs)
    slots = min(sizes.state_slots, slots if costs.args.enable_prefix_caching else 1)
    return replace(chat, state_slots=slots)


def _borrowed_bytes(costs: Costs, sizes: Sizes, num_tokens: int) -> int:
    """What paged experts may take of the KV cache's room, during a chat of this length."""
    if not (costs.paging and costs.paging.borrows):
        return 0
    chat = _chat_sizes(costs, sizes, max(num_tokens, 1))
    idle = costs.kv_bytes(sizes)[0] - costs.kv_bytes(chat)[0]
    return max(0, idle)


def _estimates(costs: Costs) -> tuple[str, ...]:
    if costs.target.backend == "torch":
        return _TORCH_ESTIMATES
    return ("runtime_bytes",) if costs.args.distributed_executor_backend == "ray" else ()


def _ignored(fitter: Fitter) -> Iterator[str]:
    setting = fitter.ceiling.setting
    if fitter.costs.model.pools:
        return
    if fitter.costs.args.kv_cache_memory_bytes and setting != "kv_cache_memory_bytes":
        yield f"{setting} takes the place of kv_cache_memory_bytes."
    if fitter.costs.target.on_cuda and os.environ.get(KV_SPACE):
        yield f"{KV_SPACE} has no effect on a GPU."


def _fitted(fitter: Fitter, sizes: Sizes) -> Iterator[str]:
    """Says how each size that the user left unset differs from its default."""
    costs, default = fitter.costs, fitter.defaults(sizes.max_model_len)
    changes = []
    longest = costs.config.max_position
    if _context_is_fitted(costs, sizes):
        changes.append(f"max_model_len from {longest:,} to {sizes.max_model_len:,}")
    for name, label, show in (
        ("max_num_seqs", "max_num_seqs", "{:,}".format),
        ("max_num_batched_tokens", "max_num_batched_tokens", "{:,}".format),
        ("max_queued_bytes", "max_queued_bytes", format_size),
        ("mm_processor_cache_bytes", "the media cache", format_size),
    ):
        before, after = getattr(default, name), getattr(sizes, name)
        if after < before:
            changes.append(f"{label} from {show(before)} to {show(after)}")
    kv_bytes = max(costs.kv_bytes(sizes))
    preferred = fitter.preferred
    if 0 < sizes.state_slots < sizes.max_num_seqs:
        yield (
            f"Each sequence needs a slot of recurrent state. No more than {sizes.state_slots:,} "
            "can run at once, unless the KV cache is larger."
        )
    if Pools(costs, sizes).is_full():
        if fitter.ceiling.setting:
            yield f"The KV cache is cut to the {format_size(kv_bytes)} that its sequences can use."
    elif not fitter.ceiling.setting and preferred and kv_bytes != max(costs.kv_bytes(preferred)):
        changes.append(f"the KV cache to {format_size(kv_bytes)}")
    if changes:
        yield f"Fitted to memory: {'; '.join(changes)}."
