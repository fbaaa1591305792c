"""Checked access to one object of a model's JSON files."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from snugllm.errors import ModelError
from snugllm.record import record


@record
class Section:
    """A key that is absent or null takes its default. With no default, it is an error."""

    values: Mapping[str, Any]
    source: str = "config.json"
    path: str = ""
    """The keys that lead here, each followed by a dot."""

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if self.has(key) else default

    def child(self, key: str) -> Section:
        """The object under `key`, which is empty if there is none."""
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            raise self.invalid(key, "an object")
        return Section(values, self.source, f"{self.path}{key}.")

    def with_defaults(self, defaults: Mapping[str, Any]) -> Section:
        """Fills in the keys that are absent. One that is null stays null."""
        return Section({**defaults, **self.values}, self.source, self.path)

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if not _is_whole(value) or value < least:
            raise self.invalid(key, f"a whole number from {least} to 2**31 - 1")
        return int(value)

    def counts(self, key: str, default: list[int] | None = None) -> list[int]:
        values = self.get(key, default)
        if not isinstance(values, list | tuple) or not all(_is_whole(v) and v >= 0 for v in values):
            raise self.invalid(key, "a list of whole numbers")
        return [int(value) for value in values]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_number(value) or value <= 0:
            raise self.invalid(key, "a number above 0")
        return float(value)

    def numbers(self, key: str) -> list[float]:
        values = self.get(key)
        if not isinstance(values, list | tuple) or not all(_is_number(v) and v > 0 for v in values):
            raise self.invalid(key, "a list of numbers above 0")
        return [float(value) for value in values]

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def choice(self, key: str, options: Mapping[str, Any], default: str | None = None) -> Any:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in options:
            raise self.invalid(key, f"one of {', '.join(options)}")
        return options[value]

    def require_off(self, *keys: str) -> None:
        """Refuses variants of a model that would otherwise run and give wrong answers."""
        for key in keys:
            if self.get(key):
                raise self.invalid(key, "unset, since that variant is not implemented")

    def invalid(self, key: str, expected: str) -> ModelError:
        found = f"is {self.values[key]!r:.80}" if self.has(key) else "is missing"
        cure = "Correct the file" + (
            ", or set it with hf_overrides" * (self.source == "config.json")
        )
        return ModelError(
            f"{self.source}: {self.path}{key} {found}, but must be {expected}. {cure}."
        )


def _is_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 1 << 63


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value == int(value) and value < 1 << 31
