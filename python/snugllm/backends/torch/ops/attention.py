"""Attention in plain torch: encoders on any device, and the paged cache on a CPU.

The paged functions have the signatures of their Triton kernels, whose reference they are.
"""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from snugllm.arrays import Ints
from snugllm.backends.torch.footprint import PLAIN_QUERY_ROWS
from snugllm.backends.torch.step.paging import Paging
from snugllm.backends.torch.storage.kv_cache import KVLayer

_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# Not cuDNN, which builds a plan for every new shape, and each image brings new shapes.
_ENCODER_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def segment_attention(
    queries: Tensor,
    keys: Tensor,
    vals: Tensor,
    offsets: Ints,
    head_size: int,
    scale: float,
    reach: tuple[int | None, int | None] = (None, None),
) -> Tensor:
    """Neighbouring segments of one length run as a batch."""
    out = queries.new_empty(queries.shape)
    start = 0
    with sdpa_kernel(_ENCODER_KERNELS):
        for length, run in groupby(length for length in np.diff(offsets).tolist() if length):
            num_rows = length * len(list(run))
            shape = (num_rows // length, length, -1, head_size)
            q, k, v, target = (
                x.narrow(0, start, num_rows).view(shape).transpose(1, 2)
                for x in (queries, keys, vals, out)
            )
            if (sharing := q.shape[1] // k.shape[1]) > 1:
                # The kernels that share heads themselves do not take every type and mask.
                k, v = (x.repeat_interleave(sharing, 1) for x in (k, v))
            _attend_within(q, k, v, scale, reach, target)
            start += num_rows
    return out


def _attend_within(
    q: Tensor, k: Tensor, v: Tensor, scale: float, reach: tuple[int | None, int | None], out: Tensor
) -> None:
    length = q.shape[2]
    behind, ahead = (length if each is None else each for each in reach)
    if behind >= length - 1 and (ahead == 0 or ahead >= length - 1):
        causal = ahead == 0
        out.copy_(functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale))
        return
    tokens = torch.arange(length, device=q.device)
    for row in range(0, length, PLAIN_QUERY_ROWS):
        rows = slice(row, row + PLAIN_QUERY_ROWS)
        seen = slice(max(0, row - behind), rows.stop + ahead)
        distances = tokens[seen] - tokens[rows, None]
        mask = (distances >= -behind) & (distances <= ahead)
        out[:, :, rows] = functional.scaled_dot_product_attention(
            q[:, :, rows], k[:, :, seen], v[:, :, seen], mask, scale=scale
        )


def write_kv(layer: KVLayer, keys: Tensor, vals: Tensor, slots: Tensor) -> None:
    _, num_heads, block_size, head_size = layer.keys.shape
    blocks, offsets = slots // block_size, slots % block_size
    halves = ((keys, layer.keys, layer.key_scales), (vals, layer.vals, layer.val_scales))
    for rows, cache, scales in halves:
        x = rows.view(len(rows), num_heads, head_size).float()
        if scales is not None:
            scale = x.abs().amax(2, keepdim=True) / 127
            scales[blocks, :, offsets] = scale.squeeze(2)
            x = (x / scale.clamp_min(1e-30) + 0.5).floor().to(torch.int8)
        else:
            dtype = _FP8.get(layer.kv_type, cache.dtype)
            x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
        cache[blocks, :, offsets] = x.view(cache.dtype)


def paged_attention(
    layer: KVLayer,
    queries: Tensor,
    paging: Paging,
    group: int,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    _, _, block_size, head_size = layer.keys.shape
    first, last = torch.zeros_like(paging.positions), paging.last_visible
    if layer.group.cross_tokens:
        last = first + (layer.group.cross_tokens - 1)
    elif layer.group.window:
        first = (paging.positions - (layer.group.window - 1)).clamp_min(0)
    singles = [(row, 1, sequence) for row, sequence in paging.decodes.tolist()]
    spans: dict[int, tuple[int, int]] = {}
    for row, count, sequence in singles + paging.tiles.tolist():
        spans[sequence] = (spans.get(sequence, (row,))[0], row + count)

    by_head = queries.view(len(queries), -1, head_size)
    out = by_head.new_empty(by_head.shape)
    for sequence, (start, stop) in spans.items():
        lowest = int(first[start])
        tokens = torch.arange(lowest, int(last[start:stop].max()) + 1, device=queries.device)
        blocks = paging.tables[paging.table_starts[group, sequence] + tokens // block_size]
        offsets = tokens % block_size
        keys = _read(layer, layer.keys, layer.key_scales, blocks, offsets).to(queries.dtype)
        vals = _read(layer, layer.vals, layer.val_scales, blocks, offsets).to(queries.dtype)
        for row in range(start, stop, PLAIN_QUERY_ROWS):
            rows = slice(row, min(stop, row + PLAIN_QUERY_ROWS))
            seen = slice(int(first[row]) - lowest, int(last[rows].max()) + 1 - lowest)
            mask = (tokens[seen] >= first[rows, None]) & (tokens[seen] <= last[rows, None])
            q, k, v = (x.transpose(0, 1)[None] for x in (by_head[rows], keys[seen], vals[seen]))
            result = functional.scaled_dot_product_attention(
                q, k, v, mask, scale=scale, enable_gqa=True
            )
            out[rows] = result[0].transpose(0, 1)
            if sinks is not None:
                out[rows] *= _share_of_keys(q[0], k[0], mask, scale, sinks)
    return out.flatten(1)


def _share_of_keys(
    queries: Tensor, keys: Tensor, mask: Tensor, scale: float, sinks: Tensor
) -> Tensor:
    """`[rows, heads, 1]`: what each sink leaves of the softmax. One head's scores at a time."""
    sharing = len(queries) // len(keys)
    totals = [
        (rows @ keys[head // sharing].T)
        .float()
        .mul_(scale)
        .masked_fill_(~mask, -torch.inf)
        .logsumexp(1)
        for head, rows in enumerate(queries)
    ]
    return (torch.stack(totals, 1) - sinks).sigmoid().unsqueeze(2)


def _read(
    layer: KVLayer, cache: Tensor, scales: Tensor | None, blocks: Tensor, offsets: Tensor
) -> Tensor:
    """`[tokens, heads, head_size]`."""
    stored = cache[blocks, :, offsets]
    if scales is not None:
        return stored * scales[blocks, :, offsets].unsqueeze(2)
    return stored.view(_FP8.get(layer.kv_type, stored.dtype))
