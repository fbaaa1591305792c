"""A checkpoint's tensors by their published names, over however many files hold them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing

from snugllm.config import ModelConfig
from snugllm.errors import ModelError
from snugllm.graph.weights import ExpertBank
from snugllm.weights.sources.locate import INDEX, locate
from snugllm.weights.stacks import Share, Stacks
from snugllm.weights.tensor_file import StoredTensor, TensorFile

Renames = Sequence[tuple[str, str]]


def published_name(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


class Checkpoint:
    """With an index, the names are known before any weight file is downloaded."""

    def __init__(
        self,
        config: ModelConfig,
        renames: Renames,
        stack: ExitStack,
        banks: Iterable[ExpertBank] = (),
    ) -> None:
        self._config, self._renames, self._stack = config, renames, stack
        self._files: dict[str, TensorFile] = {}
        # From published name to file name and stored name.
        self._places: dict[str, tuple[str, str]] = {}
        # The places of stacked experts, and the part of one that each name stands for.
        self._stacked: dict[str, tuple[str, str]] = {}
        self._shares: dict[str, Share] = {}
        self._stacks = Stacks(banks)
        index, unindexed = locate(self._config)
        for stored, file_name in index.items():
            self._add(file_name, stored)
        self._open_files(unindexed)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __getitem__(self, name: str) -> StoredTensor:
        tensor = self._tensor(*self._places[name])
        share = self._shares.get(name)
        return self._stacks.cut(tensor, share, self._find_stack) if share else tensor

    def _find_stack(self, name: str) -> StoredTensor | None:
        return self._tensor(*self._stacked[name]) if name in self._stacked else None

    def _tensor(self, file_name: str, stored: str) -> StoredTensor:
        self._open_files([file_name])
        file = self._files[file_name]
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
        wanted = [name for name in file_names if name not in self._files]
        if not wanted:
            return
        for file_name, path in zip(wanted, self._config.files.fetch(wanted), strict=True):
            self._files[file_name] = self._stack.enter_context(closing(TensorFile(path)))
            for stored in self._files[file_name].tensors:
                self._add(file_name, stored)

    def _add(self, file_name: str, stored: str) -> None:
        published, place = published_name(stored, self._renames), (file_name, stored)
        for name, share in self._stacks.names(published).items():
            _, first = self._places.setdefault(name, place)
            if first != stored:
                raise ModelError(
                    f"{self._config.name} holds one tensor twice, as {first} and as {stored}. "
                    "Remove one, or fetch the checkpoint again."
                )
            if share:
                self._shares[name] = share
                self._stacked.setdefault(published, place)
