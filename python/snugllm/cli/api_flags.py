"""The flags that `serve` and `run-batch` share."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any, TypeVar

from snugllm.config import kinds
from snugllm.config.flags import json_value
from snugllm.server.settings import ApiSettings, HttpSettings
from snugllm.text.replies.call_formats import CALL_FORMATS
from snugllm.text.replies.reasoning import REASONING_FORMATS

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
        "--lora-modules",
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
        help="LoRA adapters that requests may give as their model. Needs --enable-lora.",
    )
    group.add_argument(
        "--tool-call-parser",
        choices=CALL_FORMATS,
        metavar="NAME",
        help="The format of the model's tool calls: %(choices)s. Unset follows the chat template.",
    )
    group.add_argument(
        "--reasoning-parser",
        choices=REASONING_FORMATS,
        metavar="NAME",
        help="The format of the model's reasoning: %(choices)s. Unset follows the chat template.",
    )
    group.add_argument(
        "--default-chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="Variables for the chat template, such as enable_thinking. A request's own win.",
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
    group.add_argument(
        "--response-role", metavar="ROLE", help="The role of a chat's reply. Unset is assistant."
    )
    for name, meaning in {
        "return-tokens-as-token-ids": "Name tokens in logprobs as token_id:N, unless asked not to.",
        "exclude-tools-when-tool-choice-none": "Keep such a request's tools out of its prompt.",
        "enable-force-include-usage": "Put the usage so far in every chunk of a stream.",
    }.items():
        group.add_argument(f"--{name}", action="store_true", help=meaning)
    group.add_argument(
        "--sse-keep-alive-interval",
        type=_seconds,
        metavar="SECONDS",
        help="Send a comment in a stream that has been silent this long. Unset or 0 sends none.",
    )
    group.add_argument(
        "--fingerprint-mode",
        choices=("full", "hash", "custom", "none"),
        help="A reply's system_fingerprint: the version and a hash of the model's settings (the "
        "default), the hash alone, --fingerprint-value, or null.",
    )
    group.add_argument("--fingerprint-value", metavar="TEXT", help="For the mode `custom`.")


def settings_from(kind: type[_Settings], options: argparse.Namespace) -> _Settings:
    given = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(kind)}
    given = {name: tuple(each) if isinstance(each, list) else each for name, each in given.items()}
    return kind(**{name: each for name, each in given.items() if each is not None})


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_value(text), dict):
        raise argparse.ArgumentTypeError("it must be a JSON object, as in '{\"key\": 1}'")
    return value


def _seconds(text: str) -> float:
    try:
        return kinds.Number()(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it {error}") from None
