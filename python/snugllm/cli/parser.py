"""The parser of snugllm's own commands."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from snugllm.config.flag_parser import FlexibleArgumentParser
from snugllm.config.spelling import did_you_mean
from snugllm.errors import ConfigError


class CommandParser(FlexibleArgumentParser):
    """Reads `--config`, and reports bad usage as a ConfigError."""

    def __init__(self, prog: str, description: str) -> None:
        usage = "%(prog)s MODEL [options]"
        super().__init__(prog, usage, description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        message = message[0].upper() + message[1:]
        ending = "" if message.endswith(("?", ".")) else "."
        raise ConfigError(f"{message}{ending} See `{self.prog} --help`.")

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """The command line wins over the `--config` file, and that over the defaults."""
        words = self._normalise(sys.argv[1:] if args is None else args)
        paths = _take_config_paths(words) if "--config" in self._option_string_actions else []
        if len(paths) > 1:
            self.error("--config may be given only once")
        if not paths:
            return super().parse_args(words, namespace)
        from snugllm.cli.config_file import config_file_flags

        given = {self._dest(word) for word in words}
        groups = config_file_flags(paths[0], self._option_string_actions)
        from_file = [word for dest, flags in groups if dest not in given for word in flags]
        end = words.index("--") if "--" in words else len(words)
        options = super().parse_args([*words[:end], *from_file, *words[end:]], namespace)
        options.from_file = {dest for dest, _ in groups} - given
        return options

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """Files may come after flags as well as before them."""
        options, rest = super().parse_known_args(args, namespace)
        if hasattr(options, "files"):
            options.files, rest = [*options.files, *(it for it in rest if it != "--")], []
        return options, rest

    def _unknown(self, flag: str) -> None:
        self.error(f"Unknown option {flag}.{did_you_mean(flag, self._option_string_actions)}")


def _take_config_paths(words: list[str]) -> list[str]:
    paths = [word.partition("=")[2] for word in words if word.startswith("--config=")]
    words[:] = [word for word in words if not word.startswith("--config=")]
    return paths
