"""The model and the engine's arguments, as each command takes them."""

from __future__ import annotations

import argparse
from typing import Any

from snugllm.config.engine_args import ARGUMENTS
from snugllm.config.flags import add_flags
from snugllm.config.speculation import SHORTHANDS
from snugllm.errors import ConfigError


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_tag", metavar="MODEL", nargs="?", help=ARGUMENTS["model"].help)
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML file of options. The command line wins over it."
    )
    add_flags(parser)


def engine_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The engine arguments that were given, for `EngineArgs.create`."""
    given = {name: getattr(options, name) for name in ARGUMENTS}
    from_file, config = getattr(options, "from_file", ()), given["speculative_config"]
    for name, key in SHORTHANDS.items():
        if given[name] is not None and isinstance(config, dict) and key in config:
            if "speculative_config" in from_file and name not in from_file:
                del config[key]
            elif name in from_file and "speculative_config" not in from_file:
                given[name] = None
    if options.model_tag is not None:
        if options.model not in (None, options.model_tag) and "model" not in from_file:
            raise ConfigError(
                f"Two models are given, {options.model_tag!r} and {options.model!r}. Keep one."
            )
        given["model"] = options.model_tag
    if given["model"] is None:
        raise ConfigError("No model is given. Name a Hugging Face repository or a local folder.")
    return {name: value for name, value in given.items() if value is not None}
