"""Checks a finished answer against the schema that was sent, keyword for keyword."""

from __future__ import annotations

import json
from decimal import Decimal
from functools import lru_cache

from jsonschema_rs import Validator, validator_for


class Violation(Exception):
    """Its message is for the sender of the request."""


def is_checkable(schema: str) -> bool:
    """False for a schema that breaks the standard, which llguidance may read all the same."""
    try:
        _validator(schema)
    except ValueError:
        return False
    return True


def check_answer(schema: str, answer: bytes) -> None:
    try:
        # A float would round, and 0.3 would be no multiple of 0.1.
        value = json.loads(answer, parse_float=Decimal, parse_int=_integer, strict=False)
        error = next(_validator(schema).iter_errors(value), None)
    except (ValueError, ArithmeticError, RecursionError) as failure:
        raise Violation(f"The answer cannot be checked against its schema: {failure}.") from None
    if error is not None:
        keyword = next((each for each in reversed(error.schema_path) if isinstance(each, str)), "")
        place = "".join(f"/{each}" for each in error.instance_path) or "/"
        raise Violation(
            f"The answer breaks the schema's {keyword[:80]!r} at {place[:200]}, which can only be "
            f"checked at the end: {error.message[:400]}. Ask for it in the prompt too, or send "
            "the request again with another seed."
        )


def _integer(digits: str) -> int | Decimal:
    """`int` refuses thousands of digits."""
    return int(digits) if len(digits) < 19 else Decimal(digits)


@lru_cache(maxsize=1)
def _validator(schema: str) -> Validator:
    # The grammar sees to formats. A `$ref` is never fetched.
    return validator_for(
        json.loads(schema, parse_float=Decimal), validate_formats=False, offline=True
    )
