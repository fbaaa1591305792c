"""`snugllm generate --each-image`: one prompt, answered for each of many images."""

from __future__ import annotations

import json
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugllm.errors import RequestError, StepError

if TYPE_CHECKING:
    from snugllm.cli.session import Session
    from snugllm.engine.request import Delta

logger = logging.getLogger(__name__)

_SUFFIX = re.compile(r"\.(avif|bmp|gif|hei[cf]|jfif|jpe|jpe?g|png|tiff?|webp)", re.IGNORECASE)
# Enough to decode in batches, and few enough that the first lines come soon.
_MOST_AT_ONCE = 8


def find_images(given: Iterable[str]) -> list[Path]:
    """A file is taken whatever its name. A folder gives its images, without the hidden ones."""
    images = []
    for name in given:
        path = Path(name).expanduser()
        try:
            found = [path] if path.is_file() else sorted(filter(_is_image, path.iterdir()))
        except OSError as error:
            raise RequestError(f"Cannot read {name!r}: {error.strerror}. Check the path.") from None
        if not found:
            raise RequestError(f"The folder {name!r} holds no images. Subfolders are not searched.")
        images += found
    return images


def caption_each(
    session: Session, images: Sequence[Path], content: Sequence[dict[str, Any]], as_json: bool
) -> int:
    """Prints the answers in order. A bad image costs only itself, and makes the exit status 1."""
    at_once = min(_MOST_AT_ONCE, session.engine.plan.max_num_seqs)
    running: deque[tuple[Path, Iterable[Delta] | RequestError]] = deque()

    def in_order() -> Iterator[tuple[Path, Iterable[Delta] | RequestError]]:
        for path in images:
            message = {"role": "user", "content": [{"type": "image", "image": path}, *content]}
            try:
                running.append((path, session.start(session.prepare_chat([message]))))
            except RequestError as error:
                running.append((path, error))
            if len(running) == at_once:
                yield running.popleft()
        yield from running

    num_failed = sum(not _report(path, answer, as_json) for path, answer in in_order())
    if num_failed:
        logger.warning("%d of %d images failed.", num_failed, len(images))
    return int(num_failed > 0)


def _report(path: Path, answer: Iterable[Delta] | RequestError, as_json: bool) -> bool:
    """Whether it was answered."""
    try:
        if isinstance(answer, RequestError):
            raise answer
        deltas = list(answer)
    except (RequestError, StepError) as error:
        logger.warning("%r: %s", str(path), error)
        if as_json:
            print(json.dumps({"image": str(path), "error": str(error)}), flush=True)
        return False
    text = "".join(each.text for each in deltas).strip()
    if as_json:
        record = {"image": str(path), "text": text, "finish_reason": deltas[-1].finish_reason}
        if deltas[-1].stop_reason is not None:
            record["stop_reason"] = str(deltas[-1].stop_reason)
        print(json.dumps(record), flush=True)
    else:
        name = str(path) if str(path).isprintable() else ascii(str(path))
        print(name, " ".join(text.split()), sep="\t", flush=True)
    return True


def _is_image(path: Path) -> bool:
    return bool(_SUFFIX.fullmatch(path.suffix)) and not path.name.startswith(".") and path.is_file()
