"""The Hugging Face hub: its cache, read directly, and downloads through its client."""

from __future__ import annotations

import errno
import io
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO

from snugllm.errors import ConfigError, ModelError

logger = logging.getLogger(__name__)

_FULL = (errno.ENOSPC, errno.EDQUOT)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_READ_BYTES = 4 << 20
_TIMEOUT = "SNUGLLM_HUB_TIMEOUT"


def is_offline() -> bool:
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.lower() in ("1", "true", "yes", "on")


def _default_cache() -> str:
    home = os.environ.get("HF_HOME") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return named or os.path.join(home, "hub")


def _streamed(download: Callable[[], str]) -> str:
    """Xet buffers hundreds of MB of a file, so it is used only on request or of necessity."""
    from huggingface_hub import constants

    before = constants.HF_HUB_DISABLE_XET
    constants.HF_HUB_DISABLE_XET = before or "HF_HUB_DISABLE_XET" not in os.environ
    try:
        return download()
    except ValueError as error:
        if "too large" not in str(error):
            raise
    finally:
        constants.HF_HUB_DISABLE_XET = before
    logger.warning(
        "The hub sends a file this large only over Xet, which memory_budget cannot bound."
    )
    return download()


def paths_within(folder: Path | None) -> list[str]:
    """The files in a folder and in those directly under it, where splits are often kept."""
    found = [*folder.glob("*"), *folder.glob("[!.]*/*")] if folder else []
    return sorted(
        each.relative_to(str(folder)).as_posix() for each in found if os.path.isfile(each)
    )


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)


def _patience_seconds() -> float:
    text = os.environ.get(_TIMEOUT) or "3"
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise ConfigError(f"{_TIMEOUT}={text} is not valid. Give a number of seconds, such as 30.")


def _find_outage(name: str, revision: str, token: str | bool | None, seconds: float) -> str | None:
    """Asks on threads of their own, because no timeout covers the lookup of a host's name."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    outcomes: SimpleQueue[str | None] = SimpleQueue()

    def ask(url: str, any_answer_will_do: bool) -> None:
        try:
            get_hf_file_metadata(url, token=token, timeout=2 * seconds)
            outcomes.put(None)
        except Exception as error:  # The client's HTTP library, and so its errors, vary by version.
            status = _status(error)
            is_up = status and (any_answer_will_do or (status < 500 and status != 429))
            outcomes.put(None if is_up else str(error) or type(error).__name__)

    url = hf_hub_url(name, "config.json", revision=revision, endpoint=os.environ.get("HF_ENDPOINT"))
    # A mirror may take long over a file that it must fetch first, but not over its front page.
    for question in ((url, False), (url.partition(f"/{name}/resolve/")[0], True)):
        threading.Thread(target=ask, args=question, name="snugllm-hub", daemon=True).start()
        with suppress(Empty):
            return outcomes.get(timeout=seconds / 2)
    return f"the hub gave no answer in {seconds:g} s ({_TIMEOUT} sets a longer wait)"


class Repository:
    """One revision of a model repository. It stays at the commit that was first cached."""

    def __init__(
        self, name: str, revision: str, token: str | bool | None, cache: str | None
    ) -> None:
        self._name = name
        self._revision = revision
        self._token = token
        self.cache = Path(os.path.expandvars(os.path.expanduser(cache or _default_cache())))
        self._root = self.cache / f"models--{name.replace('/', '--')}"
        self._commit = revision if _COMMIT.fullmatch(revision) else None
        self._answers = False
        self.outage: str | None = None
        """Why the hub cannot be reached, once that is known. It is not tried again."""

    def snapshot(self) -> Path | None:
        """The cache's folder for this revision, once the revision's commit is known."""
        if self._commit is None:
            try:
                self._commit = (self._root / "refs" / self._revision).read_text().strip() or None
            except (OSError, ValueError):
                return None
        return self._root / "snapshots" / self._commit if self._commit else None

    def must_ask(self, name: str) -> bool:
        """Of a file that the cache lacks: whether the hub may have it, and may be asked."""
        return not is_offline() and not (self.snapshot() and self._absence(name).exists())

    def download(self, name: str) -> Path | None:
        """None if the repository has no such file."""
        from huggingface_hub import errors, hf_hub_download

        with self._explained(name):
            self._require_an_answer()
            try:
                download = partial(
                    hf_hub_download,
                    self._name,
                    name,
                    revision=self._commit or self._revision,
                    token=self._token,
                    cache_dir=self.cache,
                    endpoint=os.environ.get("HF_ENDPOINT"),
                )
                path = _streamed(download)
            except errors.LocalEntryNotFoundError as error:
                # Mirrors and proxies leave out the header that says what was not found.
                if _status(error) == 404:
                    self._note_absence(name)
                    return None
                raise
            except errors.EntryNotFoundError:
                self._note_absence(name)
                return None
        return Path(path)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Fetches only what is read, and keeps none of it."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        from snugllm.config.remote_file import RemoteFile

        revision, endpoint = self._commit or self._revision, os.environ.get("HF_ENDPOINT")
        with self._explained(name):
            self._require_an_answer()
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
                    self._require_an_answer()
                    api = HfApi(os.environ.get("HF_ENDPOINT"), token=self._token)
                    info = api.model_info(self._name, revision=self._commit or self._revision)
                return sorted(each.rfilename for each in info.siblings or ())
            except ModelError:
                if self.snapshot() is None:
                    raise
        return paths_within(self.snapshot())

    def _absence(self, name: str) -> Path:
        """The empty file by which the cache says that this commit has no such file."""
        return self._root / f".no_exist/{self._commit}/{name}"

    def _note_absence(self, name: str) -> None:
        if self.snapshot():
            with suppress(OSError):
                self._absence(name).parent.mkdir(parents=True, exist_ok=True)
                self._absence(name).touch()

    def _require_an_answer(self) -> None:
        """The client retries a hub that is down for half a minute, so it is first asked once."""
        if not self._answers and not self.outage:
            revision = self._commit or self._revision
            self.outage = _find_outage(self._name, revision, self._token, _patience_seconds())
            self._answers = not self.outage
        if self.outage:
            raise ConnectionError(self.outage)

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ConfigError, ModelError):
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
        if isinstance(error, OSError) and error.errno and (error.filename or error.errno in _FULL):
            return (
                f"Cannot save {what} of {self._name} in {self.cache}: {error.strerror}. "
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
