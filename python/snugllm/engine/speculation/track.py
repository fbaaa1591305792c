"""What speculation keeps of one sequence, and what it asks of a way to draft."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from snugllm.backends.interface import SamplerSettings


@dataclass(slots=True, eq=False)
class Track:
    sequence: int
    settings: SamplerSettings
    """The target's own, less the lists, which are too large to copy for each step."""
    max_tokens: int
    cache_salt: str | None
    output: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)
    """For the coming step."""
    guesses: list[float] = field(default_factory=list)
    """The drafter's idea of each draft's chance, if those before it are right."""
    num_right: float = 0.0
    """Of its recent drafts, beside how many were expected to be."""
    num_expected: float = 0.0

    @property
    def num_left(self) -> int:
        return self.max_tokens - len(self.output)


Pays = Callable[[Sequence[Track], float], bool]
"""Whether one more draft for each of these sequences is worth so many seconds."""


class Drafter(Protocol):
    def draft(self, tracks: Sequence[Track], most_tokens: int, pays: Pays) -> None:
        """Fills in the tracks' `drafts` and `guesses`."""

    def forget(self, sequence: int) -> None:
        """An unknown one is ignored."""
