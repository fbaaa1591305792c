"""The state of `snugllm chat`: its messages, and the commands that change them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from snugllm.cli.session import SAMPLING_FLAGS, Session
from snugllm.config.sizes import format_size
from snugllm.config.spelling import did_you_mean
from snugllm.errors import RequestError
from snugllm.heap import resident_bytes

if TYPE_CHECKING:
    from snugllm.engine.request import Request
    from snugllm.text.chat_template import Message

_SETTINGS = (*SAMPLING_FLAGS, "max_tokens", "seed")
# Old turns make way until the answer has this share of the context, or as many tokens.
_ANSWER_SHARE, _ANSWER_TOKENS = 1 / 4, 1024


class Conversation:
    def __init__(self, session: Session, system: str | None, media: list[dict[str, Any]]) -> None:
        self.session = session
        self.is_over = False
        self.num_tokens = 0
        """How much of the context the last turn filled."""
        self._system = system
        self._first_media = media
        self._media = list(media)
        self._turns: list[tuple[Message, Message]] = []
        self._asked: Message = {}

    def command(self, line: str) -> str | None:
        """Obeys it, and gives what to tell the user. None if the line is a message."""
        name, _, argument = line.strip().partition(" ")
        name = _ALIASES.get(name, name)
        if name in COMMANDS:
            return COMMANDS[name].obey(self, argument.strip())
        if re.fullmatch(r"/[a-z]+", name) and (hint := did_you_mean(name, COMMANDS)):
            raise RequestError(f"There is no command {name}.{hint}")
        return None

    def ask(self, text: str) -> tuple[Request, str | None]:
        """The request for an answer, and a note if old turns had to make way for it."""
        media, self._media = self._media, []
        content = [*media, {"type": "text", "text": text}] if media else text
        self._asked = {"role": "user", "content": content}
        opening = [{"role": "system", "content": self._system}] if self._system else []
        longest = self.session.engine.plan.max_model_len
        room = min(self.session.params.max_tokens or _ANSWER_TOKENS, longest * _ANSWER_SHARE)
        kept = self._turns
        while True:
            messages = [*opening, *(each for turn in kept for each in turn), self._asked]
            try:
                request = self.session.prepare_chat(messages)
                if not kept or len(request.prompt_token_ids) + room <= longest:
                    break
            except RequestError:
                if not kept:
                    raise
            # Half at a time, so that the next turns find the rest in the prefix cache.
            kept = kept[(len(kept) + 1) // 2 :]
        num_dropped, self._turns = len(self._turns) - len(kept), kept
        self.num_tokens = len(request.prompt_token_ids)
        turns = "turn is" if num_dropped == 1 else f"{num_dropped} turns are"
        note = f"The context is full, so the oldest {turns} forgotten."
        return request, note if num_dropped else None

    def record(self, answer: str) -> None:
        self._turns.append((self._asked, {"role": "assistant", "content": answer}))

    def _help(self, _: str) -> str:
        rows = [(f"{name} {each.argument}", each.help) for name, each in COMMANDS.items()]
        return "\n".join(f"  {left:<18}{right}".rstrip() for left, right in (*rows, *_KEYS))

    def _clear(self, _: str) -> str:
        self._turns, self._media, self.num_tokens = [], list(self._first_media), 0
        return "The conversation is cleared."

    def _undo(self, _: str) -> str:
        if not self._turns:
            return "There is nothing to take back."
        self._turns.pop()
        return "The last message and its answer are taken back."

    def _set_system(self, text: str) -> str:
        self._system = text
        return "The system message is set." if text else "There is now no system message."

    def _set(self, words: str) -> str:
        name, _, value = words.removeprefix("parameter ").partition(" ")
        if (name := name.replace("-", "_")) not in _SETTINGS or not value:
            raise RequestError(f"Write /set NAME VALUE, where NAME is {', '.join(_SETTINGS)}.")
        change: dict[str, Any] = {name: value.strip()}
        self.session.params = dataclasses.replace(self.session.params, **change)
        return f"{name} is {getattr(self.session.params, name)}."

    def _attach(self, name: str) -> str:
        # A terminal quotes or escapes the name of a file that is dropped on it.
        spellings = (name, name.strip("'\""), re.sub(r"\\(.)", r"\1", name))
        paths = (Path(each).expanduser() for each in spellings)
        if (path := next(filter(Path.is_file, paths), None)) is None:
            raise RequestError(f"{name!r} is not a file. Write /image PATH.")
        self._media.append({"type": "image", "image": path})
        return f"{path.name} goes with your next message."

    def _show(self, _: str) -> str:
        plan, params = self.session.engine.plan, self.session.params
        settings = ((name, getattr(params, name)) for name in _SETTINGS)
        rows = {
            "model": plan.model_name,
            "context": f"{self.num_tokens:,} of {plan.max_model_len:,} tokens",
            "memory": f"{format_size(resident_bytes())}, of {format_size(plan.peak_bytes)} at most",
            "system": self._system or "-",
            "sampling": ", ".join(f"{name} {each}" for name, each in settings if each is not None),
        }
        return "\n".join(f"  {name:<10}{value}" for name, value in rows.items())

    def _leave(self, _: str) -> str:
        self.is_over = True
        return ""


class Command(NamedTuple):
    obey: Callable[[Conversation, str], str]
    argument: str
    help: str


COMMANDS = {
    "/help": Command(Conversation._help, "", "Show this."),
    "/clear": Command(Conversation._clear, "", "Start over."),
    "/undo": Command(Conversation._undo, "", "Take back the last message and its answer."),
    "/system": Command(Conversation._set_system, "TEXT", "Set the system message."),
    "/set": Command(Conversation._set, "NAME VALUE", "Change sampling, as in /set temperature 0."),
    "/image": Command(Conversation._attach, "PATH", "Attach an image to the next message."),
    "/show": Command(Conversation._show, "", "Show the context, the memory and the settings."),
    "/exit": Command(Conversation._leave, "", "Leave. So does Ctrl-D."),
}
_ALIASES = {"/?": "/help", "/reset": "/clear", "/quit": "/exit", "/bye": "/exit"}
_KEYS = (
    ("", ""),
    ("Alt-Enter", 'A new line. So is Enter between """ and """. A paste is one message.'),
    ("Ctrl-C", "Stop an answer, or clear the line."),
    ("Up, Ctrl-R", "Earlier messages."),
)
