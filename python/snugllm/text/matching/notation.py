"""A constraint in llguidance's own notation, with the schemas that its output must satisfy."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

from snugllm.text.matching.answers import is_checkable
from snugllm.text.matching.schemas import narrow

if TYPE_CHECKING:
    from llguidance import LLMatcher

WHOLE = ""
"""Stands for the whole output, where other schemas are known by the name of their capture."""

# Lark's strings, comments and regexes are matched only to be passed over.
_LARK_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|(?://|#).*|/(?:\\.|[^/\\\n])+/|%json\s*')


def translate(fields: dict[str, Any], notation: type[LLMatcher]) -> tuple[str, dict[str, str]]:
    if fields["regex"] is not None:
        return notation.grammar_from_regex(fields["regex"]), {}
    if fields["grammar"] is not None:
        lark, schemas = _with_captures(_as_lark(fields["grammar"]))
        return notation.grammar_from_lark(lark), schemas
    if (choices := fields["choice"]) is not None:
        if isinstance(choices, str) or not choices or not all(isinstance(c, str) for c in choices):
            raise ValueError("choice must be a list of one or more strings.")
        quoted = (json.dumps(choice, ensure_ascii=False) for choice in choices)
        return notation.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(quoted)}"), {}
    schema = {"type": "object"} if fields["json"] is None else fields["json"]
    if isinstance(schema, str):
        schema = json.loads(schema)
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object.")
    enforced, checked = _split(schema)
    grammar = notation.grammar_from_json_schema(enforced, overrides=fields["whitespace"])
    return grammar, {WHOLE: checked}


def _split(schema: dict[str, Any]) -> tuple[str, str]:
    """The schema for the grammar, and the one for the finished answer."""
    sent = json.dumps(schema)
    options = dict(schema.get("x-guidance") or {})
    if not is_checkable(sent):
        # The grammar alone must then do, and refuses by name whatever it cannot enforce.
        strict = options | {"lenient": False, "coerce_one_of": False}
        return json.dumps(schema | {"x-guidance": strict}), "true"
    return json.dumps(narrow(schema) | {"x-guidance": options | {"lenient": True}}), sent


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar)
    except MemoryError:
        raise
    except Exception as error:  # It raises nothing narrower.
        raise ValueError(f"it is neither Lark nor GBNF: {error}") from None


def _with_captures(lark: str) -> tuple[str, dict[str, str]]:
    """Moves each `%json` to a rule of its own, whose text the matcher then reports."""
    pieces, rules = [], []
    schemas: dict[str, str] = {}
    copied = position = 0
    while found := _LARK_PIECE.search(lark, position):
        position = found.end()
        if found[0].startswith("%json"):
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            if isinstance(schema, dict):
                name = f"snugllm_json_{len(schemas)}"
                enforced, schemas[name] = _split(schema)
                pieces += [lark[copied : found.start()], f" {name} "]
                rules.append(f"\n{name}[capture]: %json {enforced}")
                copied = position
    return "".join((*pieces, lark[copied:], *rules)), schemas
