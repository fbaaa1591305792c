# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Attention over the paged cache, with an online softmax, so that no score matrix is stored.

Prefill gives a program a tile of one sequence's rows and one query head. Decode has too few rows
to fill a GPU that way: a program takes all the query heads of one KV head and a share of the
context, and a second kernel merges the shares.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import fp8, launching
from snugllm.backends.torch.kernels.kv_write import Cache
from snugllm.backends.torch.kernels.launching import (
    admit_next,
    await_previous,
    launch,
    leave,
    take_turn,
)
from snugllm.backends.torch.step.paging import TILE_ROWS, Paging
from snugllm.backends.torch.storage.kv_cache import KVLayer
from snugllm.record import record

# Enough programs for about four to each multiprocessor of a large GPU.
_TARGET_PROGRAMS = 512
_MOST_SPLITS = 64


@record
class _Shape:
    kv_type: str
    window: int
    cross_tokens: int
    block_size: int
    heads_per_kv: int
    head: int
    padded_head: int


class _Tiling(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int


@cache
def _tilings(head_bytes: int, is_float32: bool, kv_type: str) -> tuple[_Tiling, _Tiling]:
    """For prefill and decode, within the 99 KiB of shared memory that the smallest GPUs have."""
    # float32 has no use of the tensor cores, and larger tiles would not fit its registers.
    if head_bytes <= 256 and not is_float32:
        return _Tiling(TILE_ROWS, 64, 4, 3), _Tiling(16, 64, 2 if "fp8" in kv_type else 4, 2)
    if head_bytes <= 512 and not is_float32:
        return _Tiling(TILE_ROWS, 32, 4, 3), _Tiling(16, 32, 4, 3)
    return _Tiling(16, 16, 8, 1), _Tiling(16, 16, 8, 1)


def paged_attention(
    layer: KVLayer,
    queries: Tensor,
    paging: Paging,
    group: int,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    _, num_kv_heads, block_size, head_size = layer.keys.shape
    num_heads, padded_head = queries.shape[1] // head_size, max(16, launching.padded(head_size))
    reach = (layer.group.window or 0, layer.group.cross_tokens or 0)
    sharing = num_heads // num_kv_heads
    shape = _Shape(layer.kv_type, *reach, block_size, sharing, head_size, padded_head)
    head_bytes = padded_head * max(queries.element_size(), layer.keys.element_size())
    prefill, decode = _tilings(head_bytes, queries.dtype == torch.float32, layer.kv_type)
    out = queries.new_empty(queries.shape)
    shared = (
        out, queries, sinks, paging.positions, paging.last_visible, paging.tables,
        paging.table_starts[group], Cache.of(layer), queries.stride(0),
        scale * math.log2(math.e), shape,
    )  # fmt: skip
    if num_tiles := paging.tiles.shape[0]:
        launch(
            _prefill, (num_heads, num_tiles, TILE_ROWS // prefill.rows),
            *shared, paging.tiles, prefill.rows, prefill.keys, num_warps=prefill.num_warps,
            num_stages=prefill.num_stages,
        )  # fmt: skip
    if most_rows := paging.decodes.shape[0]:
        # How many shares there may be, of all rows together and of one.
        limits = (max(2, _TARGET_PROGRAMS // num_kv_heads), _MOST_SPLITS)
        num_shares = min(limits[0], most_rows * _MOST_SPLITS)
        sums = queries.new_empty((num_shares, num_heads, head_size), dtype=torch.float32)
        stats = queries.new_empty((num_shares, num_heads, 2), dtype=torch.float32)
        split = (paging.decodes, paging.num_decodes, sums, stats, *limits, decode.keys)
        launch(
            _decode, (max(most_rows, num_shares), num_kv_heads),
            *shared, *split, max(decode.rows, launching.padded(sharing)),
            num_warps=decode.num_warps, num_stages=decode.num_stages,
        )  # fmt: skip
        launch(
            _merge, (min(most_rows, limits[0] // 2), num_heads),
            out, sinks, paging.positions, paging.last_visible, shape, *split,
            num_warps=max(4, padded_head // 32),
        )  # fmt: skip
    return out


# A group's table starts lie after those of the other groups, however many sequences there are.
@triton.jit(do_not_specialize_on_alignment=["table_starts"])
def _prefill(
    out,
    queries,
    sinks,
    positions,
    last_visible,
    tables,
    table_starts,
    cache,
    query_stride,
    log2_scale,
    SHAPE: tl.constexpr,
    tiles,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    # A prompt's last tiles have the most keys, and so go first.
    head, tile = tl.program_id(0), tiles + 3 * (tl.num_programs(1) - 1 - tl.program_id(1))
    first_row, num_rows, sequence = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if tl.program_id(2) * ROWS >= num_rows:
        return
    # Lanes past the end of a short tile repeat its last row, and are not stored.
    lanes = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    rows = (first_row + tl.minimum(lanes, num_rows - 1)).to(tl.int64)
    dims = tl.arange(0, SHAPE.padded_head)[None, :]
    columns, real = head * SHAPE.head + dims, dims < SHAPE.head
    q = tl.load(queries + rows[:, None] * query_stride + columns, mask=real, other=0.0)
    first, last = _visible(positions + rows, last_visible + rows, SHAPE)
    table = tables + tl.load(table_starts + sequence)
    asked = (q, log2_scale, first[:, None], last[:, None], table, head // SHAPE.heads_per_kv)
    start, stop = tl.min(first, 0), tl.max(last, 0) + 1
    state = _blank(ROWS, SHAPE.padded_head)
    # Most keys are seen by every row, and need no mask.
    if SHAPE.window > 0:
        edge = tl.minimum(start + tl.cdiv(tl.max(first, 0) - start, KEYS) * KEYS, stop)
        state = _attend(state, asked, cache, start, edge, SHAPE, KEYS, True)
        start = edge
    edge = start + tl.maximum(tl.min(last, 0) + 1 - start, 0) // KEYS * KEYS
    state = _attend(state, asked, cache, start, edge, SHAPE, KEYS, False)
    total, peak, weight = _attend(state, asked, cache, edge, stop, SHAPE, KEYS, True)
    result = total / _with_sink(weight, peak, sinks, head)[:, None]
    targets = out + rows[:, None] * tl.num_programs(0) * SHAPE.head + columns
    tl.store(targets, result.to(out.dtype.element_ty), mask=real & (lanes[:, None] < num_rows))


@triton.jit(do_not_specialize_on_alignment=["table_starts"])
def _decode(
    out,
    queries,
    sinks,
    positions,
    last_visible,
    tables,
    table_starts,
    cache,
    query_stride,
    log2_scale,
    SHAPE: tl.constexpr,
    decodes,
    num_decodes,
    sums,
    stats,
    SHARES: tl.constexpr,
    SPLITS: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
):
    admit_next(EARLY)
    share, kv_head, count = tl.program_id(0), tl.program_id(1), tl.load(num_decodes)
    most_splits = _most_splits(count, SHARES, SPLITS)
    if share >= count * most_splits:
        leave(EARLY)
        return
    own = decodes + 2 * (share // most_splits)
    row, sequence = tl.load(own).to(tl.int64), tl.load(own + 1)
    first, last = _visible(positions + row, last_visible + row, SHAPE)
    length, num_splits = _cut(first, last, most_splits, KEYS)
    if share % most_splits >= num_splits:
        return
    start = first + share % most_splits * length
    table = tables + tl.load(table_starts + sequence)
    num_heads = tl.num_programs(1) * SHAPE.heads_per_kv
    lanes, dims = tl.arange(0, ROWS), tl.arange(0, SHAPE.padded_head)[None, :]
    heads = kv_head * SHAPE.heads_per_kv + tl.minimum(lanes, SHAPE.heads_per_kv - 1)
    columns, used = heads[:, None] * SHAPE.head + dims, lanes < SHAPE.heads_per_kv
    real = used[:, None] & (dims < SHAPE.head)
    await_previous(EARLY)
    q = tl.load(queries + row * query_stride + columns, mask=real, other=0.0)
    total, peak, weight = _attend(
        _blank(ROWS, SHAPE.padded_head), (q, log2_scale, first, last, table, kv_head), cache,
        start, tl.minimum(start + length, last + 1), SHAPE, KEYS, True,
    )  # fmt: skip
    if num_splits == 1:
        result = total / _with_sink(weight, peak, sinks, heads)[:, None]
        targets = out + row * num_heads * SHAPE.head + columns
        tl.store(targets, result.to(out.dtype.element_ty), mask=real)
    else:
        tl.store(sums + share * num_heads * SHAPE.head + columns, total, mask=real)
        tl.store(stats + 2 * (share * num_heads + heads), peak, mask=used)
        tl.store(stats + 2 * (share * num_heads + heads) + 1, weight, mask=used)


@triton.jit
def _merge(
    out,
    sinks,
    positions,
    last_visible,
    SHAPE: tl.constexpr,
    decodes,
    num_decodes,
    sums,
    stats,
    SHARES: tl.constexpr,
    SPLITS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
):
    admit_next(EARLY)
    index, head, num_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    count, row = tl.load(num_decodes), tl.load(decodes + 2 * index).to(tl.int64)
    most_splits = _most_splits(count, SHARES, SPLITS)
    first, last = _visible(positions + row, last_visible + row, SHAPE)
    _, num_splits = _cut(first, last, most_splits, KEYS)
    if (index >= count) | (num_splits == 1):
        leave(EARLY)
        return
    await_previous(EARLY)
    splits, dims = tl.arange(0, SPLITS), tl.arange(0, SHAPE.padded_head)
    places, used = (index * most_splits + splits) * num_heads + head, splits < num_splits
    peaks = tl.load(stats + 2 * places, mask=used, other=-1e30)
    weights = tl.load(stats + 2 * places + 1, mask=used, other=0.0)
    real = used[:, None] & (dims[None, :] < SHAPE.head)
    totals = tl.load(sums + places[:, None] * SHAPE.head + dims[None, :], mask=real, other=0.0)
    peak = tl.max(peaks, 0)
    factors = tl.exp2(peaks - peak)
    weight = _with_sink(tl.sum(weights * factors, 0), peak, sinks, head)
    result = tl.sum(totals * factors[:, None], 0) / weight
    targets = out + (row * num_heads + head) * SHAPE.head + dims
    tl.store(targets, result.to(out.dtype.element_ty), mask=dims < SHAPE.head)


@triton.jit
def _most_splits(num_rows, SHARES: tl.constexpr, SPLITS: tl.constexpr):
    """Contexts are cut here rather than on the host, so that one graph serves every step."""
    return tl.maximum(1, tl.minimum(SPLITS, SHARES // tl.maximum(num_rows, 1)))


@triton.jit
def _cut(first, last, most_splits, KEYS: tl.constexpr):
    """The length of a context's shares, and their number."""
    length = tl.cdiv(last + 1 - first, most_splits * KEYS) * KEYS
    return length, tl.cdiv(last + 1 - first, length)


@triton.jit
def _with_sink(weight, peak, sinks, head):
    """Peaks are in powers of two, and sinks in powers of e."""
    if sinks is not None:
        weight += tl.exp2(tl.load(sinks + head) * 1.4426950408889634 - peak)
    return weight


@triton.jit
def _visible(position_at, last_at, SHAPE: tl.constexpr):
    """The first and last key that a query sees."""
    last = tl.load(last_at)
    first = last * 0
    if SHAPE.cross_tokens > 0:
        last = first + (SHAPE.cross_tokens - 1)
    elif SHAPE.window > 0:
        first = tl.maximum(tl.load(position_at) - (SHAPE.window - 1), 0)
    return first, last


@triton.jit
def _blank(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Each row's weighted sum of values, its peak score and its total weight, before any key."""
    # The peak is finite, so that a row which sees no key yet subtracts to -inf, and not to NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    return tl.zeros((ROWS, WIDTH), tl.float32), peak, tl.zeros_like(peak)


@triton.jit
def _attend(
    state, asked, cache, start, stop, SHAPE: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr
):
    """Adds the keys `start..stop` to the state.

    Nothing outside that range is read: its blocks may be freed, and its slots never written.
    """
    total, peak, weight = state
    q, log2_scale, first, last, table, kv_head = asked
    dims = tl.arange(0, SHAPE.padded_head)[None, :]
    for base in range(start, stop, KEYS):
        tokens = base + tl.arange(0, KEYS)
        held = tl.full((KEYS,), True, tl.int1)
        if MASKED:
            held = tokens < stop
        blocks = tl.load(table + tokens // SHAPE.block_size, mask=held, other=0).to(tl.int64)
        within = kv_head * SHAPE.block_size + tokens % SHAPE.block_size
        places = (blocks * cache.stride + within * SHAPE.head)[:, None] + dims
        real, scale_at = held[:, None] & (dims < SHAPE.head), blocks * cache.scale_stride + within
        k = _read(cache.keys + places, real, cache.key_scales, scale_at, held, q.dtype, SHAPE)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            seen = (tokens[None, :] >= first) & (tokens[None, :] <= last) & held[None, :]
            scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * log2_scale)
        shrink = tl.exp2(peak - new_peak)
        p = tl.exp2(scores * log2_scale - new_peak[:, None])
        v = _read(cache.vals + places, real, cache.val_scales, scale_at, held, q.dtype, SHAPE)
        total = tl.dot(p.to(q.dtype), v, total * shrink[:, None], input_precision="ieee")
        weight = weight * shrink + tl.sum(p, 1)
        peak = new_peak
    return total, peak, weight


@triton.jit
def _read(sources, real, scales, scale_at, held, TYPE: tl.constexpr, SHAPE: tl.constexpr):
    x = tl.load(sources, mask=real, other=0)
    if scales is not None:
        x = x.to(tl.float32) * tl.load(scales + scale_at, mask=held, other=0.0)[:, None]
    elif x.dtype == tl.uint8:
        KV_TYPE: tl.constexpr = SHAPE.kv_type
        x = fp8.decode(x, TYPE, KV_TYPE)
    return x.to(TYPE)
