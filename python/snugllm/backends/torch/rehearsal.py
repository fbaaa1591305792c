"""Runs every variant of every kernel on blank inputs, so that none is compiled while serving."""

from functools import partial

import numpy as np
import torch

from snugllm.arrays import Array
from snugllm.backends.interface import BackendSettings, SamplerSettings
from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.ops.executor import Executor
from snugllm.backends.torch.sampling import sampler
from snugllm.backends.torch.sampling.history import History, sampling_arrays
from snugllm.backends.torch.step.arrays import blank_step, decoder_arrays
from snugllm.backends.torch.step.packing import upload
from snugllm.graph import ops
from snugllm.graph.model import Model
from snugllm.graph.program import Program

# Row counts that between them give each product all its shapes: 1, 2, 3, 5, 9 and so on.
_ROW_COUNTS = (1, *(1 + (1 << power) for power in range(24)))
_MOST_ENCODER_ROWS = 129


def rehearse(model: Model, settings: BackendSettings, executor: Executor, device: Device) -> None:
    """The largest step is among them, so a shortage of memory shows at start-up too."""
    if device.num_starters > 1:
        from snugllm.backends.torch.kernels.compiling import compile_launches

        compile_launches(partial(_run_all, model, settings, executor, device), device)
    _run_all(model, settings, executor, device)


def _run_all(model: Model, settings: BackendSettings, executor: Executor, device: Device) -> None:
    most = settings.max_num_batched_tokens
    num_decodes = min(settings.max_num_seqs, most) - 1
    shapes = [[count] for count in _ROW_COUNTS if count <= most]
    for lengths in ([1] * num_decodes + [most - num_decodes], *shapes):
        arrays = decoder_arrays(model, settings, blank_step(model, settings, lengths))
        uploaded = upload(arrays | {"output_rows": np.arange(sum(lengths))}, device)
        if model.drafter:
            executor.run(model.drafter, uploaded)
        hidden = executor.run(model.decoder, uploaded)
        assert hidden is not None
        hidden = hidden.narrow(0, 0, min(len(hidden), settings.logits_rows))
        executor.run(model.head, {"hidden": hidden})
    for program in model.encoders.values():
        for count in (each for each in _ROW_COUNTS if each <= _MOST_ENCODER_ROWS):
            arrays = _blank_inputs(program, settings, count)
            executor.run(program, upload(arrays, device), arrays)
    history = History(SamplerSettings(np.zeros(0, np.int32), 0, temperature=1), model.vocab_size)
    arrays = sampling_arrays([history], {}, model.vocab_size)
    logits = device.empty((1, model.vocab_size), getattr(torch, settings.dtype)).zero_()
    for given in ({}, upload(arrays, device)):
        sampler.sample(logits, given, arrays, logits, device.runs_triton)


def _blank_inputs(program: Program, settings: BackendSettings, count: int) -> dict[str, Array]:
    """One segment of zeros, whose keys go to the scratch block."""
    arrays: dict[str, Array] = {
        name: np.zeros((count, each.width), np.float32)
        for name, each in program.float_inputs.items()
    }
    for name, each in program.index_inputs.items():
        arrays[name] = np.zeros((count, each.width) if each.width > 1 else count, np.int32)
    for op in program.ops:
        if isinstance(op, ops.Attention):
            arrays[op.segments.name] = np.array([0, count], np.int32)
        elif isinstance(op, ops.WriteKV):
            arrays[op.slots.name][:] = settings.num_blocks[op.group] * settings.block_size
    return arrays
