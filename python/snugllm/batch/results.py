"""The results file of a batch, which is also the record of what a resumed run may skip."""

from __future__ import annotations

import codecs
import json
import os
import re
import sqlite3
import stat
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

from pydantic_core import from_json

from snugllm.errors import ConfigError
from snugllm.server.documents import encode
from snugllm.server.failures import ApiError

Mode = Literal["new", "resume", "overwrite"]
CustomId = str | int

_RECORD_START = b'{"id":"batch_req_'
# Another program may have reordered the keys, but only we leave a last line unended.
_RECORD_END = re.compile(rb'\}\s*\n\Z|"error": ?null\}\s*\Z')
_HEAD_BYTES, _TAIL_BYTES = 256 << 10, 64


class ResultFile:
    """Opening it checks everything and changes no earlier result. `begin` does that."""

    def __init__(self, target: str, mode: Mode) -> None:
        self._name, self._mode = target, mode
        # An unnamed database spills to a temporary file, so memory does not grow with the batch.
        self._index = sqlite3.connect("")
        self._index.executescript(
            "PRAGMA cache_size = -512; PRAGMA journal_mode = OFF;"
            "CREATE TABLE done (key TEXT PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE seen (key TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;"
        )
        self._kept_bytes = 0
        self._needs_newline = False
        try:
            self._file: BinaryIO = self._open(target)
        except OSError as error:
            raise self._cannot_write(error) from None
        status = os.fstat(self._file.fileno())
        self._regular = target != "-" and stat.S_ISREG(status.st_mode)
        try:
            if self._regular:
                self._lock()
                self._check_earlier_results(status.st_size)
            elif mode == "resume":
                raise ConfigError(f"--resume needs a results file to read, and {target} is none.")
        except BaseException:
            self.close()
            raise

    def begin(self) -> None:
        """Drops what is to be overwritten, or the record that a kill cut in half."""
        if self._regular:
            self._file.truncate(self._kept_bytes)
            self._file.write(b"\n" * self._needs_newline)

    def is_done(self, custom_id: CustomId | None, line: int) -> bool:
        found = self._index.execute("SELECT 1 FROM done WHERE key = ?", (_key(custom_id, line),))
        return found.fetchone() is not None

    def first_line_of(self, custom_id: CustomId, line: int) -> int:
        """Notes that this line has the id, and gives the first that did."""
        key = _key(custom_id, line)
        self._index.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (key, line))
        return int(self._index.execute("SELECT line FROM seen WHERE key = ?", (key,)).fetchone()[0])

    def write(
        self, custom_id: CustomId | None, line: int, result: dict[str, Any] | ApiError
    ) -> None:
        status, body, error = 200, result, None
        if isinstance(result, ApiError):
            status, body = result.status, result.body()
            error = body["error"] | {"line": line}
            error["message"] = f"Line {line}: {error['message']}"
        name = uuid.uuid4().hex
        record = {
            "id": f"batch_req_{name}",
            "custom_id": custom_id,
            "response": {"status_code": status, "request_id": f"req_{name}", "body": body},
            "error": error,
        }
        try:
            self._file.writelines((*encode(record), b"\n"))
            self._file.flush()
        except OSError as failure:
            raise self._cannot_write(failure) from None

    def close(self) -> None:
        self._index.close()
        try:
            with self._file:
                if self._regular:
                    os.fsync(self._file.fileno())
        except OSError as error:
            raise self._cannot_write(error) from None

    @staticmethod
    def _open(target: str) -> BinaryIO:
        if target == "-":
            return open(sys.stdout.fileno(), "wb", closefd=False)
        path = Path(target).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab")

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"Another run is still writing to {self._name}.") from None
            except OSError:
                pass  # Some network file systems have no locks.

    def _check_earlier_results(self, size: int) -> None:
        if size and self._mode == "new":
            raise ConfigError(
                f"{self._name} already holds results. Add --resume to finish that run, add "
                "--overwrite to discard it, or choose another file."
            )
        if self._mode != "resume":
            return
        with Path(self._name).expanduser().open("rb") as earlier:
            for number, (head, tail) in enumerate(_ends_of_lines(earlier), 1):
                has_newline = (tail or head).endswith(b"\n")
                if (tail or head.strip()) and not self._note_done(head, tail):
                    start = head.rstrip(b"\0")[: len(_RECORD_START)]
                    if not has_newline and _RECORD_START.startswith(start):
                        return
                    raise ConfigError(
                        f"Line {number} of {self._name} is not a batch result in UTF-8, so the "
                        "run cannot be resumed. Remove that line, or choose another file."
                    )
                self._kept_bytes, self._needs_newline = earlier.tell(), not has_newline

    def _note_done(self, head: bytes, tail: bytes) -> bool:
        """A long record is known by its two ends, and is whole if it ends as a record does."""
        if tail and not _RECORD_END.search(tail):
            return False
        try:
            record = from_json(head.removeprefix(codecs.BOM_UTF8), allow_partial=bool(tail))
            if "response" not in record:
                return False
            custom_id = record["custom_id"]
            key = _key(custom_id, record["error"]["line"] if custom_id is None else 0)
        except (ValueError, KeyError, TypeError):
            return False
        self._index.execute("INSERT OR IGNORE INTO done VALUES (?)", (key,))
        return True

    def _cannot_write(self, error: OSError) -> ConfigError:
        return ConfigError(f"Cannot write results to {self._name}: {error.strerror}.")


def _ends_of_lines(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Each line whole and with no tail, or only its two ends. One result may be many megabytes."""
    while head := file.readline(_HEAD_BYTES):
        piece, tail = head, b""
        while not piece.endswith(b"\n") and (piece := file.readline(_HEAD_BYTES)):
            tail = ((tail or head)[-_TAIL_BYTES:] + piece)[-_TAIL_BYTES:]
        yield head, tail


def _key(custom_id: CustomId | None, line: int) -> str:
    """A line too broken to have an id is known by its number."""
    return f"line {line}" if custom_id is None else json.dumps(custom_id)
