"""A media file's bytes, wherever they lie. They are read again when the item is admitted."""

from __future__ import annotations

import base64
import binascii
import hashlib
import io
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

from snugllm.errors import RequestError

_READ_BYTES = 1 << 20
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True, eq=False)
class MediaFile:
    open: Callable[[], BinaryIO]
    num_bytes: int
    open_bytes: int = 0
    """The memory that `open` takes."""

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> MediaFile:
        kept = bytes(data)
        return cls(lambda: io.BytesIO(kept), len(kept))

    @classmethod
    def from_base64(cls, text: str, start: int = 0) -> MediaFile:
        """Decodes at each use, so that the caller's string is the only lasting copy."""
        return cls(
            lambda: io.BytesIO(decode_base64(text[start:])),
            (len(text) - start) * 3 // 4,
            open_bytes=3 * len(text),
        )

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> MediaFile:
        try:
            path = os.path.abspath(os.path.expanduser(path))
            found = os.stat(path)
        except (OSError, ValueError) as error:
            raise _unreadable(path, error) from None
        if not stat.S_ISREG(found.st_mode):
            raise RequestError(f"{path!r} is not a regular file.")

        def reopen() -> BinaryIO:
            try:
                now = os.stat(path)
                # Other content must never be cached under the first content's hash.
                if (now.st_size, now.st_mtime_ns) != (found.st_size, found.st_mtime_ns):
                    raise RequestError(f"{path!r} changed while it was queued. Send it again.")
                return open(path, "rb")
            except OSError as error:
                raise _unreadable(path, error) from None

        return cls(reopen, found.st_size)

    @cached_property
    def digest(self) -> bytes:
        hasher = hashlib.sha256()
        with self.open() as file:
            while chunk := file.read(_READ_BYTES):
                hasher.update(chunk)
        return hasher.digest()


def decode_base64(text: str | bytes) -> bytes:
    """Takes either alphabet, with or without line breaks and padding."""
    try:
        raw = text.encode("ascii") if isinstance(text, str) else text
        raw = raw.translate(_URL_SAFE, b" \t\r\n=")
        return base64.b64decode(raw + b"=" * (-len(raw) % 4), validate=True)
    except (binascii.Error, UnicodeError):
        raise RequestError("it is not valid base64. Encode the file's bytes again.") from None


def _unreadable(path: object, error: Exception) -> RequestError:
    reason = getattr(error, "strerror", None) or error
    return RequestError(f"the file {str(path)!r:.300} cannot be read: {reason}.")
