"""A checkpoint's tensors by their published names, over however many files hold them."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from snugllm.config import ModelConfig
from snugllm.errors import ModelError
from snugllm.weights.sources.locate import INDEX, locate
from snugllm.weights.tensor_file import StoredTensor, TensorFile


def published_name(name: str, renames: Sequence[tuple[str, str]]) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


class Checkpoint(Collection[str]):
    """With an index, the names are known before any weight file is downloaded."""

    def __init__(self, config: ModelConfig, renames: Sequence[tuple[str, str]]) -> None:
        self._config = config
        self._renames = renames
        self.files: dict[str, TensorFile] = {}
        # From published name to file name and stored name.
        self._places: dict[str, tuple[str, str]] = {}

    def open(self) -> None:
        index, unindexed = locate(self._config)
        for stored, file_name in index.items():
            self._add(file_name, stored)
        self._open_files(unindexed)

    def close(self) -> None:
        for file in self.files.values():
            file.close()

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, name: str) -> StoredTensor:
        file_name, stored = self._places[name]
        self._open_files([file_name])
        file = self.files[file_name]
        if stored not in file.tensors:
            raise ModelError(
                f"The tensor {stored} is missing from {file.path}, where {INDEX} puts it. "
                "Fetch both files again."
            )
        return file.tensors[stored]

    def stored_name(self, name: str) -> str:
        return self._places[name][1]

    def rename(self, name: str, new_name: str) -> None:
        self._places[new_name] = self._places.pop(name)
        self._renames = [*self._renames, (f"^{re.escape(name)}$", new_name)]

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads and opens the files that hold these tensors, and no others."""
        self._open_files(sorted({self._places[name][0] for name in names}))

    def _open_files(self, file_names: Sequence[str]) -> None:
        wanted = [name for name in file_names if name not in self.files]
        for file_name, path in zip(wanted, self._config.files.fetch(wanted), strict=True):
            self.files[file_name] = TensorFile(path)
            for stored in self.files[file_name].tensors:
                self._add(file_name, stored)

    def _add(self, file_name: str, stored: str) -> None:
        name = published_name(stored, self._renames)
        _, first = self._places.setdefault(name, (file_name, stored))
        if first != stored:
            raise ModelError(
                f"{self._config.name} holds one tensor twice, as {first} and as {stored}. "
                "Remove one, or fetch the checkpoint again."
            )
