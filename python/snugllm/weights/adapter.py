"""A LoRA adapter as PEFT saves it: what its two files say, and one rank's factors."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Container, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from snugllm.arrays import Floats
from snugllm.config import ModelFiles
from snugllm.config.files import read_json
from snugllm.config.section import Section
from snugllm.errors import ModelError
from snugllm.graph.adapters import AdapterRoom, Factors
from snugllm.graph.model import Model
from snugllm.graph.whole import ANSWERS
from snugllm.lora.request import LoRARequest
from snugllm.record import record
from snugllm.weights.accounting import HEAD
from snugllm.weights.floats import widen
from snugllm.weights.sources.checkpoint import published_name
from snugllm.weights.storage import FLOAT_TYPES, kept_columns, kept_rows, whole_shape
from snugllm.weights.tensor_file import StoredTensor, TensorFile

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_MERGE = "Merge it into its base model with peft's merge_and_unload(), and load that."
# Each variant of LoRA is turned on by a key of this form, so that new ones are refused too.
_VARIANT = re.compile(
    r"use_\w+|\w+_config|lora_bias|modules_to_save|layer_replication|target_parameters"
    r"|alora_invocation_tokens|trainable_token_indices"
)
_PLAIN = ("use_rslora", "eva_config", "runtime_config", "megatron_config")
# The other ways to start an adapter also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@record
class Adapter:
    """An `AdapterSource`. It holds no weights, which are read when it takes a slot."""

    request: LoRARequest
    config_path: Path
    weights_path: Path
    key: str
    """Changes with either file."""

    @classmethod
    def locate(cls, request: LoRARequest, files: ModelFiles) -> Adapter:
        config, weights = files.first(CONFIG), files.first(WEIGHTS)
        if config is None:
            raise ModelError(f"{files.name} has no {CONFIG}. Give the folder that PEFT saved.")
        if weights is None:
            raise ModelError(
                f"{files.name} has no {WEIGHTS}. Pickled weights are never loaded: load the "
                "adapter in peft, and write it out with save_pretrained()."
            )
        return cls(request, config, weights, _version(config, weights))

    def check(self, model: Model) -> None:
        """Accounts for every tensor, and reads none."""
        with closing(self._open(model)) as file:
            self._modules(file, model)

    def factors(self, model: Model) -> Iterator[Factors]:
        self._require_unchanged()
        with closing(self._open(model)) as file:
            modules, room = self._modules(file, model), _room(model)
            for site, spec in enumerate(room.sites):
                if spec.tensor in modules:
                    down, up, scale = modules[spec.tensor]
                    columns, rows = kept_columns(spec), _read(up)
                    cut = np.ascontiguousarray(_read(down)[:, columns.start : columns.stop])
                    rows = np.concatenate([rows[run.start : run.stop] for run in kept_rows(spec)])
                    yield Factors(site, cut, rows, scale * room.scales[site])
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        if _version(self.config_path, self.weights_path) != self.key:
            raise self._refusal("changed on disk while this request waited. Send it again.")

    def _open(self, model: Model) -> TensorFile:
        """Parsing takes many times the size of the JSON, so that is looked at first."""
        most = _room(model).json_bytes
        try:
            with self.weights_path.open("rb") as file:
                header_bytes = int.from_bytes(file.read(8), "little")
            sizes = self.config_path.stat().st_size, self.weights_path.stat().st_size
        except OSError as error:
            raise self._refusal(f"cannot be read: {error.strerror}. Check its files.") from None
        if sizes[0] > most or most < header_bytes < sizes[1]:
            raise self._refusal(f"lists more than this model's decoder has projections. {_MERGE}")
        return TensorFile(self.weights_path)

    def _settings(self) -> Section:
        config = Section(read_json(self.config_path), CONFIG)
        refused = [
            key
            for key, value in config.values.items()
            if value and _VARIANT.fullmatch(key) and key not in _PLAIN
        ]
        plain = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
        refused += [
            key for key, values in plain.items() if config.get(key, values[0]) not in values
        ]
        if refused:
            setting = f"{refused[0]:.80}={config.get(refused[0])!r:.80}"
            raise self._refusal(f"has {setting}, which cannot be applied. {_MERGE}")
        return config

    def _modules(
        self, file: TensorFile, model: Model
    ) -> dict[str, tuple[StoredTensor, StoredTensor, float]]:
        """By the name of the base model's tensor: A, B and the scale."""
        config, room = self._settings(), _room(model)
        shapes = {spec.tensor: whole_shape(spec) for spec in room.sites}
        halves: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in file.tensors.items():
            match = _FACTOR.fullmatch(name)
            adapted = _base_tensor(match[1], model, shapes) if match else ""
            if match and adapted in shapes:
                halves.setdefault(match[1], {})[match[2]] = tensor
            elif not (match and _never_runs(adapted, model)):
                raise self._refusal(
                    f"has the tensor {name:.200}, which belongs to no projection in the layers of "
                    f"this model's decoder. If it was trained on this model: {_MERGE}"
                )
        if not halves:
            raise self._refusal("changes nothing that this engine runs. Check what it targets.")
        modules = {}
        for module, pair in halves.items():
            if len(pair) != 2 or any(each.dtype not in FLOAT_TYPES for each in pair.values()):
                raise self._refusal(f"lacks a float lora_A or lora_B for {module}. Save it again.")
            down, up, name = pair["A"], pair["B"], _base_tensor(module, model, shapes)
            (outputs, inputs), rank = shapes[name], max((*down.shape[:1], 1))
            if (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
                raise self._refusal(
                    f"has factors of {list(up.shape)} and {list(down.shape)} for {module}, which "
                    f"is {[outputs, inputs]} here. Load the base model that it was trained on."
                )
            if rank > room.max_rank:
                raise self._refusal(
                    f"has rank {rank}, but max_lora_rank is {room.max_rank}. Raise that to {rank}."
                )
            divisor = math.sqrt(rank) if config.flag("use_rslora") else rank
            modules[name] = (down, up, _alpha(config, module) / divisor)
        return modules

    def _refusal(self, problem: str) -> ModelError:
        return ModelError(f"The adapter {self.request.lora_name!r:.200} {problem}")


def _room(model: Model) -> AdapterRoom:
    assert model.adapters is not None
    return model.adapters


def _base_tensor(module: str, model: Model, sites: Container[str]) -> str:
    """An adapter may have been trained on a vision model's decoder alone, under its own names."""
    names = (module, re.sub(r"^model\.", "model.language_model.", module))
    own, within = (published_name(f"{each}.weight", model.renames) for each in names)
    return within if own not in sites and within in sites else own


def _never_runs(tensor: str, model: Model) -> bool:
    """Such as a vision tower that is turned off. A tied head is not read either, but does run."""
    if any(spec.tensor == tensor for spec in model.weights.values()):
        return False
    is_spare = any(re.match(pattern, tensor) for pattern in model.unused)
    has_head = not model.pools or ANSWERS in model.encoders
    return is_spare and not (has_head and HEAD.fullmatch(tensor))


def _version(*paths: Path) -> str:
    try:
        states = [
            (it.st_dev, it.st_ino, it.st_size, it.st_ctime_ns) for it in map(Path.stat, paths)
        ]
    except OSError as error:
        raise ModelError(
            f"Cannot read {error.filename}: {error.strerror}. An adapter's files must stay in "
            "place while it is in use."
        ) from None
    return hashlib.sha256(repr(states).encode()).hexdigest()


def _alpha(config: Section, module: str) -> float:
    """A pattern is a regex for the end of the name, from a dot. The first that matches wins."""
    patterns = config.child("alpha_pattern")
    try:
        key = next((it for it in patterns.values if re.fullmatch(rf"(.*\.)?({it})", module)), None)
    except re.error:
        raise config.invalid("alpha_pattern", "an object whose keys are regexes") from None
    section, key = (config, "lora_alpha") if key is None else (patterns, key)
    return 0.0 if section.get(key) == 0 else section.number(key, 8)


def _read(tensor: StoredTensor) -> Floats:
    values = widen(tensor.read_all())
    if not np.isfinite(values).all():
        raise ModelError(
            f"The tensor {tensor.name} in {tensor.file.path} is not finite. Train it again."
        )
    return values
