"""The `--image`, `--video` and `--audio` flags."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from snugllm.config.multimodal import MODALITIES, Modality
from snugllm.errors import RequestError


class _AddItem(argparse.Action):
    """Keeps the order of the items across the three flags."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, True)
        namespace.media = [*namespace.media, (self.dest, values)]


def add_media_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(media=[])
    for modality in MODALITIES:
        parser.add_argument(
            f"--{modality}",
            action=_AddItem,
            metavar="FILE",
            help=f"{modality} to put before the prompt, as a path or a URL; may be repeated",
        )


def media_parts(options: argparse.Namespace) -> list[dict[str, Any]]:
    """Chat parts, in the order of the flags. A missing file is reported before the model loads."""
    return [_part(modality, value) for modality, value in options.media]


def file_or_url(value: str, what: str, modality: Modality) -> Path | str:
    if value.lower().startswith(("http://", "https://", "file://", "data:")):
        return value
    path = Path(value).expanduser()
    if not path.is_file():
        raise RequestError(f"{what} {value!r} is not a file. Check the path.", modality)
    return path


def _part(modality: Modality, value: str) -> dict[str, Any]:
    return {"type": modality, modality: file_or_url(value, f"--{modality}", modality)}
