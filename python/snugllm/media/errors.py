"""Errors about one item. Readers say what is wrong with "it", and `naming` says which it is."""

from collections.abc import Iterator
from contextlib import contextmanager

from snugllm.errors import RequestError


class MediaError(RequestError):
    """A prompt's own media are at fault, so the other prompts of its call go on."""


def damaged(detail: object) -> RequestError:
    """The error for a file that cannot be decoded to its end."""
    reason = getattr(detail, "strerror", None) or str(detail) or type(detail).__name__
    return RequestError(f"it is corrupt or truncated ({reason:.200}). Save or copy it again.")


@contextmanager
def naming(name: str, modality: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if type(error) is not RequestError or error.param == "mm_processor_kwargs":
            raise
        raise MediaError(f"{name} cannot be used: {error}", error.param or modality) from None
