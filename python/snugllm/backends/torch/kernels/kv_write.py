# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Converts a step's keys and values to the cache's type and stores them at their slots."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import fp8, launching
from snugllm.backends.torch.kernels.launching import launch, take_turn
from snugllm.backends.torch.storage.kv_cache import KVLayer


def write_kv(layer: KVLayer, keys: Tensor, vals: Tensor, slots: Tensor) -> None:
    _, num_heads, block_size, head_size = layer.keys.shape
    launch(
        _write_kv,
        (len(slots), num_heads),
        keys,
        vals,
        slots,
        layer.keys,
        layer.vals,
        layer.key_scales,
        layer.val_scales,
        keys.stride(0),
        vals.stride(0),
        layer.keys.stride(0),
        layer.scale_stride,
        KV_TYPE=layer.kv_type,
        BLOCK_SIZE=block_size,
        HEAD=head_size,
        PADDED_HEAD=launching.padded(head_size),
        num_warps=1,
    )


@triton.jit
def _write_kv(
    keys,
    vals,
    slots,
    key_cache,
    val_cache,
    key_scales,
    val_scales,
    key_stride,
    val_stride,
    block_stride,
    scale_stride,
    KV_TYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row)
    block = (slot // BLOCK_SIZE).to(tl.int64)
    within = head * BLOCK_SIZE + slot % BLOCK_SIZE
    dims = tl.arange(0, PADDED_HEAD)
    real = dims < HEAD
    targets = block * block_stride + within * HEAD + dims
    scale_at = block * scale_stride + within
    key = tl.load(keys + row * key_stride + head * HEAD + dims, mask=real, other=0.0)
    val = tl.load(vals + row * val_stride + head * HEAD + dims, mask=real, other=0.0)
    _store(key.to(tl.float32), key_cache + targets, real, key_scales, scale_at, KV_TYPE)
    _store(val.to(tl.float32), val_cache + targets, real, val_scales, scale_at, KV_TYPE)


@triton.jit
def _store(x, targets, real, scales, scale_at, KV_TYPE: tl.constexpr):
    if KV_TYPE == "int8":
        scale = tl.max(tl.abs(x), 0) / 127.0
        tl.store(scales + scale_at, scale)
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
