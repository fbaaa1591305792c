"""What the headers of a model's GGUF files say, without the vocabulary."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugllm.config.files import ModelFiles
from snugllm.config.gguf.header import Header, TensorEntry, read_header
from snugllm.config.gguf.locate import split_names
from snugllm.errors import ModelError
from snugllm.record import record

TOKENS, MERGES, TOKEN_TYPES = (
    f"tokenizer.ggml.{key}" for key in ("tokens", "merges", "token_type")
)
CONTROL, USER_DEFINED = 3, 4
# The converter keeps one stop token. A checkpoint's others are known by their spelling.
_STOPS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "</s>"),
    *("<turn|>", "<|tool_response>"),
}
_LONGEST_KEPT = 4096
_MOST_FACTORS = 4096


@record
class GgufFile:
    """One file, where it is or from where it can be fetched."""

    files: ModelFiles
    name: str

    @property
    def title(self) -> str:
        return f"{self.files.name.rstrip('/')}/{self.name}"

    def header(self, *skipped: str) -> Header:
        """Downloads nothing more."""
        with self.files.open(self.name) as file:
            return read_header(file, self.title, skipped)

    def without_tensors(self) -> bytes:
        """A GGUF file of its keys alone."""
        end = self.header(TOKENS, MERGES).values_end
        with self.files.open(self.name) as file:
            start = file.read(end)
        return start[:8] + bytes(8) + start[16:]


@dataclass(frozen=True, eq=False)
class GgufModel:
    first: GgufFile
    values: Mapping[str, Any]
    """Arrays are lists, and the vocabulary's are ranges of their length."""
    tensors: Mapping[str, tuple[str, TensorEntry]]
    """Each with its file's name."""
    file_sizes: Mapping[str, int]
    stop_ids: tuple[int, ...]

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture"))

    @property
    def is_quantized(self) -> bool:
        return any(entry.type.num_weights > 1 for _, entry in self.tensors.values())

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.tensors:
            raise ModelError(f"{self.first.title} lacks the tensor {tensor}. Convert it again.")
        return self.tensors[tensor][1].shape

    def factors(self, tensor: str) -> list[float]:
        """One of the few short tensors that are really settings."""
        shape, (file_name, entry) = self.shape(tensor), self.tensors[tensor]
        if entry.type.name != "F32" or len(shape) > 1 or shape[0] > _MOST_FACTORS:
            raise ModelError(f"{tensor} in {self.first.title} is no short list. Convert it again.")
        with self.first.files.open(file_name) as file:
            file.seek(entry.offset)
            return list(np.frombuffer(file.read(entry.num_bytes), "<f4").tolist())


def read_model(first: GgufFile) -> GgufModel:
    names = split_names(first.name)
    present = first.files.present_paths() if len(names) > 1 and first.files.is_local else names
    for name in names:
        if name not in present:
            raise _missing_split(first, name, len(names))
    header = first.header(MERGES)
    _check_kind(first, header, len(names))
    tensors: dict[str, tuple[str, TensorEntry]] = {}
    sizes = {}
    for name in names:
        part = header if name == first.name else GgufFile(first.files, name).header()
        if twice := part.tensors.keys() & tensors.keys():
            raise ModelError(
                f"{name} holds {min(twice)[:100]!r} as an earlier split does. Fetch them all again."
            )
        tensors |= {key: (name, entry) for key, entry in part.tensors.items()}
        sizes[name] = part.file_bytes
    values = {key: _kept(value) for key, value in header.values.items()}
    return GgufModel(first, values, tensors, sizes, _stop_ids(header.values))


def _check_kind(first: GgufFile, header: Header, num_files: int) -> None:
    values, title = header.values, first.title
    kind = str(values.get("general.type", "model"))
    if kind in ("mmproj", "clip-vision") or str(values.get("general.architecture")) == "clip":
        raise ModelError(
            f"{title} is an mmproj file, which holds only a model's image or audio encoder. "
            "Give the model's own GGUF file, which is usually beside it."
        )
    if kind != "model":
        raise ModelError(f"{title} is a GGUF {kind[:40]!r} file. Give a model's GGUF file.")
    count = values.get("split.count", 0)
    if isinstance(count, int) and max(count, 1) != num_files:
        raise ModelError(
            f"{title} is one of {max(count, 1)} splits, but its name does not say so. They must "
            f"lie side by side, named as in model-00001-of-{max(count, 1):05}.gguf."
        )


def _missing_split(first: GgufFile, name: str, count: int) -> ModelError:
    return ModelError(
        f"The split {name} is missing from {first.files.name}. The model needs all {count} "
        "side by side: fetch that one too."
    )


def _kept(value: Any) -> Any:
    if not isinstance(value, list | np.ndarray):
        return value
    if len(value) > _LONGEST_KEPT:
        return range(len(value))
    return value if isinstance(value, list) else value.tolist()


def _stop_ids(values: Mapping[str, Any]) -> tuple[int, ...]:
    named = (values.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    ids = [each for each in named if isinstance(each, int)]
    tokens, types = values.get(TOKENS), values.get(TOKEN_TYPES)
    if isinstance(tokens, list) and isinstance(types, np.ndarray):
        added = np.flatnonzero(np.isin(types[: len(tokens)], (CONTROL, USER_DEFINED))).tolist()
        found = {tokens[index]: index for index in added if tokens[index] in _STOPS}
        if "<|return|>" in found:
            found.pop("<|end|>", None)  # In Harmony it closes one message of several.
        ids += found.values()
    return tuple(dict.fromkeys(ids))
