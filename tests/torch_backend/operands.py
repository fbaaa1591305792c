"""Random operands for single kernels."""

from dataclasses import replace

import numpy as np
import torch

from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.ops import attention
from snugllm.backends.torch.step.paging import Paging, paging_arrays
from snugllm.backends.torch.storage.kv_cache import KVCache
from snugllm.backends.torch.storage.weights import Weights
from snugllm.graph.weights import WeightSpec
from snugllm.weights.sources.dummy import DummyReader
from tests.torch_backend.rig import BLOCKS_EACH, SETTINGS, batch
from tests.weights.decoding import expand_slab, one_product


def attention_operands(
    group, chunks, heads_per_kv, kv_type, dtype="float32", span=None, device="cpu"
):
    """A layer, queries and paging, for sequences given as a first position and a row count.

    Slots that hold no token are NaN, where the type has one. `span` makes those positions of
    sequence 0 see each other.
    """
    settings = replace(SETTINGS, kv_type=kv_type)
    layer = KVCache(group, 160, settings, Device(settings)).layers[1]
    for part in (layer.keys, layer.vals, layer.key_scales, layer.val_scales):
        if part is not None:
            part.fill_(float("nan") if part.is_floating_point() else 127)
    random = torch.Generator().manual_seed(0)
    width = group.num_kv_heads * group.head_size
    for sequence, (first, count) in chunks.items():
        whole = {sequence: (0, [0] * (group.cross_tokens or first + count))}
        (slots,) = batch(whole, [replace(group, cross_tokens=None)]).slots
        keys, vals = torch.randn(2, len(slots), width, generator=random)
        attention.write_kv(layer, keys, vals, torch.from_numpy(slots))

    step = batch({each: (first, [0] * count) for each, (first, count) in chunks.items()}, [group])
    if span:
        start = step.query_starts[list(chunks).index(0)] - chunks[0][0]
        step.last_visible[start + span[0] : start + span[1]] = span[1] - 1
    arrays = paging_arrays(step, [], [160], [BLOCKS_EACH])
    paging = Paging.of(
        {name: torch.from_numpy(each.astype(np.int32)).to(device) for name, each in arrays.items()}
    )
    rows = torch.randn(len(step.positions), width * heads_per_kv + 16, generator=random)
    parts = ("keys", "vals", "key_scales", "val_scales")
    held = {name: part for name in parts if (part := getattr(layer, name)) is not None}
    layer = replace(layer, **{name: part.to(device) for name, part in held.items()})
    return layer, rows.to(device, getattr(torch, dtype))[:, 16:], paging


def moved(holder, device):
    tensors = {key: each for key, each in vars(holder).items() if torch.is_tensor(each)}
    return replace(holder, **{key: each.to(device) for key, each in tensors.items()})


def quantized_matrix(form, num_outputs, num_inputs):
    """A loaded matrix, and the float weights that its slabs stand for, in stored order."""
    spec = WeightSpec("w", "w", (num_outputs, num_inputs), "linear", (num_outputs, num_inputs))
    model = one_product(spec)
    reader = DummyReader(model, {"w": form})
    slabs = list(reader.slabs(spec))
    if form.kind == "int4" and form.has_zeros:
        slabs = [replace(slab, zeros=slab.zeros + np.float32(5 / 16)) for slab in slabs]
    if form.subgroup_size:
        draw = np.random.default_rng(0).integers
        halves = form.subgroup_size == 16 and form.has_offsets
        choices = np.uint8([1, 0x12, 0x21] if halves else [0, 1, 2 if form.has_offsets else 254])
        slabs = [
            replace(slab, multipliers=choices[draw(0, 3, slab.multipliers.shape)]) for slab in slabs
        ]
        # So that the products stay about as large as those of other formats.
        slabs = [replace(slab, scales=slab.scales / 4) for slab in slabs]
        if form.has_offsets:
            slabs = [replace(slab, offsets=slab.offsets / 4) for slab in slabs]
    reader.slabs = lambda _: iter(slabs)
    rows = [expand_slab(slab, form) for slab in slabs]
    weights = Weights(model, reader, Device(SETTINGS), "float32", 0)
    return weights.table(spec), torch.from_numpy(np.concatenate(rows)).float()
