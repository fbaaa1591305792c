"""Reads `--config FILE.yaml` as the flags that it stands for."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from snugllm.config.harmless import HARMLESS, note_harmless
from snugllm.config.spelling import did_you_mean
from snugllm.config.text_files import NOT_UNICODE
from snugllm.config.unsupported import UNSUPPORTED, refusal
from snugllm.errors import ConfigError

_FORM = "Write lines such as `max-model-len: 4096`, with plain spaces: no tabs or no-break spaces."


class _TextLoader(yaml.SafeLoader):
    """Leaves every scalar as its text."""


for _kind in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def config_file_flags(
    path: str, actions: Mapping[str, argparse.Action]
) -> list[tuple[str, list[str]]]:
    """For each setting in the file: its destination, and the words that set it."""
    groups = []
    settings, written = _load(path)
    for key, value in settings.items():
        name = str(key).lstrip("-").replace("_", "-")
        flag = f"--{name}" if f"--{name}" in actions else f"-{name}"
        argument = name.removeprefix("no-").replace("-", "_")
        if flag not in actions and argument in HARMLESS:
            note_harmless(argument)
        elif flag not in actions and (argument := name.replace("-", "_")) in UNSUPPORTED:
            if message := refusal(argument, value):
                raise ConfigError(f"{path}: {message}")
        elif flag not in actions or name in ("config", "help", "h"):
            known = [each[2:] for each in actions if each.startswith("--") and each != flag]
            hint = did_you_mean(name, known)
            raise ConfigError(f"{path} sets {key!r}, which is not an option here.{hint}")
        elif value is not None:
            if actions[flag].nargs != 0:
                value = _as_written(value, written.get(key))
            groups.append((actions[flag].dest, _words(path, flag, value, actions)))
    return groups


def _words(path: str, flag: str, value: Any, actions: Mapping[str, argparse.Action]) -> list[str]:
    action = actions[flag]
    if action.nargs == 0:
        if str(value).lower() not in ("true", "false"):
            raise ConfigError(f"In {path}, {flag[2:]} must be true or false, not {value!r}.")
        opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
        if str(value).lower() == "true":
            return [flag]
        return [opposite] if opposite in actions else []
    if isinstance(value, list) and action.nargs in ("+", "*"):
        return [flag, *map(_text, value)]
    if isinstance(value, list) and isinstance(action, argparse._AppendAction):
        return [f"{flag}={_text(each)}" for each in value]
    return [f"{flag}={_text(value)}"]


def _text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)


def _load(path: str) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The settings as YAML reads them, and with every scalar as its text."""
    try:
        settings = yaml.safe_load(data := Path(path).expanduser().read_bytes())
        written = yaml.load(data, _TextLoader)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError:
        raise ConfigError(f"{path} {NOT_UNICODE}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" on line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise ConfigError(f"{path} is not valid YAML{line}: {problem}. {_FORM}") from None
    if not isinstance(settings, dict | None):
        raise ConfigError(f"{path} must map options to values. {_FORM}")
    return settings or {}, written or {}


def _as_written(value: Any, written: Any) -> Any:
    """YAML reads 0123 as 83, 12:30 as 750 and no as false. A flag's value is its text."""
    if isinstance(value, list) and isinstance(written, list):
        return [_as_written(*pair) for pair in zip(value, written, strict=True)]
    is_changed = isinstance(written, str) and _text(value) != written.lower()
    return written if is_changed and value is not None else value
