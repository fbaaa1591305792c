"""The flags that `serve` and `run-batch` share."""

from __future__ import annotations

import argparse
import dataclasses
from typing import TypeVar

from snugllm.server.settings import ApiSettings, HttpSettings
from snugllm.text.tool_calls import FORMATS

_Settings = TypeVar("_Settings", ApiSettings, HttpSettings)


def add_api_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("requests")
    group.add_argument(
        "--served-model-name",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="The names that requests may give as their model. Unset is MODEL.",
    )
    group.add_argument(
        "--tool-call-parser",
        choices=FORMATS,
        help="The format of the model's tool calls. Unset follows the chat template.",
    )
    group.add_argument(
        "--chat-template-content-format",
        choices=("auto", "string", "openai"),
        help="Whether the template gets a message's content as a string or as a list of parts.",
    )
    group.add_argument(
        "--trust-request-chat-template",
        action="store_true",
        help="Let requests bring their own chat template. It runs sandboxed.",
    )
    for name in ("auto-tool-choice", "prompt-tokens-details", "tokenizer-info-endpoint"):
        group.add_argument(
            f"--enable-{name}", action="store_true", help="Accepted. This is always on."
        )
    group.add_argument(
        "--disable-log-requests",
        "--no-enable-log-requests",
        action="store_true",
        help="Accepted. Prompts are never logged.",
    )


def settings_from(kind: type[_Settings], options: argparse.Namespace) -> _Settings:
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(kind)}
    given = {name: tuple(each) if isinstance(each, list) else each for name, each in given.items()}
    return kind(**{name: each for name, each in given.items() if each is not None})
