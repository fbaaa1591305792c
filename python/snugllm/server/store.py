"""Documents that clients may come back for, within a pool of the ledger."""

from __future__ import annotations

import threading
from collections import OrderedDict

from snugllm._native import Ledger
from snugllm.scope import scope_of

# An entry's key, and its place in the dict.
_ENTRY_BYTES = 512


class DocumentStore:
    """Drops the least recently used to make room. Any thread may use it.

    A document is seen only by callers with the API key that stored it.
    """

    def __init__(self, ledger: Ledger, pool: str) -> None:
        self.max_bytes = ledger.usage()[pool].capacity_bytes
        self._claim = ledger.claim(pool)
        self._entries: OrderedDict[tuple[str | None, str], bytes] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def used_bytes(self) -> int:
        return self._claim.held_bytes

    def put(self, name: str, data: bytes) -> bool:
        """False, with nothing dropped, if it is larger than the whole store."""
        key, num_bytes = (scope_of(None), name), len(data) + _ENTRY_BYTES
        if num_bytes > self.max_bytes:
            return False
        with self._lock:
            self._drop(key)
            while self._claim.grow(num_bytes):
                self._drop(next(iter(self._entries)))
            self._entries[key] = data
        return True

    def get(self, name: str) -> bytes | None:
        key = (scope_of(None), name)
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def delete(self, name: str) -> None:
        with self._lock:
            self._drop((scope_of(None), name))

    def _drop(self, key: tuple[str | None, str]) -> None:
        if (data := self._entries.pop(key, None)) is not None:
            self._claim.shrink(len(data) + _ENTRY_BYTES)
