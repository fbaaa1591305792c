"""Joins the ranks through torch's default process group. On NCCL these can be captured."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed
from torch.nn import functional

from snugllm.graph import ops
from snugllm.graph.model import Model


def is_sharded(model: Model) -> bool:
    return any(isinstance(op, ops.Collective) for program in model.programs for op in program.ops)


def all_reduce(x: Tensor) -> None:
    packed = x.contiguous()
    distributed.all_reduce(packed)
    if packed is not x:
        x.copy_(packed)


def all_gather(x: Tensor, widths: Sequence[int]) -> Tensor:
    """Ranks must send equal sizes, so the narrower ones are padded on the way."""
    missing = max(widths) - x.shape[1]
    sent = (functional.pad(x, (0, missing)) if missing else x).contiguous()
    pieces = list(sent.new_empty((len(widths), *sent.shape)).unbind())
    distributed.all_gather(pieces, sent)
    cut = [piece.narrow(1, 0, width) for piece, width in zip(pieces, widths, strict=True)]
    return torch.cat(cut, 1)


def is_first_rank() -> bool:
    return distributed.get_rank() == 0


def share_from_first_rank(x: Tensor) -> None:
    distributed.broadcast(x, 0)
