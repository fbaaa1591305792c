"""argparse, with vLLM's spellings: underscores and dotted keys."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from snugllm.config.harmless import HARMLESS, note_harmless
from snugllm.config.sizes import parse_count
from snugllm.config.unsupported import UNSUPPORTED, refusal

_FLAG = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)(?:\.(?P<path>[^=\s]+))?(?:=(?P<value>.*))?", re.S)


class FlexibleArgumentParser(argparse.ArgumentParser):
    """For scripts, too. With the engine's flags, it knows those of vLLM that snugllm lacks."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = self._normalise(sys.argv[1:] if args is None else args)
        return super().parse_known_args(words, namespace)

    def _dest(self, word: str) -> str | None:
        action = self._option_string_actions.get(word.partition("=")[0])
        return None if action is None else action.dest

    def _normalise(self, words: Iterable[str]) -> list[str]:
        """Spells flags with hyphens, and gathers each flag's dotted forms into one JSON value."""
        plain: list[str] = []
        dotted: dict[str, dict[str, Any]] = {}
        rest = deque(words)
        while rest:
            word = rest.popleft()
            if word == "--":
                return [*plain, *_json_flags(dotted), word, *rest]
            if re.fullmatch(r"-O\d", word) and self._dest("-O"):
                word = f"-O={word[2]}"
            match = _FLAG.fullmatch(word)
            if match is None:
                plain.append(word)
                continue
            flag, value = match["flag"], match["value"]
            flag = flag if self._dest(flag) else flag.replace("_", "-")
            action = self._option_string_actions.get(flag)
            if action is None:
                if not self._skip_vllm_flag(flag, match["path"], value, rest):
                    self._unknown(flag)
                    plain.append(word)
                continue
            if value is None and action.nargs is None:
                value = rest.popleft() if rest else None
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

    def _unknown(self, flag: str) -> None:
        """argparse may yet know it, as a subcommand's or an abbreviation."""

    def _skip_vllm_flag(
        self, flag: str, key: str | None, value: str | None, rest: deque[str]
    ) -> bool:
        """Deployments pass flags that ask for nothing here, such as `--swap-space 4`."""
        name = flag.lstrip("-").removeprefix("no-").replace("-", "_")
        if not (self._dest("--max-model-len") and (name in HARMLESS or name in UNSUPPORTED)):
            return False
        harmless = HARMLESS.get(name)
        off = () if harmless else UNSUPPORTED[name][0]
        is_switch = harmless.is_switch if harmless else bool(off) and off[0] is False
        while not is_switch and rest and not _FLAG.fullmatch(rest[0]):
            if value is not None and not (harmless and harmless.takes_several):
                break
            value = rest.popleft()
        if harmless:
            note_harmless(name)
            return True
        given = not flag.startswith("--no-") if value is None else read_value(value)
        if message := refusal(name, given if key is None else {key: given}):
            self.error(f"{flag}: {message}")
        return True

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
