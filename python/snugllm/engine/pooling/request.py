"""What goes into a pooling engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from snugllm.arrays import Ints

if TYPE_CHECKING:
    from snugllm.weights.adapter import Adapter


@dataclass(frozen=True, slots=True)
class Wanted:
    """Pooling parameters, checked against one model."""

    per_token: bool
    use_activation: bool
    width: int
    """Of each vector."""
    answers: tuple[int, ...] = ()
    """The ids of `Pooling.answers`."""


@dataclass(frozen=True, slots=True)
class Input:
    token_ids: Ints
    wanted: Wanted
    first_pooled: int = 0
    """The tokens before this are a prompt that pooling leaves out."""
    second_text: int | None = None
    """Where the tokens of the second type start."""

    @property
    def num_floats(self) -> int:
        return self.wanted.width * (len(self.token_ids) if self.wanted.per_token else 1)


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    """At least one input. Its deltas bring their results in order, as `pooled`."""

    inputs: Sequence[Input]
    priority: int = 0
    adapter: Adapter | None = None
    adapter_slot: int = 0
