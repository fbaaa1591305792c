"""Loads media by URL, within what the engine's arguments allow."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from contextvars import ContextVar
from io import BytesIO
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from snugllm.config.multimodal import Modality
from snugllm.errors import ConfigError, RequestError
from snugllm.media.decoding.file import MediaFile, decode_base64
from snugllm.record import record

on_hold: ContextVar[Callable[[int], None] | None] = ContextVar("on_hold", default=None)
"""Told the size of each downloaded chunk before it is kept in memory. It may raise to refuse."""


@record
class MediaURL:
    """A URL from a chat message. Unlike a string in `multi_modal_data`, it is never a path."""

    url: str


class Fetcher:
    """A server keeps downloads in its bounded queue. Offline calls, which may be of any length,
    keep them in temporary files.
    """

    def __init__(
        self, local_path: str | None, domains: Sequence[str] | None, serving: bool
    ) -> None:
        self._root = Path(local_path).expanduser().resolve() if local_path else None
        if self._root and not self._root.is_dir():
            raise ConfigError(f"allowed_local_media_path {local_path!r} is not a folder.")
        self._domains = [domains] if isinstance(domains, str) else list(domains or ())
        self._serving = serving

    def load(self, url: str, modality: Modality) -> MediaFile:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            # Offline, the caller keeps the string anyway. Audio is read in many goes.
            return _data_url(url, lazily=not self._serving and modality != "audio")
        if scheme == "file":
            return self._file_url(url)
        if scheme not in ("http", "https"):
            raise RequestError(
                f"its URL {url[:60]!r} must start with data:, http://, https:// or file://."
            )
        from snugllm.media.download import download

        with closing(download(url, modality, self._domains)) as chunks:
            return _in_memory(chunks) if self._serving else _on_disk(chunks)

    def _file_url(self, url: str) -> MediaFile:
        from urllib.request import url2pathname

        if self._root is None:
            raise RequestError(
                "file: URLs are off. Set allowed_local_media_path (--allowed-local-media-path) "
                "to a folder that holds the file, or send a data: URL."
            )
        try:
            parts = urlsplit(url)
            local = parts.netloc in ("", "localhost")
            path = Path(url2pathname(parts.path)).resolve() if local else None
        except (OSError, ValueError, RuntimeError):
            path = None
        if path is None or not path.is_relative_to(self._root):
            raise RequestError(f"{url!r:.200} is not a file under allowed_local_media_path.")
        return MediaFile.from_path(path)


def _data_url(url: str, lazily: bool) -> MediaFile:
    start = url.find(",", 0, 1024) + 1
    if not start:
        raise RequestError("its data: URL must have the form data:<type>;base64,<bytes>.")
    in_base64 = url[:start].lower().endswith(";base64,")
    if in_base64 and "%" not in url:
        if lazily:
            return MediaFile.from_base64(url, start)
        return MediaFile.from_bytes(decode_base64(url[start:]))
    data = unquote_to_bytes(url[start:].encode(errors="replace"))
    return MediaFile.from_bytes(decode_base64(data) if in_base64 else data)


def _in_memory(chunks: Iterator[bytes]) -> MediaFile:
    hold = on_hold.get()
    body = BytesIO()
    for chunk in chunks:
        if hold:
            hold(len(chunk))
        body.write(chunk)
    return MediaFile.from_bytes(body.getvalue())


def _on_disk(chunks: Iterator[bytes]) -> MediaFile:
    import tempfile

    descriptor, path = tempfile.mkstemp(prefix="snugllm-media-")
    try:
        with open(descriptor, "wb") as file:
            file.writelines(chunks)
        source = MediaFile.from_path(path)
    except BaseException:
        os.unlink(path)
        raise
    weakref.finalize(source, Path(path).unlink, missing_ok=True)
    return source
