"""Finds the schema in a `response_format`, at whichever level the client put it."""

from __future__ import annotations

from typing import Any

from snugllm.errors import RequestError
from snugllm.server.api.openai.protocol import ResponseFormat

_HOLDERS = ("schema", "json_schema")
_LABELS = frozenset(("name", "description", "strict"))
_FORMAT_TYPES = ("json_schema", "json_object")
# A JSON schema that constrains anything has one of these at its top.
_KEYWORDS = frozenset(
    ("type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "required")
)
_FORM = "Write {'type': 'json_schema', 'json_schema': {'name': ..., 'schema': ...}}."


def format_constraint(form: ResponseFormat) -> dict[str, Any] | None:
    """The arguments of `StructuredOutputsParams`."""
    if form.type == "structural_tag":
        return {"structural_tag": form.model_dump_json()}
    given = {key: each for key, each in form.model_dump().items() if each is not None}
    others = sorted(given.keys() - {"type", *_LABELS})
    if not others and form.type != "json_schema":
        return {"json_object": True} if form.type == "json_object" else None
    if form.type == "text" or not _is_wrapper(given):
        problem = f"has {' and '.join(others)[:80]}" if others else "has no schema"
        raise RequestError(
            f"This response_format of type {form.type} {problem}. {_FORM}", "response_format"
        )
    if (outer := given.get("json_schema")) is not None and not _is_wrapper(outer):
        if _KEYWORDS.isdisjoint(outer) and (unknown := sorted(outer.keys() - _LABELS)):
            raise RequestError(
                f"response_format's json_schema has {unknown[0][:80]!r}, and no schema. {_FORM}",
                "response_format",
            )
        schema = {key: each for key, each in outer.items() if key not in ("name", "strict")}
        return {"json": {"type": "object"} if _KEYWORDS.isdisjoint(schema) else schema}
    return {"json": unwrapped(given)}


def unwrapped(schema: Any) -> Any:
    """A wrapper is itself a valid schema, which allows anything."""
    while _is_wrapper(schema):
        schema = next(schema[key] for key in _HOLDERS if schema.get(key) is not None)
    return schema


def _is_wrapper(value: Any) -> bool:
    if not isinstance(value, dict) or value.get("type", "json_schema") not in _FORMAT_TYPES:
        return False
    inside = [
        key for key, each in value.items() if each is not None and key not in {"type", *_LABELS}
    ]
    return len(inside) == 1 and inside[0] in _HOLDERS and isinstance(value[inside[0]], dict)
