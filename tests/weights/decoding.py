"""Reads a checkpoint as a backend would, checks the slabs' contract, and expands them to floats."""

import json
import shutil
from contextlib import contextmanager

import numpy as np

from snugllm.config import EngineArgs, load_model_config
from snugllm.graph.model import TOKENS, Model, Shard
from snugllm.graph.ops import Linear, Projection
from snugllm.graph.program import Tracer
from snugllm.models import build_model
from snugllm.weights import find_source, open_weights
from snugllm.weights.tensor_file import TensorFile

_CODES = np.arange(256)
_EXPONENTS = _CODES >> 3 & 15
E4M3 = np.float32(
    (1 - 2 * (_CODES >> 7))
    * ((_CODES & 7) / 8 + (_EXPONENTS > 0))
    * 2.0 ** (np.maximum(_EXPONENTS, 1) - 7)
)


def trace(folder, rank=0, size=1, modalities=(), **arguments):
    args = EngineArgs.create(model=str(folder), **arguments)
    config = load_model_config(args)
    shard = Shard(rank, size, find_source(config, args).column_alignment)
    return build_model(config, shard, frozenset(modalities)), config, args


def choose_formats(model, config, args):
    return find_source(config, args).formats(model)


@contextmanager
def opened(folder, num_threads=1, **arguments):
    model, config, args = trace(folder, **arguments)
    with open_weights(model, config, args, num_threads) as reader:
        yield model, reader


def read_weights(folder, **arguments):
    """Every weight in float32, by name."""
    with opened(folder, **arguments) as (model, reader):
        return {name: expand(reader, spec) for name, spec in model.weights.items()}


def expand(reader, spec):
    if spec.role == "vector":
        vector = reader.vector(spec)
        assert (vector.shape, vector.dtype) == (spec.shape, np.float32)
        return vector
    form, pieces = reader.formats[spec.name], []
    for slab in reader.slabs(spec):
        assert slab.first_row == sum(map(len, pieces)) and slab.first_row % 16 == 0
        pieces.append(expand_slab(slab, form))
    matrix, order = np.concatenate(pieces), reader.column_order(spec)
    assert matrix.shape == spec.shape
    assert (order is not None) == form.reordered
    return matrix if order is None else matrix.take(np.argsort(order), axis=1)


def expand_slab(slab, form):
    values, width = slab.values, slab.values.shape[1]
    assert values.flags.c_contiguous
    if form.kind == "bfloat16":
        assert values.dtype == np.uint16
        return (values.astype(np.uint32) << 16).view(np.float32)
    if not form.quantized:
        assert values.dtype == form.kind
        return values.astype(np.float32)

    def spread(each):
        assert each.flags.c_contiguous and each.dtype == np.float32
        assert each.shape == (len(values), form.num_groups(width))
        return each.repeat(form.group_size or width, axis=1)[:, :width]

    assert values.dtype == np.uint8 and values.max() < 1 << form.coding.bits
    if form.scale_type == "exponent":
        assert (np.frexp(slab.scales)[0] == 0.5).all()
    else:
        assert np.array_equal(slab.scales.astype(form.scale_type), slab.scales)
    assert (slab.zeros is not None) == form.has_zeros
    if form.kind == "fp8":
        return E4M3[values] * spread(slab.scales)
    zeros = spread(slab.zeros) if form.has_zeros else 1 << form.coding.bits - 1
    if form.table:
        levels = np.float32(form.table)[values]
    else:
        levels = values.astype(np.float32) - (0 if form.has_offsets else zeros)
    times = [1, 1]
    if form.subgroup_size:
        stored = slab.multipliers
        if not form.has_offsets:
            times = [stored.view(np.int8)]
        elif form.subgroup_size == 16:
            times = [stored & 15, stored >> 4]
        else:
            times = [stored[:, ::2], stored[:, 1::2]]
        times = [each.repeat(form.subgroup_size, axis=1)[:, :width] for each in times]
    weights = levels * (spread(slab.scales) * times[0])
    return weights + spread(slab.offsets) * times[1] if form.has_offsets else weights


def assert_ranks_hold_slices(folder, size, **arguments):
    """Each rank's weights are exactly its part of one rank's."""
    whole = read_weights(folder, **arguments)
    for rank in range(size):
        with opened(folder, rank=rank, size=size, **arguments) as (model, reader):
            for name, spec in model.weights.items():
                expected = whole[name]
                if spec.rows is not None:
                    expected = expected[[row for run in spec.rows for row in run]]
                if spec.columns is not None:
                    expected = expected[:, spec.columns]
                np.testing.assert_array_equal(expand(reader, spec), expected, err_msg=name)


def load_tensors(path):
    """From name to safetensors dtype and raw array."""
    file = TensorFile(path)
    try:
        return {name: (each.dtype, each.read_all()) for name, each in file.tensors.items()}
    finally:
        file.close()


def save_tensors(path, tensors):
    header, offset = {}, 0
    for name, (dtype, array) in tensors.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    data = b"".join(array.tobytes() for _, array in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@contextmanager
def edited(source, folder):
    """Copies a checkpoint, and saves the changes made to the config and tensors yielded."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    tensors = load_tensors(folder / "model.safetensors")
    yield config, tensors
    (folder / "config.json").write_text(json.dumps(config))
    save_tensors(folder / "model.safetensors", tensors)


def one_product(spec):
    """A model that only multiplies by this matrix."""
    tracer = Tracer()
    x = tracer.floats("x", TOKENS, spec.shape[1])
    program = tracer.finish(tracer.emit(Linear(x, (Projection(spec),))))
    return Model(program, program, (), *spec.shape)
