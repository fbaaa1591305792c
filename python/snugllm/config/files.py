"""A model's files, in a folder or in a hub repository that is fetched as they are needed."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from snugllm.config import hub
from snugllm.config.text_files import NOT_UNICODE
from snugllm.errors import ModelError

logger = logging.getLogger(__name__)

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt")
_REPOSITORY_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class ModelFiles:
    """Finds files by their name in the repository. Can be pickled, and shared among threads.

    The cache also records which files a repository lacks. So a model that has started once starts
    again without the network, and without importing huggingface_hub.
    """

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        token: str | bool | None = None,
        download_dir: str | None = None,
    ) -> None:
        self.name = name
        self._folder = Path(os.path.expanduser(name))
        self._repository: hub.Repository | None = None
        self._complete = True
        self._has_weights = self._cache_only = False
        if os.path.isdir(self._folder):
            self._folder = self._folder.absolute()
            return
        _require_repository_id(name, self._folder)
        self._repository = hub.Repository(name, revision or "main", token, download_dir)
        snapshot = self._repository.snapshot()
        self._has_weights = snapshot is not None and any(
            each.suffix in (".safetensors", ".weights") for each in snapshot.glob("*")
        )
        self._complete = self._has_weights

    @property
    def is_local(self) -> bool:
        return self._repository is None

    @property
    def home(self) -> Path:
        """The folder that holds it, or that it is downloaded into."""
        return self._repository.cache if self._repository else self._folder

    @property
    def is_complete(self) -> bool:
        """Whether the model is expected to start without asking the hub, so far."""
        return self._complete

    def path(self, name: str) -> Path | None:
        """An optional file, downloaded if need be. None if the model has no such file."""
        found, repository = self._find(name), self._repository
        if found or repository is None or self._cache_only:
            return found
        try:
            return self._download(name)
        except ModelError as error:
            if not self._has_weights and not (repository.outage and repository.snapshot()):
                raise
            self._cache_only = True
            logger.warning("%s Going on with the cached files, which may lack settings.", error)
            return None

    def first(self, *names: str) -> Path | None:
        """Any one of several files, of which the model should have one. Earlier ones win."""
        found = next(filter(None, map(self._find, names)), None)
        return found or next(filter(None, map(self._download, names)), None)

    def vocabulary(self) -> Path | None:
        """The file that the tokenizer is best built from, even if the cache has only another."""
        found = next(filter(None, map(self.path, VOCABULARIES)), None)
        return found or self.first(*VOCABULARIES)

    def fetch(self, names: Iterable[str]) -> list[Path]:
        """Files that must exist, downloaded with progress if need be."""
        paths = []
        for name in names:
            path = self.first(name)
            if path is None:
                raise ModelError(f"{self.name} has no {name}. {self.missing_file_advice()}")
            paths.append(path)
        return paths

    def json(self, name: str) -> dict[str, Any] | None:
        """An optional file that holds a JSON object."""
        path = self.path(name)
        return None if path is None else read_json(path)

    def names(self) -> list[str]:
        """The files at the top of the folder or repository. May ask the hub; downloads nothing."""
        return [each for each in self.paths() if "/" not in each]

    def paths(self) -> list[str]:
        """The same, with the files in its folders."""
        return self._repository.paths() if self._repository else self.present_paths()

    def present_paths(self) -> list[str]:
        """Those that need no download."""
        return hub.paths_within(self._repository.snapshot() if self._repository else self._folder)

    def need_only(self, names: Iterable[str]) -> None:
        """The model is these files alone, and so is complete once they are here."""
        self._complete = all(map(self._find, names))

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """For reading parts of a file that must exist. One that is not here is not downloaded."""
        if path := self._find(name):
            try:
                with path.open("rb") as file:
                    yield file
            except OSError as error:
                raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
        elif self._repository is None or hub.is_offline():
            raise ModelError(f"{self.name} has no {name}. {self.missing_file_advice()}")
        else:
            with self._repository.open(name) as file:
                yield file

    def missing_file_advice(self) -> str:
        if self._repository is not None and hub.is_offline():
            return "It is not in the cache, and HF_HUB_OFFLINE is set. Unset it to download."
        return "Check that this is a complete checkpoint in the Hugging Face layout."

    def _find(self, name: str) -> Path | None:
        # Names come from files such as the weights index, which must not reach outside the model.
        if any(p.anchor or ".." in p.parts for p in (PurePosixPath(name), PureWindowsPath(name))):
            raise ModelError(f"{self.name} refers to {name!r}, which lies outside its folder.")
        folder = self._folder if self._repository is None else self._repository.snapshot()
        return folder / name if folder is not None and os.path.isfile(folder / name) else None

    def _download(self, name: str) -> Path | None:
        if self._repository is None or not self._repository.must_ask(name):
            return None
        self._complete = False
        return self._repository.download(name)


def read_json_value(path: Path, each_object: Callable[[Any], object] | None = None) -> object:
    try:
        return json.loads(path.read_bytes(), object_hook=each_object)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ModelError(f"{path} {NOT_UNICODE}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Mend or replace it.") from None


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise ModelError(f"{path} must hold a JSON object. Mend or replace it.")
    return content


def _require_repository_id(name: str, path: Path) -> None:
    if os.path.isfile(path):
        raise ModelError(f"{name} is a file. Give the folder that holds it: {path.parent}")
    if match := re.match(r"https?://(?:huggingface\.co|hf\.co)/([^/]+/[^/?#]+)", name):
        raise ModelError(f"{name} is a URL. Give the repository id: {match[1]}")
    if not _REPOSITORY_ID.fullmatch(name) or "--" in name or ".." in name or len(name) > 200:
        raise ModelError(
            f"There is no folder {name}, and it is not a Hugging Face repository id "
            "such as 'HuggingFaceTB/SmolLM2-135M-Instruct'. Check the path."
        )


def read_versioned_json(path: Path, newest: int, cure: str) -> dict[str, Any]:
    """Refuses a file that a later release wrote. `cure` is what can be done without upgrading."""
    content = read_json(path)
    version = content.get("version")
    if isinstance(version, int) and version > newest:
        raise ModelError(
            f"{path} has format version {version}, which is newer than this snugllm reads "
            f"({newest}). Upgrade snugllm, or {cure}."
        )
    return content
