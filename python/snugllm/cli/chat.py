"""`snugllm chat`: a conversation in the terminal, one line for each message."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from snugllm.cli.engine_flags import add_engine_flags
from snugllm.cli.media import add_media_flags, media_parts
from snugllm.cli.session import Session, add_sampling_flags
from snugllm.config.text_files import read_lines
from snugllm.errors import RequestError

if TYPE_CHECKING:
    from snugllm.text.chat_template import Message

_HELP = "/reset starts over, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt", metavar="TEXT", help="The system message.")
    add_media_flags(parser)
    add_sampling_flags(parser, "Unset is what the context leaves.")
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> int:
    parts = media_parts(options)
    system = options.system_prompt
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    history = opening
    interactive = sys.stdin.isatty()
    with Session(options, max_tokens=None) as session:
        session.require_chat()
        piped = (line.removesuffix("\n") for line in read_lines(sys.stdin.buffer, "The input"))
        for line in _typed_lines() if interactive else piped:
            if line.strip() in ("/exit", "/quit"):
                break
            if line.strip() == "/reset":
                history = opening
            elif line.strip():
                first = parts and history is opening
                content = [*parts, {"type": "text", "text": line}] if first else line
                asked = [*history, {"role": "user", "content": content}]
                try:
                    history = [*asked, {"role": "assistant", "content": session.reply(asked)}]
                except (KeyboardInterrupt, RequestError) as error:
                    if not interactive:
                        raise
                    print(f"{error}\n{_HELP}", file=sys.stderr)
    return 0


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (Importing it gives `input` line editing and history.)
    print(_HELP, file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
