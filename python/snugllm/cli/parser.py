"""argparse, with vLLM's spellings: underscores, dotted keys and `--config FILE.yaml`."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from snugllm.config.sizes import parse_count
from snugllm.config.spelling import did_you_mean
from snugllm.config.unsupported import UNSUPPORTED, refusal
from snugllm.errors import ConfigError

_FLAG = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)(?:\.(?P<path>[^=\s]+))?(?:=(?P<value>.*))?", re.S)


class CommandParser(argparse.ArgumentParser):
    """Reports bad usage as a ConfigError."""

    def __init__(self, prog: str, description: str) -> None:
        usage = "%(prog)s MODEL [options]"
        super().__init__(prog, usage, description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        message = message[0].upper() + message[1:]
        ending = "" if message.endswith(("?", ".")) else "."
        raise ConfigError(f"{message}{ending} See `{self.prog} --help`.")

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """The command line wins over the `--config` file, and that over the defaults."""
        words = self._normalise(list(sys.argv[1:] if args is None else args))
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
        options.model_from_file = "model" not in given
        return options

    def _dest(self, word: str) -> str | None:
        action = self._option_string_actions.get(word.partition("=")[0])
        return None if action is None else action.dest

    def _normalise(self, words: list[str]) -> list[str]:
        """Spells flags with hyphens, and gathers each flag's dotted forms into one JSON value."""
        plain: list[str] = []
        dotted: dict[str, dict[str, Any]] = {}
        rest = iter(words)
        for word in rest:
            if word == "--":
                return [*plain, *_json_flags(dotted), word, *rest]
            if re.fullmatch(r"-O\d", word):
                word = f"-O={word[2]}"
            match = _FLAG.fullmatch(word)
            if match is None:
                plain.append(word)
                continue
            flag, value = match["flag"].replace("_", "-"), match["value"]
            action = self._option_string_actions.get(flag)
            if action is None:
                self._skip_if_harmless(flag, value, rest)
                continue
            if value is None and action.nargs is None:
                value = next(rest, None)
                if value is None or self._dest(value.replace("_", "-")):
                    self.error(f"{flag} needs a value")
            if match["path"] is None:
                plain.append(flag if value is None else f"{flag}={value}")
            elif action.metavar == "JSON":
                name = next(each for each in action.option_strings if each.startswith("--"))
                self._assign(dotted.setdefault(name, {}), match["path"], value)
            else:
                self.error(f"{flag} takes a plain value, so it has no key {match['path']!r}")
        return [*plain, *_json_flags(dotted)]

    def _skip_if_harmless(self, flag: str, value: str | None, rest: Iterator[str]) -> None:
        """Deployments pass flags such as `--pipeline-parallel-size 1` that ask for nothing."""
        name = flag.lstrip("-").removeprefix("no-").replace("-", "_")
        if name not in UNSUPPORTED:
            self.error(f"Unknown option {flag}.{did_you_mean(flag, self._option_string_actions)}")
        off, _ = UNSUPPORTED[name]
        if value is None and off and off[0] is not False:
            value = next(rest, None)
        given = not flag.startswith("--no-") if value is None else read_value(value)
        if message := refusal(name, given):
            raise ConfigError(f"{flag}: {message}")

    def _assign(self, tree: dict[str, Any], path: str, text: str) -> None:
        *parents, leaf = path.removesuffix("+").split(".")
        for key in parents:
            tree = tree.setdefault(key, {})
            if not isinstance(tree, dict):
                self.error(f"{key} is given both a value and keys of its own")
        if not path.endswith("+"):
            tree[leaf] = read_value(text)
        elif isinstance(tree.setdefault(leaf, []), list):
            tree[leaf] += map(read_value, text.split(","))
        else:
            self.error(f"{leaf} is not a list, so nothing can be appended to it")


def read_value(text: str) -> Any:
    """JSON if it is JSON, otherwise a count such as `32k`, otherwise the text itself."""
    for read in (json.loads, parse_count):
        try:
            return read(text)
        except (ValueError, RecursionError):
            pass
    return text


def _json_flags(trees: dict[str, dict[str, Any]]) -> Sequence[str]:
    return [f"{flag}={json.dumps(tree)}" for flag, tree in trees.items()]


def _take_config_paths(words: list[str]) -> list[str]:
    paths = [word.partition("=")[2] for word in words if word.startswith("--config=")]
    words[:] = [word for word in words if not word.startswith("--config=")]
    return paths
