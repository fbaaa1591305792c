"""The Hugging Face hub: its cache, read directly, and downloads through its client."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from snugllm.errors import ModelError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_READ_BYTES = 4 << 20


def is_offline() -> bool:
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.lower() in ("1", "true", "yes", "on")


def _default_cache() -> str:
    home = os.environ.get("HF_HOME") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return named or os.path.join(home, "hub")


@contextmanager
def _streamed_downloads() -> Iterator[None]:
    """Xet buffers hundreds of MB of a file. Plain HTTP does not, so Xet must be asked for."""
    from huggingface_hub import constants

    before = constants.HF_HUB_DISABLE_XET
    constants.HF_HUB_DISABLE_XET = before or "HF_HUB_DISABLE_XET" not in os.environ
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = before


def paths_within(folder: Path | None) -> list[str]:
    """The files in a folder and in those directly under it, where splits are often kept."""
    found = [*folder.glob("*"), *folder.glob("[!.]*/*")] if folder else []
    return sorted(each.relative_to(str(folder)).as_posix() for each in found if os.path.isfile(each))


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)


class Repository:
    """One revision of a model repository. It stays at the commit that was first cached."""

    def __init__(
        self, name: str, revision: str, token: str | bool | None, cache: str | None
    ) -> None:
        self._name = name
        self._revision = revision
        self._token = token
        self._cache = Path(os.path.expandvars(os.path.expanduser(cache or _default_cache())))
        self._root = self._cache / f"models--{name.replace('/', '--')}"
        self._commit = revision if _COMMIT.fullmatch(revision) else None

    def snapshot(self) -> Path | None:
        """The cache's folder for this revision, once the revision's commit is known."""
        if self._commit is None:
            try:
                self._commit = (self._root / "refs" / self._revision).read_text().strip() or None
            except (OSError, ValueError):
                return None
        return self._root / "snapshots" / self._commit if self._commit else None

    def download(self, name: str) -> Path | None:
        """None if the repository has no such file, or if we may not ask."""
        known_absent = (
            self.snapshot() and (self._root / f".no_exist/{self._commit}/{name}").exists()
        )
        if known_absent or is_offline():
            return None
        from huggingface_hub import errors, hf_hub_download

        with self._explained(name), _streamed_downloads():
            try:
                path = hf_hub_download(
                    self._name,
                    name,
                    revision=self._commit or self._revision,
                    token=self._token,
                    cache_dir=self._cache,
                    endpoint=os.environ.get("HF_ENDPOINT"),
                )
            except errors.LocalEntryNotFoundError as error:
                # Mirrors and proxies leave out the header that says what was not found.
                if _status(error) == 404:
                    return None
                raise
            except errors.EntryNotFoundError:
                return None
        return Path(path)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Fetches only what is read, and keeps none of it."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        from snugllm.config.remote_file import RemoteFile

        revision, endpoint = self._commit or self._revision, os.environ.get("HF_ENDPOINT")
        with self._explained(name):
            url = hf_hub_url(self._name, name, revision=revision, endpoint=endpoint)
            size = get_hf_file_metadata(url, token=self._token).size or 0
            remote = RemoteFile(url, build_hf_headers(token=self._token), size)
            with io.BufferedReader(remote, _READ_BYTES) as file:
                yield file

    def paths(self) -> list[str]:
        """The hub's list of files where it can be had, and otherwise what the cache holds."""
        if not is_offline():
            from huggingface_hub import HfApi

            try:
                with self._explained("the list of files"):
                    api = HfApi(os.environ.get("HF_ENDPOINT"), token=self._token)
                    info = api.model_info(self._name, revision=self._commit or self._revision)
                return sorted(each.rfilename for each in info.siblings or ())
            except ModelError:
                if self.snapshot() is None:
                    raise
        return paths_within(self.snapshot())

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:  # The client's HTTP library, and so its errors, vary by version.
            raise ModelError(self._explain(error, what)) from None

    def _explain(self, error: Exception, what: str) -> str:
        from huggingface_hub import errors

        login = "pass hf_token, set HF_TOKEN, or run `hf auth login`"
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self._name} is gated. Accept its terms at https://huggingface.co/{self._name}, "
                f"then {login}."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return (
                f"{self._name} has no revision {self._revision!r}. "
                "Set revision to one of its branches, tags or commits."
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"{self._name} is neither a local folder nor a repository on the Hugging Face hub. "
                f"Check the spelling; if it is private, {login}."
            )
        if isinstance(error, errors.EntryNotFoundError) and _status(error) == 404:
            return f"{self._name} has no {what}. Check the name."
        cause = error.__cause__ or error
        if isinstance(error, OSError) and error.errno and error.filename:
            return (
                f"Cannot save {what} of {self._name} in {self._cache}: {error.strerror}. "
                "Make room there, or choose another folder with download_dir."
            )
        status = _status(error)
        if status in (401, 403):
            return f"The hub refused access to {self._name} (HTTP {status}). To sign in, {login}."
        detail = (str(cause).strip().splitlines() or [type(cause).__name__])[0]
        return (
            f"Cannot download {what} of {self._name}, which is neither a local folder nor fully "
            f"cached: {detail.rstrip('.')}. Check the name, the network and HF_ENDPOINT."
        )
