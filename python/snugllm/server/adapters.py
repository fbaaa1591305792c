"""The adapters that requests may name as their model."""

from __future__ import annotations

import json
from collections.abc import Sequence

from snugllm.engine.adapters import AdapterFinder
from snugllm.errors import ConfigError, RequestError
from snugllm.lora.request import LoRARequest

MOST_ADAPTERS = 256


class NamedAdapters(dict[str, LoRARequest]):
    """It holds names and paths. An adapter takes memory only while it is in a slot."""

    def __init__(self, modules: Sequence[str], taken: Sequence[str], finder: AdapterFinder) -> None:
        """`modules` are the values of `--lora-modules`, and `taken` the base model's names."""
        self._taken = taken
        for module in modules:
            try:
                request = _parse(module)
                finder.find(request)
                self.add(request, replace=False)
            except RequestError as error:
                raise ConfigError(f"--lora-modules {module}: {error}") from None

    def add(self, request: LoRARequest, replace: bool) -> None:
        name = request.lora_name
        if name in self._taken:
            raise RequestError(f"{name!r} is the base model's name. Choose another.", "lora_name")
        if name in self and not replace:
            raise RequestError(
                f"An adapter named {name!r} is loaded already. Choose another name, or replace it "
                "with load_inplace.",
                "lora_name",
            )
        if name not in self and len(self) >= MOST_ADAPTERS:
            raise RequestError(f"{MOST_ADAPTERS} adapters are loaded, the most. Unload one first.")
        self[name] = request


def _parse(module: str) -> LoRARequest:
    if module.lstrip().startswith("{"):
        try:
            fields = json.loads(module)
        except ValueError:
            fields = {}
    else:
        name, _, path = module.partition("=")
        fields = {"name": name, "path": path}
    if not all(fields.get(key) and isinstance(fields[key], str) for key in ("name", "path")):
        raise RequestError("Write NAME=PATH, or a JSON object with a name and a path.")
    return LoRARequest(fields["name"], 1, fields["path"], fields.get("base_model_name"))
