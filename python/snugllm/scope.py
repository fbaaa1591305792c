"""Who may share a cache entry or see a stored result: callers with one API key and one salt."""

import hashlib
from contextvars import ContextVar

caller: ContextVar[str] = ContextVar("caller", default="")
"""A digest of the API key of the request at hand, or empty where there are no keys.

It follows the request onto worker threads, so no route has to pass it on.
"""


class Scope(str):
    """A digest, which is as cheap to copy into each sequence as the salt may not have been."""


def scope_of(salt: str | None) -> Scope | None:
    """That of the present caller with this salt. None if there is neither a key nor a salt."""
    key = caller.get()
    if isinstance(salt, Scope):
        return salt
    if salt is None and not key:
        return None
    digest = hashlib.blake2b(f"{key}:{salt is None}:".encode(), digest_size=16)
    digest.update((salt or "").encode(errors="surrogatepass"))
    return Scope(digest.hexdigest())
