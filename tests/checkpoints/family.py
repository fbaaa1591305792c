"""What it takes to write one family's tiny checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    config: dict
    add_tensors: Callable
    """Takes the `Tensors` and the config, after overrides."""
    write_files: Callable
    """Takes the folder and the config, and writes the tokenizer and the processor's settings."""
