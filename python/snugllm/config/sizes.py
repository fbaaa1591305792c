"""Sizes and counts as people type them, and as we print them."""

import math
import numbers
import re
from decimal import Decimal

_QUANTITY = re.compile(
    r"(?P<number>-?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*"
    r"(?:(?P<prefix>[kmgt])(?P<binary>i)?)?(?P<byte>b|bytes?)?",
    re.IGNORECASE,
)


def parse_size(value: object) -> int:
    """Bytes from a number, or from text such as `1500MB`, `2g`, `2Gi` or `1.5 GiB`.

    `GB` counts in thousands and `Gi` or `GiB` in 1024s. A lone letter follows vLLM: lower case
    counts in thousands and upper case in 1024s.
    """
    quantity = _parse(value)
    if quantity is None:
        raise ValueError("must be a number of bytes or a size such as '1.5GiB' or '1500MB'")
    return int(quantity)


def parse_count(value: object) -> int:
    """A whole number, or text such as `32k` (32,000) or `32K` (32,768)."""
    quantity = None if isinstance(value, str) and "b" in value.lower() else _parse(value)
    if quantity is None or quantity != int(quantity):
        raise ValueError("must be a whole number")
    return int(quantity)


def format_size(num_bytes: float) -> str:
    """A size for people, such as `1.50 GiB` or `257 MiB`."""
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(num_bytes) >= scale:
            value = num_bytes / scale
            return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f} {unit}"
    return f"{num_bytes:.0f} B"


def _parse(value: object) -> Decimal | None:
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Integral):
        return Decimal(int(value))
    if isinstance(value, numbers.Real):
        return Decimal(float(value)) if math.isfinite(value) else None
    match = _QUANTITY.fullmatch(value.strip()) if isinstance(value, str) else None
    if match is None:
        return None
    number, prefix = Decimal(match["number"]), match["prefix"]
    if prefix is None:
        return number
    binary = match["binary"] or (prefix.isupper() and not match["byte"])
    return number * Decimal(1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
