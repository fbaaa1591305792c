"""The screen and the keyboard of `snugllm chat`."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator

from markdown_it import MarkdownIt
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.spinner import Spinner

from snugllm.cli.conversation import COMMANDS
from snugllm.memory.pricing.runtime import MIB, reserve_for_program

# The libraries above, with the lexers of a few languages.
_TERMINAL_BYTES = 24 * MIB
# Drawing takes its time from the threads that run the model.
_FRAMES_PER_SECOND = 8
_QUOTES = '"""'
# A model's text must not move the cursor or retitle the window.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# With `html` on, rich would drop whatever looks like a tag.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


class Terminal:
    """Answers go to stdout, as plain text if that is no terminal. All else goes to stderr."""

    def __init__(self) -> None:
        reserve_for_program(_TERMINAL_BYTES)
        self._answers = Console()
        self._notes = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._prompt: PromptSession[str] = PromptSession(
            ">>> ",
            multiline=True,
            prompt_continuation="... ",
            key_bindings=_keys(),
            completer=WordCompleter(list(COMMANDS), sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            output=create_output(always_prefer_tty=True),
        )

    def read(self) -> str:
        text = self._prompt.prompt().strip()
        is_quoted = text.startswith(_QUOTES)
        return text.removeprefix(_QUOTES).removesuffix(_QUOTES).strip("\n") if is_quoted else text

    def note(self, text: str, style: str = "dim") -> None:
        if text:
            self._notes.print(_CONTROLS.sub("", text), style=style, end="\n\n")

    def warn(self, text: str) -> None:
        self.note(text, "red")

    @contextlib.contextmanager
    def answer(self) -> Iterator[Callable[[str], None]]:
        """Gives the function that shows the next piece."""
        if not sys.stdout.isatty():
            try:
                yield lambda piece: print(piece, end="", flush=True)
            finally:
                print(flush=True)
            return
        page = _Page(self._answers)
        try:
            with Live(
                page, console=self._answers, transient=True, refresh_per_second=_FRAMES_PER_SECOND
            ):
                yield page.add
        finally:
            page.finish()


class _Page:
    """Markdown as it is written. Only its last block is redrawn, and the others scroll away."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._open = ""
        self._spinner = Spinner("dots")

    def __rich__(self) -> RenderableType:
        if not (lines := self._open.split("\n")) or not self._open.strip():
            return self._spinner
        # What has left the screen cannot be redrawn, so a tall block shows its first line and tail.
        hidden = max(0, len(lines) - self._console.height // 2)
        return _markdown("\n".join(lines[:1] + lines[1 + hidden :]))

    def add(self, piece: str) -> None:
        self._open += _CONTROLS.sub("", piece)
        if "\n" in piece:
            *lines, rest = self._open.split("\n")
            tokens = _PARSER.parse("\n".join(lines))
            starts = [each.map[0] for each in tokens if each.level == 0 and each.map]
            if len(starts) > 1:
                self._open = "\n".join([*lines[starts[-1] :], rest])
                self._console.print(_markdown("\n".join(lines[: starts[-1]])), "")

    def finish(self) -> None:
        self._console.print(_markdown(self._open))


def _markdown(text: str) -> Markdown:
    """Line breaks are kept, since a model means them, as in a poem."""
    markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    markdown.parsed = _PARSER.parse(text)
    for token in (child for each in markdown.parsed for child in each.children or ()):
        if token.type == "softbreak":
            token.type = "hardbreak"
    return markdown


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        text = buffer.text.strip()
        if text.startswith(_QUOTES) and not text.removeprefix(_QUOTES).endswith(_QUOTES):
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys
