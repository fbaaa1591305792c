"""Draws a plan as text. It needs no library, since every start-up logs it."""

from __future__ import annotations

import json
import shlex
from typing import TYPE_CHECKING

from snugllm.config.sizes import format_size
from snugllm.config.speculation import SHORTHANDS

if TYPE_CHECKING:
    from snugllm.memory.memory_plan import MemoryPlan

_BAR_WIDTH = 32
_ROWS = {
    "runtime_bytes": "runtime",
    "weights_bytes": "weights",
    "kv_cache_bytes": "KV cache",
    "activation_bytes": "activations",
    "logits_bytes": "logits",
    "media_bytes": "media",
    "graph_bytes": "graphs",
    "request_bytes": "requests",
    "loading_bytes": "loading",
}
_HIDDEN_WHEN_EMPTY = ("request_bytes", "loading_bytes")


def draw_table(
    plan: MemoryPlan,
    *,
    blocks: bool = False,
    flags: bool = False,
    speeds: tuple[float, float] | None = None,
) -> str:
    """`blocks` draws bars in eighths of a cell, not ASCII. `flags` spells advice for a shell."""
    lines = [f"Memory plan for {describe_run(plan)}", "", *_headline(plan, speeds), ""]
    for name, label in _ROWS.items():
        num_bytes = getattr(plan, name)
        if num_bytes or name not in _HIDDEN_WHEN_EMPTY:
            bar = _bar(num_bytes / plan.peak_bytes, blocks)
            remark = "(estimate)" if num_bytes and name in plan.estimates else ""
            if name == "weights_bytes" and plan.active_weights_bytes < num_bytes:
                remark = f"({format_size(plan.active_weights_bytes)} active)"
            if name == "weights_bytes" and plan.draft_bytes:
                remark = f"({format_size(plan.draft_bytes)} for the draft model)"
            lines.append(_row(label, num_bytes, f"{bar} {remark}".strip()))
    lines.append(_row("peak", plan.peak_bytes, ""))
    if plan.needed_bytes != plan.peak_bytes:
        lines.append(_row("all ranks", plan.needed_bytes, ""))
    lines.append(_row("limit", plan.limit_bytes, plan.limit_source))
    if plan.host_bytes:
        lines.append(_row("host RAM", plan.host_bytes, "beside the GPU (estimate)"))
    lines += ["", *_capacity(plan), *plan.notes]
    if plan.fits:
        lines.append(f"It fits, with {format_size(plan.limit_bytes - plan.needed_bytes)} to spare.")
    else:
        lines += ["", f"It does not fit. {explain_misfit(plan, flags=flags)}"]
    return "\n".join(lines)


def explain_misfit(plan: MemoryPlan, *, flags: bool = False) -> str:
    if not plan.advice:
        return f"{plan.problem}\nNo engine argument makes up the difference."
    lines = [f"{plan.problem}", "Any one of these makes it fit:"]
    for advice in plan.advice:
        shown = [(name, value) for name, value in advice.args.items() if name not in SHORTHANDS]
        if flags:
            change = " ".join(_flag(name, value) for name, value in shown)
        else:
            change = ", ".join(f"{name}={value!r}" for name, value in shown)
        saving = format_size(advice.saves_bytes) if advice.saves_bytes else "nothing"
        lines.append(f"  {change}  (saves {saving})  {advice.cost}")
    return "\n".join(lines)


def _flag(name: str, value: object) -> str:
    flag = "--" + name.replace("_", "-")
    if value is None:
        return f"(no {flag})"
    if value is True:
        return flag
    return f"{flag} {shlex.quote(value if isinstance(value, str) else json.dumps(value))}"


def _headline(plan: MemoryPlan, speeds: tuple[float, float] | None) -> list[str]:
    rows = [_row("to start", plan.start_bytes, "the smallest budget that these settings run in")]
    if plan.fits and plan.model().pools:
        rows.append(_row("at most", plan.needed_bytes, "with the longest inputs"))
    elif plan.fits and plan.device == "cpu":
        rows += [
            _row("a chat", plan.chat_bytes, f"in use with {plan.chat_tokens:,} tokens of context"),
            _row(
                "at most",
                plan.needed_bytes,
                "with every cache full. They fill as they are used.",
            ),
        ]
    elif plan.fits:
        rows.append(_row("it takes", plan.needed_bytes, "from the start, and never more"))
    if speeds is not None:
        least, usual = (f"{float(f'{each:.2g}'):g}" for each in speeds)
        read = format_size(plan.token_read_bytes)
        rows.append(f"  {'speed':<12}{usual:>9}  tokens/s or so in one chat: each reads {read}")
        if least != usual:
            rows.append(f"  {'as low as':<12}{least:>9}  if its experts are chosen evenly")
    return rows


def describe_run(plan: MemoryPlan) -> str:
    where = plan.device
    if plan.device == "cpu":
        where += " through torch" * (plan.backend == "torch")
        where += f", {plan.num_threads} thread" + "s" * (plan.num_threads > 1)
    if plan.tensor_parallel_size > 1:
        where += f", for the largest of {plan.tensor_parallel_size} ranks"
    return f"{plan.model_name} on {where}"


def _row(label: str, num_bytes: int, remark: str) -> str:
    return f"  {label:<12}{format_size(num_bytes) if num_bytes else '-':>9}  {remark}".rstrip()


def _bar(share: float, blocks: bool) -> str:
    if not share:
        return ""
    if not blocks:
        return "#" * round(share * _BAR_WIDTH) or "."
    whole, eighths = divmod(max(1, round(share * _BAR_WIDTH * 8)), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _capacity(plan: MemoryPlan) -> list[str]:
    lines = [
        f"The {plan.kv_cache_dtype} KV cache holds {plan.kv_cache_tokens:,} tokens at "
        f"{format_size(plan.kv_bytes_per_token)} each: "
        f"{plan.kv_cache_sequences:.1f} full-length sequences.",
        f"max_model_len={plan.max_model_len}, max_num_seqs={plan.max_num_seqs}, "
        f"max_num_batched_tokens={plan.max_num_batched_tokens}",
    ]
    if plan.state_slots:
        lines.insert(
            1,
            f"Its slots of recurrent state, for running sequences and snapshots: "
            f"{plan.state_slots:,} of {format_size(plan.state_bytes_per_slot)}.",
        )
    if plan.model().pools:
        lines[0] = "A pooling model reads each input whole, and has no KV cache."
    if room := plan.model().adapters:
        lines.append(
            f"The weights include {format_size(plan.adapter_bytes)} for adapters: "
            f"max_loras={room.num_slots}, max_lora_rank={room.max_rank}."
        )
    if sizes := plan.cudagraph_capture_sizes:
        lines.append(f"CUDA graphs for decoding: {len(sizes)}, for up to {sizes[-1]} sequences.")
    for limit in plan.media.limits if plan.media else ():
        counts = ((limit.max_pixels, "pixels"), (limit.max_tokens, "tokens"))
        most = [f"{count:,} {unit}" for count, unit in counts if count]
        each = ", ".join([*most, format_size(limit.item_bytes)])
        amount = f"{limit.count} in a prompt, each up to {each}" if limit.count else "off"
        lines.append(f"{limit.modality}: {amount}.")
    if plan.media:
        lines.append(f"The media cache holds {format_size(plan.mm_processor_cache_bytes)}.")
    return lines
