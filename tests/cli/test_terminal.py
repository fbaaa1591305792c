"""`snugllm chat` at a terminal, typed into through a pseudo-terminal."""

import os
import re
import select
import subprocess

import pytest

from tests.server.servers import PATIENCE, command

pty = pytest.importorskip("pty", reason="Windows has no pseudo-terminals.")

ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
READY = "\x1b[?2004h"
"""Asks the terminal to mark pastes, which each new prompt does."""


class Chat:
    def __init__(self, *words):
        self._screen, keyboard = pty.openpty()
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command("chat", *words)],
            stdin=keyboard,
            stdout=keyboard,
            stderr=keyboard,
            env=environment,
        )
        os.close(keyboard)
        self.opening = self.type("")

    def type(self, keys, until=READY):
        """What appears from then on."""
        os.write(self._screen, keys.encode())
        seen = b""
        while until.encode() not in seen:
            assert select.select([self._screen], [], [], PATIENCE)[0], seen
            seen += os.read(self._screen, 1 << 16)
        return ESCAPES.sub("", seen.decode(errors="replace"))

    def context(self, keys):
        return int(re.findall(r"context ([\d,]+) of", self.type(keys))[-1].replace(",", ""))

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


@pytest.fixture(scope="module")
def started(tiny):
    longer = ("--hf-overrides.max_position_embeddings=1m", "--max-model-len=900")
    chat = Chat(tiny("llama"), "--temperature=0", "--ignore-eos", "--max-tokens=4", *longer)
    yield chat
    chat.close()


@pytest.fixture
def chat(started):
    started.type("/clear\r")
    return started


def test_it_opens_with_one_line_and_has_help(chat):
    assert "with a context of 900 tokens" in chat.opening and "KV cache" not in chat.opening
    assert "/set NAME VALUE" in chat.type("/help\r")
    assert "Did you mean '/clear'?" in chat.type("/cler\r")
    assert "temperature" in chat.type("/set temperature hot\r")
    assert "is not a file" in chat.type("/image absent.png\r")


def test_several_lines_are_one_message_however_they_are_typed(chat):
    sizes = set()
    for keys in ("\x1b[200~1\r\n\r\n2\x1b[201~\r", '"""1\r\r2"""\r', "1\x1b\r\x1b\r2\r"):
        sizes.add(chat.context(keys))
        chat.type("/undo\r")
        assert "nothing to take back" in chat.type("/undo\r")
    assert sizes == {chat.context("1##2\r")}  # Each of these characters is a token.


def test_a_full_context_forgets_old_turns_and_too_long_a_message_costs_nothing(chat):
    first = chat.context("1" * 500 + "\r")
    assert "maximum context length" in chat.type("3" * 1000 + "\r")
    assert f"{first} of 900 tokens" in chat.type("/show\r")
    assert "the oldest turn is forgotten" in chat.type("2" * 500 + "\r")


def test_ctrl_c_stops_an_answer_or_a_line_and_ctrl_d_leaves(tiny):
    endless = ("--ignore-eos", "--hf-overrides.max_position_embeddings=1m")
    chat = Chat(tiny("llama"), *endless)
    try:
        chat.type("Hi\r", until="\x1b[2K")  # The answer is being redrawn.
        assert "Stopped." in chat.type("\x03")
        assert "Ctrl-D or /exit leaves" in chat.type("half a line\x03")
        chat.type("/set max_tokens 2\r")
        assert chat.context("Hi\r")
        chat.type("\x04", until="")
        assert chat.process.wait(PATIENCE) == 0
    finally:
        chat.close()


def test_markdown_is_drawn_once_and_whole_however_it_arrives():
    from io import StringIO

    from rich.console import Console

    from snugllm.cli.terminal import _Page

    text = (
        "**Roses** <b>red\nViolets\x1b]0;x\x07 blue\n\n```py\na = 1\n\nb = 2\n```\n\n1. x\n\n2. y\n"
    )
    page = _Page(console := Console(file=StringIO(), width=40))
    for character in text:
        page.add(character)
    page.finish()
    lines = [
        " ".join(line.split()) for line in console.file.getvalue().splitlines() if line.strip()
    ]
    assert lines == ["Roses <b>red", "Violets]0;x blue", "a = 1", "b = 2", "1 x", "2 y"]
