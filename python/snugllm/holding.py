"""How work that is done for a request asks for memory, without knowing whose request it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

hold: ContextVar[Callable[[int], None]] = ContextVar("hold", default=lambda num_bytes: None)
"""Counts that many more bytes, or fewer if negative, and raises if there is no room for them.

The server's queue sets it. Elsewhere the inputs are the program's own, and nothing counts them.
"""


@contextmanager
def holding(num_bytes: int) -> Iterator[None]:
    hold.get()(num_bytes)
    try:
        yield
    finally:
        hold.get()(-num_bytes)
