"""What a request may ask of a pooling model."""

from __future__ import annotations

import numbers
from dataclasses import dataclass

from snugllm.errors import RequestError


@dataclass(kw_only=True)
class PoolingParams:
    """None takes the model's own setting."""

    use_activation: bool | None = None
    """Whether embeddings have unit length, and a classifier gives probabilities."""
    dimensions: int | None = None
    """How many of an embedding's first dimensions to keep."""
    task: str | None = None
    """For `encode`: `embed`, `classify`, `token_embed` or `token_classify`."""

    def __post_init__(self) -> None:
        if self.use_activation not in (None, True, False):
            raise RequestError("use_activation must be True or False.", "use_activation")
        count = self.dimensions
        if count is not None and not (isinstance(count, numbers.Integral) and count >= 1):
            raise RequestError(f"dimensions must be at least 1, not {count!r:.40}.", "dimensions")
