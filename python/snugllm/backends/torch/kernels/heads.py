# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""All that lies between attention's projection and attention itself: `fusion.PrepareHeads`."""

import math

import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.kernels.kv_write import Cache, store_heads
from snugllm.backends.torch.kernels.launching import admit_next, await_previous, launch
from snugllm.backends.torch.storage.kv_cache import KVLayer

_HEADS = 4


def prepare_heads(
    layer: KVLayer,
    queries: Tensor,
    keys: Tensor,
    vals: Tensor,
    slots: Tensor,
    table: Tensor,
    gains: tuple[Tensor, ...],
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The rotated queries and keys, which are new tensors if there are `gains`."""
    _, num_kv_heads, block_size, head_size = layer.keys.shape
    sources, num_heads = (queries, keys), queries.shape[1] // head_size
    targets = (queries.new_empty(queries.shape), keys.new_empty(keys.shape)) if gains else sources
    num_tiles = sum(launching.count_tiles(each, _HEADS) for each in (num_heads, num_kv_heads))
    query_side, key_side = (
        (source, source.stride(0), target, target.stride(0), gain)
        for source, target, gain in zip(sources, targets, gains or (None, None), strict=True)
    )
    launch(
        _prepare_heads, (len(slots), num_tiles), vals, vals.stride(0), query_side, key_side, slots,
        table, table.stride(0), Cache.of(layer), float(eps), layer.kv_type, block_size, num_heads,
        num_kv_heads, head_size, launching.padded(head_size), table.shape[1] // 2,
        math.gcd(table.shape[1] // 2, 8), _HEADS, num_warps=2,
    )  # fmt: skip
    return targets


@triton.jit
def _prepare_heads(
    vals,
    val_stride,
    query_side,
    key_side,
    slots,
    table,
    table_stride,
    cache,
    eps,
    KV_TYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    HALF: tl.constexpr,
    RUN: tl.constexpr,
    HEADS: tl.constexpr,
    EARLY: tl.constexpr,
):
    admit_next(EARLY)
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    is_rotated, shift = dims < 2 * HALF, tl.where(dims < HALF, HALF, -HALF)
    partners = tl.max_contiguous(tl.multiple_of(dims + shift, RUN), RUN)[None, :]
    pairs = tl.max_contiguous(tl.multiple_of(dims + tl.minimum(shift, 0), RUN), RUN)[None, :]
    dims, is_rotated = dims[None, :], is_rotated[None, :]
    cosines = tl.load(table + row * table_stride + pairs, mask=is_rotated, other=1.0)
    sines = tl.load(table + row * table_stride + HALF + pairs, mask=is_rotated, other=0.0)
    rotation = (dims, partners, is_rotated, cosines, tl.where(dims < HALF, -sines, sines))
    slot = tl.load(slots + row)
    QUERY_TILES: tl.constexpr = (NUM_HEADS + HEADS - 1) // HEADS
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    if tl.program_id(1) < QUERY_TILES:
        _rotate(query_side, row, heads, rotation, eps, NUM_HEADS, HEAD, EARLY)
    else:
        heads -= QUERY_TILES * HEADS
        keys = _rotate(key_side, row, heads, rotation, eps, NUM_KV_HEADS, HEAD, EARLY)
        real = (heads < NUM_KV_HEADS) & (dims < HEAD)
        values = tl.load(vals + row * val_stride + heads * HEAD + dims, mask=real, other=0.0)
        store_heads(cache, keys, values, slot, heads, KV_TYPE, BLOCK_SIZE, NUM_KV_HEADS, HEAD)


@triton.jit
def _rotate(
    side, row, heads, rotation, eps, COUNT: tl.constexpr, HEAD: tl.constexpr, EARLY: tl.constexpr
):
    dims, partners, is_rotated, cosines, sines = rotation
    source, target, gains = side[0] + row * side[1], side[2] + row * side[3], side[4]
    if gains is not None:
        cosines *= tl.load(gains + dims, mask=dims < HEAD, other=0.0)
        sines *= tl.load(gains + partners, mask=is_rotated, other=0.0)
    await_previous(EARLY)
    real = (heads < COUNT) & (dims < HEAD)
    own = tl.load(source + heads * HEAD + dims, mask=real, other=0.0).to(tl.float32)
    other = tl.load(source + heads * HEAD + partners, mask=real & is_rotated, other=0.0)
    rotated = own * cosines + other.to(tl.float32) * sines
    if gains is None:
        # All must read before one writes in place.
        tl.debug_barrier()
    else:
        rotated *= tl.rsqrt(tl.sum(own * own, 1)[:, None] / HEAD + eps)
    rotated = rotated.to(target.dtype.element_ty)
    tl.store(target + heads * HEAD + dims, rotated, mask=real)
    return rotated
