"""The kinds of value that an argument takes.

A kind turns what the user gave into its one normal form, or raises a ValueError that finishes the
sentence "NAME ...". A normal form passes through unchanged.
"""

import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import field
from typing import Any

from snugllm.config.sizes import parse_count, parse_size
from snugllm.config.spelling import did_you_mean
from snugllm.record import record

Kind = Callable[[Any], Any]


def boolean(value: object) -> bool:
    if value in (True, False):
        return bool(value)
    raise ValueError("must be True or False")


def text(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    raise ValueError("must be a string")


def token(value: object) -> str | bool:
    return value if isinstance(value, bool) else text(value)


def mapping(value: object) -> dict[str, Any]:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return dict(value)
    raise ValueError("must be a dict with string keys (on the command line, a JSON object)")


@record
class Count:
    minimum: int = 1
    maximum: int = 2**31 - 1
    minus_one: str | None = None
    """The word that may stand for -1, where that value has a meaning of its own."""

    def __call__(self, value: object) -> int:
        if self.minus_one and value in (-1, "-1", self.minus_one):
            return -1
        count = parse_count(value)
        if not self.minimum <= count <= self.maximum:
            low = count < self.minimum
            bound = f"at least {self.minimum}" if low else f"at most {self.maximum}"
            raise ValueError(f"must be {bound}" + (", or -1" if self.minus_one else ""))
        return count


@record
class Size:
    minimum: int = 1

    def __call__(self, value: object) -> int:
        num_bytes = parse_size(value)
        if num_bytes <= 0:
            raise ValueError("must be a positive size, such as '1.5GiB'")
        if num_bytes < self.minimum:
            raise ValueError("is too small: a bare number counts bytes, so write it as in '2GiB'")
        if num_bytes >= 1 << 60:
            raise ValueError("is more than any machine can address")
        return num_bytes


@record
class Number:
    minimum: float = 0.0
    maximum: float = math.inf
    exclusive: bool = False
    """Whether the minimum itself is refused."""

    def __call__(self, value: object) -> float:
        try:
            valid = isinstance(value, numbers.Real | str) and not isinstance(value, bool)
            number = float(value) if valid else math.nan  # type: ignore[arg-type]
        except (ValueError, OverflowError):
            number = math.nan
        above = number > self.minimum if self.exclusive else number >= self.minimum
        if not (math.isfinite(number) and above and number <= self.maximum):
            bounds = f"{'above' if self.exclusive else 'of at least'} {self.minimum:g}"
            if self.maximum < math.inf:
                bounds += f" and at most {self.maximum:g}"
            raise ValueError(f"must be a number {bounds}")
        return number


@record
class Choice:
    names: tuple[str, ...]
    aliases: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, value: object) -> str:
        name = str(value).lower().removeprefix("torch.")
        name = self.aliases.get(name, name)
        if name not in self.names:
            hint = did_you_mean(name, self.names)
            raise ValueError(f"must be one of {', '.join(self.names)}" + (hint and f".{hint}"))
        return name


@record
class Several:
    """A tuple of one kind. A lone value stands for a tuple of one."""

    each: Kind

    def __call__(self, value: object) -> tuple[Any, ...]:
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
            return tuple(map(self.each, value))
        return (self.each(value),)


def explain(name: str, value: object, error: Exception) -> str:
    """The full sentence for a value that its kind refused."""
    shown = repr(value) if not isinstance(value, int) or abs(value) < 1 << 200 else "a huge number"
    shown = shown if len(shown) <= 80 else shown[:77] + "..."
    return f"{name} (given {shown}) {error}" + ("" if str(error).endswith(("?", ".")) else ".")
