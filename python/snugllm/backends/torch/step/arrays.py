"""The decoder's inputs for one step, padded for a graph if there is one."""

import numpy as np

from snugllm._native import decoder_inputs
from snugllm.arrays import Array
from snugllm.backends.interface import BackendSettings, PlainBatch, Step
from snugllm.backends.torch.footprint import table_widths
from snugllm.backends.torch.step.paging import SHORT_ROWS, padded, paging_arrays
from snugllm.backends.torch.step.recurrence import NO_SLOT, ZERO_STATE, recurrence_arrays
from snugllm.backends.torch.step.rooms import Room
from snugllm.graph.model import TOKENS, Model


def decoder_arrays(
    model: Model, settings: BackendSettings, step: Step, room: Room | None = None
) -> dict[str, Array]:
    """With a `room`, every shape depends on it alone, but for the last array's.

    Padding rows write to the scratch block, which follows each group's own blocks, and likewise to
    the scratch slot of recurrent state.
    """
    declared, arrays = model.decoder.inputs, decoder_inputs(model, step)
    num_tokens, padding = len(step.batch.token_ids), []
    if room:
        padding = room.padding(num_tokens)
        fills = {
            f"slots.{group}": block * settings.block_size
            for group, block in enumerate(settings.num_blocks)
        }
        fills |= {"state_reads": NO_SLOT, "state_writes": NO_SLOT}
        for name, array in arrays.items():
            if declared[name].rows == TOKENS or name == "output_rows":
                arrays[name] = padded(array, room.num_rows - len(array), fills.get(name, 0))
    if model.state_floats:
        reads, writes = arrays["state_reads"], arrays["state_writes"]
        if padding:
            starts = np.cumsum([num_tokens, *padding])
            reads[starts[:-1]], writes[starts[1:] - 1] = ZERO_STATE, settings.state_slots
        arrays |= recurrence_arrays(reads, writes)
    widths = table_widths(model, settings.block_size, settings.max_model_len)
    arrays |= paging_arrays(step.batch, padding, settings.num_blocks, widths)
    if room and not room.is_for_decoding:
        _fill_room(arrays, room)
    return arrays


def awaited_tokens(arrays: dict[str, Array]) -> dict[str, Array]:
    """Token `-1 - i` is the last step's sample `i`. Zeroes those, and lists their rows and `i`."""
    ids = arrays["token_ids"]
    if not len(places := (ids < 0).nonzero()[0]):
        return {}
    arrays["token_ids"] = np.maximum(ids, 0)
    return {"awaited": np.array((places, -1 - ids[places]))}


def _fill_room(arrays: dict[str, Array], room: Room) -> None:
    """Adds empty sequences and tiles, which the kernels pass over."""

    def extend(name: str, length: int, fill: int = 0) -> None:
        if name in arrays:
            arrays[name] = padded(arrays[name], length - len(arrays[name]), fill)

    extend("paging.tiles", room.num_rows // (SHORT_ROWS + 1))
    extend("paging.decodes", min(room.num_rows, SHORT_ROWS * room.num_sequences))
    extend("recurrence.starts", room.num_sequences + 1, room.num_rows)
    extend("recurrence.writers", room.num_rows)
    by_sequence = arrays["paging.table_starts"].T
    arrays["paging.table_starts"] = padded(by_sequence, room.num_sequences - len(by_sequence)).T


def blank_step(model: Model, settings: BackendSettings, lengths: list[int]) -> Step:
    """Sequences of these lengths that touch only scratch blocks, and have the widest tables."""
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    zeros = np.zeros(starts[-1], np.int32)
    axes = model.num_position_axes
    widths = table_widths(model, settings.block_size, settings.max_model_len)
    scratch = settings.num_blocks
    state_reads, state_writes = zeros + NO_SLOT, zeros + NO_SLOT
    state_reads[starts[:-1]], state_writes[starts[1:] - 1] = ZERO_STATE, settings.state_slots
    batch = PlainBatch(
        token_ids=zeros,
        positions=zeros,
        rotary_positions=zeros if axes == 1 else np.zeros((len(zeros), axes), np.int32),
        last_visible=zeros,
        query_starts=starts,
        slots=[zeros + block * settings.block_size for block in scratch],
        block_tables=[
            np.full((len(lengths), width), block, np.int32)
            for width, block in zip(widths, scratch, strict=True)
        ],
        state_reads=state_reads,
        state_writes=state_writes,
        sample_rows=starts[:-1],
        sample_sequences=list(range(len(lengths))),
    )
    return Step(batch)
