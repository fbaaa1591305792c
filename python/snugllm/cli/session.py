"""What `generate` and `chat` share: sampling flags, and streaming an answer to stdout."""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import logging
import queue
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from snugllm.cli.engine_flags import engine_arguments
from snugllm.config import EngineArgs
from snugllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from snugllm.engine.request import Delta, Request
    from snugllm.text.chat_template import Message
    from snugllm.text.prompts import Prompt

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
SAMPLING_FLAGS = {
    "temperature": "0 always picks the likeliest token.",
    "top_p": "Sample from the likeliest tokens that together hold this probability.",
    "top_k": "Sample from this many of the likeliest tokens.",
    "min_p": "Leave out tokens below this share of the likeliest one's probability.",
    "repetition_penalty": "Above 1, discourages tokens that have already appeared.",
}


def add_sampling_flags(parser: argparse.ArgumentParser, max_tokens: str) -> None:
    group = parser.add_argument_group("sampling", "Unset ones follow generation_config.json.")
    group.add_argument("--max-tokens", metavar="N", help=f"The longest answer. {max_tokens}")
    for name, help in SAMPLING_FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", metavar="X", help=help)
    group.add_argument("--stop", action="append", metavar="TEXT", help="Stop here. May repeat.")
    group.add_argument("--ignore-eos", action="store_true", help="Go on past the end of the text.")


class Session:
    """An engine that prints its answers. Checks every flag before it loads anything."""

    def __init__(self, options: argparse.Namespace, max_tokens: int | None) -> None:
        names = (*SAMPLING_FLAGS, "max_tokens", "stop", "ignore_eos")
        given = {name: getattr(options, name) for name in names}
        given = {name: value for name, value in given.items() if value is not None}
        SamplingParams(**given)
        args = EngineArgs.create(**engine_arguments(options))

        from snugllm.engine.engine import Engine
        from snugllm.engine.thread import EngineThread

        self.engine = engine = Engine(args)
        self._thread = EngineThread(engine)
        settings: dict[str, Any] = {"max_tokens": max_tokens, **engine.defaults.values, **given}
        self.params = SamplingParams(**settings)
        self.was_cut_by_memory = False
        """Whether the fitted context has cut an answer short."""
        self._ids = itertools.count()
        self._warn_when_cut = "max_tokens" not in given
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A model may write any character, whatever the terminal's encoding.
            sys.stdout.reconfigure(errors="replace")

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.close()

    def require_chat(self) -> None:
        """Fails now, rather than after the user has typed a message."""
        if not self.engine.media.required:
            self.engine.preparer.chat([{"role": "user", "content": "Hello"}])

    def reply(self, messages: list[Message]) -> str:
        return self.print_answer(self.prepare_chat(messages))

    def complete(self, prompt: Prompt) -> str:
        return self.print_answer(self.engine.preparer.prepare(prompt, self.params))

    def prepare_chat(self, messages: list[Message]) -> Request:
        prompt, add_special_tokens = self.engine.preparer.chat(messages)
        options = {"add_special_tokens": add_special_tokens}
        return self.engine.preparer.prepare(prompt, self.params, tokenization_kwargs=options)

    def print_answer(self, request: Request) -> str:
        pieces = []
        with contextlib.closing(self.start(request)) as deltas:
            for delta in deltas:
                pieces.append(delta.text)
                print(delta.text, end="\n" if delta.finished else "", flush=True)
        if note := self.note_on_cut(request, delta):
            logger.info("%s", note)
        return "".join(pieces)

    def note_on_cut(self, request: Request, last: Delta) -> str | None:
        if last.finish_reason != "length" or not self._warn_when_cut or request.cut_reason:
            return None
        flag = "--max-tokens" if request.max_tokens == self.params.max_tokens else "--max-model-len"
        return f"The answer was cut at {request.max_tokens} tokens. Raise {flag}."

    def start(self, request: Request) -> Generator[Delta, None, None]:
        """It runs from now on, beside any others. Closing the generator stops it."""
        request_id = str(next(self._ids))
        deltas: queue.SimpleQueue[Delta] = queue.SimpleQueue()
        self._thread.submit({request_id: request}, deltas.put)
        return self._read(request_id, request, deltas)

    def _read(
        self, request_id: str, request: Request, deltas: queue.SimpleQueue[Delta]
    ) -> Generator[Delta, None, None]:
        try:
            while True:
                delta = _next_delta(deltas)
                if delta.error is not None:
                    raise delta.error
                yield delta
                if delta.finished:
                    if request.cut_reason and delta.finish_reason == "length":
                        self._explain_cut(request)
                    return
        finally:
            self._thread.abort([request_id])

    def _explain_cut(self, request: Request) -> None:
        from snugllm.memory.planner import budget_for_context

        self.was_cut_by_memory, engine = True, self.engine
        wanted = len(request.prompt_token_ids) + (request.params.max_tokens or sys.maxsize)
        logger.warning(
            "The answer was cut short, because the context was fitted to memory at %d tokens. "
            "To let it finish, give %s.",
            engine.plan.max_model_len,
            budget_for_context(engine.args, engine.config, wanted),
        )


def _next_delta(deltas: queue.SimpleQueue[Delta]) -> Delta:
    """Waits in short spells, because on Windows Ctrl-C cannot interrupt a wait."""
    while True:
        with contextlib.suppress(queue.Empty):
            return deltas.get(timeout=_POLL_SECONDS)
