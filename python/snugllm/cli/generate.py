"""`snugllm generate`: a prompt's continuation streamed to stdout, or an answer for each image."""

from __future__ import annotations

import argparse
import sys

from snugllm.cli.captions import caption_each, find_images
from snugllm.cli.engine_flags import add_engine_flags
from snugllm.cli.media import add_media_flags, media_parts
from snugllm.cli.session import Session, add_sampling_flags
from snugllm.config.text_files import read_lines
from snugllm.errors import RequestError

_DEFAULT_MAX_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt", "-p", metavar="TEXT", help="The text to continue. `-` reads it from stdin."
    )
    parser.add_argument(
        "--chat",
        action="store_true",
        help="Send the prompt as a user's message, through the chat template. Media imply this.",
    )
    add_media_flags(parser)
    parser.add_argument(
        "--each-image",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="Answer the prompt once for each of these files, and for each image in these "
        "folders. Prints a line for each: its path, a tab and the answer.",
    )
    parser.add_argument(
        "--json", action="store_true", help="With --each-image, print each line as a JSON object."
    )
    add_sampling_flags(parser, f"Unset is {_DEFAULT_MAX_TOKENS}.")
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> int:
    parts = media_parts(options)
    images = find_images(options.each_image or ())
    if options.json and not images:
        raise RequestError("--json is for --each-image. A single answer is plain text.")
    if (text := options.prompt) == "-":
        text = "".join(read_lines(sys.stdin.buffer, "The prompt on stdin"))
    if not text and not parts and not images:
        problem = "No prompt is given" if text is None else "The prompt is empty"
        raise RequestError(f"{problem}. Give one with --prompt TEXT, or --prompt - to read stdin.")
    # A transcript ends by itself, and must not be cut short unasked.
    with Session(options, None if options.audio else _DEFAULT_MAX_TOKENS) as session:
        content = [*parts, {"type": "text", "text": text}] if text else parts
        if images:
            status = caption_each(session, images, content, options.json)
            return status or int(session.was_cut_by_memory)
        if parts or options.chat:
            session.reply([{"role": "user", "content": content}])
        else:
            session.complete(text)
    return int(session.was_cut_by_memory)
