"""`snugllm chat`: a conversation in the terminal, or one line for each message from a pipe."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from typing import TYPE_CHECKING

from snugllm.cli.conversation import Conversation
from snugllm.cli.engine_flags import add_engine_flags
from snugllm.cli.media import add_media_flags, media_parts
from snugllm.cli.session import Session, add_sampling_flags
from snugllm.config.text_files import read_lines
from snugllm.errors import RequestError, StepError
from snugllm.logs import log_only_warnings

if TYPE_CHECKING:
    from snugllm.cli.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt", metavar="TEXT", help="The system message.")
    add_media_flags(parser)
    add_sampling_flags(parser, "Unset is what the context leaves.")
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> int:
    parts = media_parts(options)
    terminal = None
    if sys.stdin.isatty():
        from snugllm.cli.terminal import Terminal

        log_only_warnings()
        terminal = Terminal()
        terminal.note("Loading the model...")
    with Session(options, max_tokens=None) as session:
        session.require_chat()
        conversation = Conversation(session, options.system_prompt, parts)
        if terminal is None:
            _answer_pipe(conversation)
        else:
            _talk(conversation, terminal)
    return 0


def _answer_pipe(conversation: Conversation) -> None:
    for line in read_lines(sys.stdin.buffer, "The input"):
        if not line.strip():
            continue
        if (note := conversation.command(line)) is None:
            request, note = conversation.ask(line.removesuffix("\n"))
            conversation.record(conversation.session.print_answer(request))
        if note:
            print(note, file=sys.stderr)
        if conversation.is_over:
            return


def _talk(conversation: Conversation, terminal: Terminal) -> None:
    plan = conversation.session.engine.plan
    terminal.note(
        f"{plan.model_name}, with a context of {plan.max_model_len:,} tokens. "
        "/help lists the commands."
    )
    while not conversation.is_over:
        try:
            if text := terminal.read():
                if (note := conversation.command(text)) is None:
                    _answer(conversation, text, terminal)
                else:
                    terminal.note(note)
        except (RequestError, StepError) as error:
            terminal.warn(str(error))
        except KeyboardInterrupt:
            terminal.note("Ctrl-D or /exit leaves.")
        except EOFError:
            return


def _answer(conversation: Conversation, text: str, terminal: Terminal) -> None:
    """An answer that Ctrl-C stops stays in the conversation as far as it got."""
    session = conversation.session
    request, note = conversation.ask(text)
    if note:
        terminal.note(note)
    answer, num_tokens, first_time, note = "", 0, 0.0, "Stopped."
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(session.start(request)) as deltas,
        terminal.answer() as show,
    ):
        for delta in deltas:
            first_time = first_time or time.monotonic()
            answer, num_tokens = answer + delta.text, num_tokens + len(delta.token_ids)
            show(delta.text)
        note = session.note_on_cut(request, delta)
    if answer:
        conversation.record(answer)
    conversation.num_tokens += num_tokens
    figures = f"context {conversation.num_tokens:,} of {session.engine.plan.max_model_len:,}"
    if num_tokens > 1 and (seconds := time.monotonic() - first_time):
        figures = f"{(num_tokens - 1) / seconds:.1f} tokens/s, {figures}"
    terminal.note(f"{note or ''} ({figures})".lstrip())
