"""Reads parts of a file on the hub without downloading the rest."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from typing import Any

import httpx

_TIMEOUT = httpx.Timeout(30, connect=5)


class RemoteFile(io.RawIOBase):
    """Each read is one request, so put a large buffer before it."""

    def __init__(self, url: str, headers: Mapping[str, str], size: int) -> None:
        self._url, self._size, self._position = url, size, 0
        headers = {**headers, "Accept-Encoding": "identity"}
        self._client = httpx.Client(headers=headers, timeout=_TIMEOUT, follow_redirects=True)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self._size - self._position, 0)]
        if not view:
            return 0
        wanted, done = {"Range": f"bytes={self._position}-{self._position + len(view) - 1}"}, 0
        with self._client.stream("GET", self._url, headers=wanted) as response:
            response.raise_for_status()
            # A mirror may ignore the range, and send the file from its start.
            unwanted = 0 if response.status_code == httpx.codes.PARTIAL_CONTENT else self._position
            for chunk in response.iter_bytes():
                piece = chunk[unwanted : unwanted + len(view) - done]
                view[done : done + len(piece)] = piece
                unwanted, done = max(unwanted - len(chunk), 0), done + len(piece)
                if done == len(view):
                    break
        self._position += done
        return done

    def close(self) -> None:
        self._client.close()
        super().close()
