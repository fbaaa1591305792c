"""Every engine argument as a flag."""

from __future__ import annotations

import argparse
import json
import re
from typing import Any

from snugllm.cli.parser import read_value
from snugllm.config import kinds
from snugllm.config.compilation import parse_compilation_config
from snugllm.config.engine_args import ARGUMENTS, SECTIONS, Argument
from snugllm.errors import ConfigError

_METAVARS = {kinds.Count: "N", kinds.Number: "X", kinds.Size: "SIZE"}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_tag", metavar="MODEL", nargs="?", help=ARGUMENTS["model"].help)
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML file of options. The command line wins over it."
    )
    groups = {section: parser.add_argument_group(section.lower()) for section in SECTIONS}
    for name, argument in ARGUMENTS.items():
        groups[argument.section].add_argument(
            f"--{name.replace('_', '-')}",
            *argument.flags,
            help="The same as MODEL." if name == "model" else argument.help.replace("%", "%%"),
            **_flag_options(argument),
        )


def engine_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The engine arguments that were given, for `EngineArgs.create`."""
    given = {name: getattr(options, name) for name in ARGUMENTS}
    if options.model_tag is not None:
        from_file = getattr(options, "model_from_file", False)
        if options.model not in (None, options.model_tag) and not from_file:
            raise ConfigError(
                f"Two models are given, {options.model_tag!r} and {options.model!r}. Keep one."
            )
        given["model"] = options.model_tag
    if given["model"] is None:
        raise ConfigError("No model is given. Name a Hugging Face repository or a local folder.")
    return {name: value for name, value in given.items() if value is not None}


def _flag_options(argument: Argument) -> dict[str, Any]:
    kind = argument.kind
    if kind is kinds.boolean:
        return {"action": argparse.BooleanOptionalAction}
    if kind is kinds.mapping:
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
