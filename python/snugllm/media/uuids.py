"""A uuid is only a name for content that was sent with it. Every cache is keyed by the content."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

import numpy as np

from snugllm.arrays import Array
from snugllm.media.processors.interface import Header

if TYPE_CHECKING:
    from snugllm._native import MediaCache


def remember(cache: MediaCache, name: bytes, pieces: Sequence[tuple[bytes, Header]]) -> None:
    """`name` now stands for these keys, whatever it stood for before."""
    record = json.dumps([(key.hex(), astuple(header)) for key, header in pieces]).encode()
    if (room := cache.reserve(len(record))) is not None:
        room[:] = np.frombuffer(record, np.uint8)
        cache.commit(name, room)
    elif name in cache:
        # The name must not go on standing for other content, and one entry cannot be removed.
        cache.clear()


def recall(cache: MediaCache, name: bytes) -> list[tuple[bytes, Header, Array | None]]:
    """Each piece's key, header and payload, which stays in the cache for as long as it is held."""
    found = cache.get(name) if name in cache else None
    pieces = []
    for text, fields in json.loads(found[0].tobytes()) if found else ():
        key = bytes.fromhex(text)
        entry = cache.get(key) if key in cache else None
        pieces.append((key, Header.from_fields(fields), entry and entry[0]))
    return pieces
