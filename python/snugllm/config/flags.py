"""Every engine argument as a flag."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any

from snugllm.config import kinds
from snugllm.config.compilation import parse_compilation_config
from snugllm.config.engine_args import ARGUMENTS, SECTIONS, Argument, EngineArgs
from snugllm.config.flag_parser import read_value
from snugllm.config.pooling import parse_pooler_config

# vLLM's engine lacks the other two, so its scripts have their own flags by those names.
SCRIPT_FLAGS = [name for name in ARGUMENTS if name not in ("backend", "chat_template")]
_VLLM_MODEL = "Qwen/Qwen3-0.6B"
_METAVARS = {kinds.Count: "N", kinds.Number: "X", kinds.Size: "SIZE"}


def add_flags(parser: argparse.ArgumentParser, for_script: bool = False) -> None:
    """A script reads its options itself, so they have their defaults and their normal forms."""
    groups = {section: parser.add_argument_group(section.lower()) for section in SECTIONS}
    defaults = {each.name: each.default for each in dataclasses.fields(EngineArgs)}
    defaults["model"] = _VLLM_MODEL
    for name in SCRIPT_FLAGS if for_script else ARGUMENTS:
        argument = ARGUMENTS[name]
        options = _flag_options(argument)
        options["help"] = argument.help.replace("%", "%%")
        if for_script:
            options["default"] = defaults[name]
            if not options.keys() & {"type", "action"}:
                options["type"] = _checked(name, argument.kind)
        flag = f"--{name.replace('_', '-')}"
        groups[argument.section].add_argument(flag, *argument.flags, **options)


def _checked(name: str, kind: kinds.Kind) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            return kind(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(kinds.explain(name, text, error)) from None

    return read


def _flag_options(argument: Argument) -> dict[str, Any]:
    kind = argument.kind
    if kind is kinds.boolean:
        return {"action": argparse.BooleanOptionalAction}
    if kind in (kinds.mapping, parse_pooler_config):
        return {"type": json_value, "metavar": "JSON"}
    if kind is parse_compilation_config:
        return {
            "type": lambda text: text if text.isidentifier() else json_value(text),
            "metavar": "JSON",
        }
    if isinstance(kind, kinds.Several):
        return {"nargs": "+", "action": "extend", "metavar": "VALUE"}
    if isinstance(kind, kinds.Choice):
        return {"metavar": f"{{{','.join(kind.names)}}}"}
    return {"metavar": next((m for t, m in _METAVARS.items() if isinstance(kind, t)), "TEXT")}


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if re.fullmatch(r"\w+=[\w.]+(, ?\w+=[\w.]+)*", text[:1000]):
            pairs = (each.strip().split("=") for each in text[:1000].split(","))
            meant = json.dumps({key: read_value(value) for key, value in pairs})
            raise argparse.ArgumentTypeError(f"it takes JSON. Write it as '{meant}'") from None
        raise argparse.ArgumentTypeError(
            f"{text[:80]!r} is not valid JSON ({error}). Quote it as in '{{\"key\": 1}}', "
            "or set one key at a time, as in --flag.key 1"
        ) from None
