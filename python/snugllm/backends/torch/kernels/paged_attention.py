# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Attention over the paged cache, with an online softmax, so that no score matrix is stored.

Prefill gives a program a tile of one sequence's rows and one query head. Decode has too few rows
to fill a GPU that way: a program takes all the query heads of one KV head and a share of the
context, and a second kernel merges the shares.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import fp8
from snugllm.backends.torch.step.paging import TILE_ROWS, Paging
from snugllm.backends.torch.storage.kv_cache import KVLayer

# Enough programs for about four to each multiprocessor of a large GPU.
_TARGET_PROGRAMS = 512
_MOST_SPLITS = 32


def paged_attention(
    layer: KVLayer,
    queries: Tensor,
    paging: Paging,
    group: int,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    _, num_kv_heads, block_size, head_size = layer.keys.shape
    num_heads = queries.shape[1] // head_size
    heads_per_kv = num_heads // num_kv_heads
    padded_head = max(16, triton.next_power_of_2(head_size))
    # Keeps the tiles within the 99 KiB of shared memory that the smallest supported GPUs have.
    head_bytes = padded_head * max(queries.element_size(), layer.keys.element_size())
    shared = {
        "queries": queries,
        "positions": paging.positions,
        "last_visible": paging.last_visible,
        "tables": paging.tables,
        "table_starts": paging.table_starts[group],
        "key_cache": layer.keys,
        "val_cache": layer.vals,
        "key_scales": layer.key_scales,
        "val_scales": layer.val_scales,
        "query_stride": queries.stride(0),
        "block_stride": layer.keys.stride(0),
        "scale_stride": layer.scale_stride,
        "log2_scale": scale * math.log2(math.e),
        "KV_TYPE": layer.kv_type,
        "WINDOW": layer.group.window or 0,
        "CROSS": layer.group.cross_tokens or 0,
        "BLOCK_SIZE": block_size,
        "HEADS_PER_KV": heads_per_kv,
        "HEAD": head_size,
        "PADDED_HEAD": padded_head,
        "KEYS": 64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16,
        "num_warps": 4 if head_bytes <= 256 else 8,
        "enable_fp_fusion": True,
        "num_stages": 2 if head_bytes <= 512 else 1,
    }
    out = queries.new_empty(queries.shape)
    if num_tiles := len(paging.tiles):
        # The widest heads take a tile in several parts, for the same reason.
        rows = TILE_ROWS if head_bytes <= 512 else 16
        grid = (num_tiles, num_heads, TILE_ROWS // rows)
        _prefill[grid](out, paging.tiles, sinks, ROWS=rows, **shared)
    if num_rows := len(paging.decodes):
        num_splits = max(1, min(_MOST_SPLITS, _TARGET_PROGRAMS // (num_rows * num_kv_heads)))
        shares = (num_rows, num_heads, num_splits)
        sums = queries.new_empty((*shares, head_size), dtype=torch.float32)
        stats = queries.new_empty((*shares, 2), dtype=torch.float32)
        rows = max(16, triton.next_power_of_2(heads_per_kv))
        _decode[(num_rows, num_kv_heads, num_splits)](
            sums, stats, paging.decodes, ROWS=rows, **shared
        )
        _merge[(num_rows, num_heads)](
            out,
            sums,
            stats,
            paging.decodes,
            sinks,
            num_splits,
            head_size,
            padded_head,
            _MOST_SPLITS,
            enable_fp_fusion=True,
        )
    return out


# A group's table starts lie after those of the other groups, however many sequences there are.
@triton.jit(do_not_specialize_on_alignment=["table_starts"])
def _prefill(
    out,
    tiles,
    sinks,
    queries,
    positions,
    last_visible,
    tables,
    table_starts,
    key_cache,
    val_cache,
    key_scales,
    val_scales,
    query_stride,
    block_stride,
    scale_stride,
    log2_scale,
    KV_TYPE: tl.constexpr,
    WINDOW: tl.constexpr,
    CROSS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    tile, head = tiles + 3 * tl.program_id(0), tl.program_id(1)
    first_row, num_rows, sequence = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    # Lanes past the end of a short tile repeat its last row, and are not stored.
    lanes = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    rows = (first_row + tl.minimum(lanes, num_rows - 1)).to(tl.int64)
    dims = tl.arange(0, PADDED_HEAD)
    columns, real = head * HEAD + dims[None, :], dims[None, :] < HEAD
    q = tl.load(queries + rows[:, None] * query_stride + columns, mask=real, other=0.0)
    first, last = _visible(positions + rows, last_visible + rows, WINDOW, CROSS)
    total, peak, weight = _attend(
        q, first[:, None], last[:, None], tl.min(first, 0), tl.max(last, 0) + 1,
        tables + tl.load(table_starts + sequence), head // HEADS_PER_KV,
        key_cache, val_cache, key_scales, val_scales, block_stride, scale_stride, log2_scale,
        KV_TYPE, BLOCK_SIZE, HEAD, PADDED_HEAD, KEYS, ROWS,
    )  # fmt: skip
    targets = out + rows[:, None] * tl.num_programs(1) * HEAD + columns
    weight = _with_sink(weight, peak, sinks, head)
    result = (total / weight[:, None]).to(out.dtype.element_ty)
    tl.store(targets, result, mask=real & (lanes[:, None] < num_rows))


@triton.jit(do_not_specialize_on_alignment=["table_starts"])
def _decode(
    sums,
    stats,
    decodes,
    queries,
    positions,
    last_visible,
    tables,
    table_starts,
    key_cache,
    val_cache,
    key_scales,
    val_scales,
    query_stride,
    block_stride,
    scale_stride,
    log2_scale,
    KV_TYPE: tl.constexpr,
    WINDOW: tl.constexpr,
    CROSS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    index, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    num_splits = tl.num_programs(2)
    row, sequence = tl.load(decodes + 2 * index).to(tl.int64), tl.load(decodes + 2 * index + 1)
    lanes, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_HEAD)
    heads, used = kv_head * HEADS_PER_KV + lanes, lanes < HEADS_PER_KV
    real = used[:, None] & (dims[None, :] < HEAD)
    sources = queries + row * query_stride + heads[:, None] * HEAD + dims[None, :]
    q = tl.load(sources, mask=real, other=0.0)
    # The shares are cut here rather than on the host, so that one graph serves every length.
    first, last = _visible(positions + row, last_visible + row, WINDOW, CROSS)
    share = tl.cdiv(last + 1 - first, num_splits * KEYS) * KEYS
    start = first + split * share
    total, peak, weight = _attend(
        q, first, last, start, tl.minimum(start + share, last + 1),
        tables + tl.load(table_starts + sequence), kv_head,
        key_cache, val_cache, key_scales, val_scales, block_stride, scale_stride, log2_scale,
        KV_TYPE, BLOCK_SIZE, HEAD, PADDED_HEAD, KEYS, ROWS,
    )  # fmt: skip
    places = (index * tl.num_programs(1) * HEADS_PER_KV + heads) * num_splits + split
    tl.store(sums + places[:, None] * HEAD + dims[None, :], total, mask=real)
    tl.store(stats + 2 * places, peak, mask=used)
    tl.store(stats + 2 * places + 1, weight, mask=used)


@triton.jit(do_not_specialize=["num_splits"])
def _merge(
    out,
    sums,
    stats,
    decodes,
    sinks,
    num_splits,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    SPLITS: tl.constexpr,
):
    index, head, num_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    splits, dims = tl.arange(0, SPLITS), tl.arange(0, PADDED_HEAD)
    places, used = (index * num_heads + head) * num_splits + splits, splits < num_splits
    peaks = tl.load(stats + 2 * places, mask=used, other=-1e30)
    weights = tl.load(stats + 2 * places + 1, mask=used, other=0.0)
    real = used[:, None] & (dims[None, :] < HEAD)
    totals = tl.load(sums + places[:, None] * HEAD + dims[None, :], mask=real, other=0.0)
    peak = tl.max(peaks, 0)
    factors = tl.exp2(peaks - peak)
    weight = _with_sink(tl.sum(weights * factors, 0), peak, sinks, head)
    result = tl.sum(totals * factors[:, None], 0) / weight
    row = tl.load(decodes + 2 * index).to(tl.int64)
    targets = out + (row * num_heads + head) * HEAD + dims
    tl.store(targets, result.to(out.dtype.element_ty), mask=dims < HEAD)


@triton.jit
def _with_sink(weight, peak, sinks, head):
    """Peaks are in powers of two, and sinks in powers of e."""
    if sinks is not None:
        weight += tl.exp2(tl.load(sinks + head) * 1.4426950408889634 - peak)
    return weight


@triton.jit
def _visible(position_at, last_at, WINDOW: tl.constexpr, CROSS: tl.constexpr):
    """The first and last key that a query sees."""
    last = tl.load(last_at)
    first = last * 0
    if CROSS > 0:
        last = first + (CROSS - 1)
    elif WINDOW > 0:
        first = tl.maximum(tl.load(position_at) - (WINDOW - 1), 0)
    return first, last


@triton.jit
def _attend(
    q,
    first,
    last,
    start,
    stop,
    table,
    kv_head,
    key_cache,
    val_cache,
    key_scales,
    val_scales,
    block_stride,
    scale_stride,
    log2_scale,
    KV_TYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Over keys `start..stop`: each row's weighted sum of values, peak score and total weight.

    Nothing outside that range is read: its blocks may be freed, and its slots never written.
    """
    dims = tl.arange(0, PADDED_HEAD)
    total = tl.zeros((ROWS, PADDED_HEAD), tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    # Finite, so that a row which has seen no key yet subtracts to -inf rather than to NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    for base in range(start, stop, KEYS):
        tokens = base + tl.arange(0, KEYS)
        held = tokens < stop
        blocks = tl.load(table + tokens // BLOCK_SIZE, mask=held, other=0).to(tl.int64)
        within = kv_head * BLOCK_SIZE + tokens % BLOCK_SIZE
        places = (blocks * block_stride + within * HEAD)[:, None] + dims[None, :]
        real = held[:, None] & (dims[None, :] < HEAD)
        scale_at = blocks * scale_stride + within
        k = _read(key_cache + places, real, key_scales, scale_at, held, KV_TYPE).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * log2_scale
        seen = (tokens[None, :] >= first) & (tokens[None, :] <= last) & held[None, :]
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shrink = tl.exp2(peak - new_peak)
        p = tl.exp2(scores - new_peak[:, None])
        v = _read(val_cache + places, real, val_scales, scale_at, held, KV_TYPE).to(q.dtype)
        total = tl.dot(p.to(q.dtype), v, total * shrink[:, None], input_precision="ieee")
        weight = weight * shrink + tl.sum(p, 1)
        peak = new_peak
    return total, peak, weight


@triton.jit
def _read(sources, real, scales, scale_at, held, KV_TYPE: tl.constexpr):
    x = tl.load(sources, mask=real, other=0)
    if KV_TYPE == "int8":
        x = x.to(tl.float32) * tl.load(scales + scale_at, mask=held, other=0.0)[:, None]
    elif KV_TYPE == "fp8_e4m3":
        x = fp8.decode_e4m3(x)
    elif KV_TYPE == "fp8_e5m2":
        x = fp8.decode_e5m2(x)
    return x
