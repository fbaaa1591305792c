"""How a request names its adapter."""

from __future__ import annotations

import os

from snugllm.errors import RequestError
from snugllm.record import record


@record
class LoRARequest:
    """An adapter is known by its files. Its name and number are only the caller's labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    """A folder that PEFT saved, or a Hugging Face repository id."""
    base_model_name: str | None = None
    load_inplace: bool = False
    """Accepted. Files that have changed are always read again."""

    def __post_init__(self) -> None:
        if not (isinstance(self.lora_path, str | os.PathLike) and os.fspath(self.lora_path)):
            raise RequestError("lora_path must name the adapter's folder.", "lora_path")

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)
