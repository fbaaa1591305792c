"""Opens video and audio files with FFmpeg, which may read that one file and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

from snugllm.config.multimodal import Modality
from snugllm.errors import RequestError
from snugllm.media.decoding.encoded import Encoded
from snugllm.media.decoding.limits import MAX_PIXELS
from snugllm.media.decoding.truncation import check_complete
from snugllm.media.errors import damaged

# Playlists and the like are left out: they name other files and URLs, which FFmpeg would open.
_DEMUXERS = {
    "video": "mov,matroska,gif",
    "audio": "wav,w64,flac,mp3,ogg,aac,aiff,caf,mov,matroska",
}
_FORMATS = {"video": "an MP4, MOV, WebM, MKV or GIF", "audio": "a WAV, FLAC, MP3, OGG or M4A"}


@contextmanager
def open_container(encoded: Encoded, modality: Modality) -> Iterator[InputContainer]:
    """FFmpeg's errors, within the block too, become request errors."""
    options = {
        "format_whitelist": _DEMUXERS[modality],
        "protocol_whitelist": "none",
        # Opening may decode a frame to learn about its stream.
        "max_pixels": str(MAX_PIXELS["video"] if modality == "video" else 1),
    }
    with encoded.open() as file:
        check_complete(file)
        try:
            container = av.open(
                file,
                "r",
                options=options,
                metadata_errors="ignore",
            )
        except (av.FFmpegError, OSError, ValueError):
            raise RequestError(
                f"it is corrupt, truncated or not {_FORMATS[modality]} file. Save it again as one."
            ) from None
        try:
            with container:
                yield container
        except RequestError:
            raise
        except (av.FFmpegError, OSError, ValueError) as error:
            raise damaged(error) from None
