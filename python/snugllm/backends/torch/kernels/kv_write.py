# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Converts a step's keys and values to the cache's type and stores them at their slots."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import fp8, launching
from snugllm.backends.torch.kernels.launching import launch, take_turn
from snugllm.backends.torch.storage.kv_cache import KVLayer


class Cache(NamedTuple):
    """A `KVLayer`, as a kernel takes it."""

    keys: Tensor
    vals: Tensor
    key_scales: Tensor | None
    val_scales: Tensor | None
    stride: int
    scale_stride: int

    @staticmethod
    def of(layer: KVLayer) -> "Cache":
        scales = (layer.key_scales, layer.val_scales)
        return Cache(layer.keys, layer.vals, *scales, layer.keys.stride(0), layer.scale_stride)


def write_kv(layer: KVLayer, keys: Tensor, vals: Tensor, slots: Tensor) -> None:
    _, num_heads, block_size, head_size = layer.keys.shape
    launch(
        _write_kv, (len(slots), num_heads), keys, vals, slots, Cache.of(layer), keys.stride(0),
        vals.stride(0), layer.kv_type, block_size, num_heads, head_size,
        launching.padded(head_size), num_warps=1,
    )  # fmt: skip


@triton.jit
def _write_kv(
    keys,
    vals,
    slots,
    cache,
    key_stride,
    val_stride,
    KV_TYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    heads = tl.program_id(1) + tl.arange(0, 1)[:, None]
    key = tl.load(keys + row * key_stride + heads * HEAD + dims, mask=dims < HEAD, other=0.0)
    val = tl.load(vals + row * val_stride + heads * HEAD + dims, mask=dims < HEAD, other=0.0)
    store_heads(cache, key, val, tl.load(slots + row), heads, KV_TYPE, BLOCK_SIZE, NUM_HEADS, HEAD)


@triton.jit
def store_heads(
    cache,
    keys,
    vals,
    slot,
    heads,
    KV_TYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
):
    """One token's `[heads, padded size]`, which hold zeros past a head's end."""
    block, dims = (slot // BLOCK_SIZE).to(tl.int64), tl.arange(0, keys.shape[1])[None, :]
    within = heads * BLOCK_SIZE + slot % BLOCK_SIZE
    places, real = block * cache.stride + within * HEAD + dims, (heads < NUM_HEADS) & (dims < HEAD)
    scale_at, held = block * cache.scale_stride + within, heads < NUM_HEADS
    _store(keys, cache.keys + places, real, cache.key_scales, scale_at, held, KV_TYPE)
    _store(vals, cache.vals + places, real, cache.val_scales, scale_at, held, KV_TYPE)


@triton.jit
def _store(x, targets, real, scales, scale_at, held, KV_TYPE: tl.constexpr):
    x = x.to(tl.float32)
    if KV_TYPE == "int8":
        scale = tl.max(tl.abs(x), 1)[:, None] / 127.0
        tl.store(scales + scale_at, scale, mask=held)
        stored = tl.floor(x / tl.maximum(scale, 1e-30) + 0.5)
    elif KV_TYPE == "fp8_e4m3":
        stored = fp8.encode(x, 3, 7, 448.0)
    elif KV_TYPE == "fp8_e5m2":
        stored = fp8.encode(x, 2, 15, 57344.0)
    elif KV_TYPE == "float16":
        stored = tl.minimum(tl.maximum(x, -65504.0), 65504.0)
    else:
        stored = x
    tl.store(targets, stored.to(targets.dtype.element_ty), mask=real)
