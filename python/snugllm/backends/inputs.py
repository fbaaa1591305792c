"""Builds the decoder's named inputs from a step, the same way for every backend."""

import numpy as np

from snugllm.arrays import Array
from snugllm.backends.interface import Step
from snugllm.graph.model import Model


def decoder_inputs(model: Model, step: Step) -> dict[str, Array]:
    """The output rows are the sampled ones, then the scored ones."""
    batch = step.batch
    rows = batch.sample_rows
    inputs: dict[str, Array] = {
        "token_ids": batch.token_ids,
        "positions": batch.positions,
        "output_rows": np.concatenate((rows, step.scoring.rows)) if step.scoring else rows,
    }
    for name, rotary in model.rotaries.items():
        inputs[name] = rotary.table(batch.rotary_positions)
    for group, slots in enumerate(batch.slots):
        inputs[f"slots.{group}"] = slots
    if step.media is not None and step.media_rows is not None:
        inputs.update(media_rows=step.media_rows, media=step.media)
    elif "media" in model.decoder.float_inputs:
        inputs["media_rows"] = np.empty(0, np.int32)
        inputs["media"] = np.empty((0, model.hidden_size), np.float32)
    return inputs
