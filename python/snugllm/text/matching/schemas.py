"""Rewrites a JSON schema in the keywords that a grammar can enforce.

A rewrite may allow less than the schema does. It may also allow more, as llguidance does where it
passes over a keyword, because the finished answer is checked against the schema that was sent.
"""

from __future__ import annotations

import json
from itertools import combinations, permutations
from typing import Any
from urllib.parse import unquote

from snugllm.text.matching.formats import FORMATS, WEB_URL
from snugllm.text.matching.objects import loosen_object
from snugllm.text.matching.patterns import without_lookarounds

Schema = dict[str, Any]

_ONE_OR_LIST = (
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties"),
    *("allOf", "anyOf", "oneOf", "if", "then", "else", "unevaluatedProperties"),
)
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_APPLICATORS = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas"}
# Up to this many values, a set is spelt out in every order; up to the second, in the schema's.
_ANY_ORDER_VALUES, _SET_VALUES = 4, 7
_HTTP_URL_LENGTH = 2083
_UUID = "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"


def narrow(root: Schema) -> Schema:
    return _Narrower(root).narrow(root)  # type: ignore[no-any-return]


class _Narrower:
    def __init__(self, root: Schema) -> None:
        self._root = root

    def narrow(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self.narrow(each) for each in given]
        if not isinstance(given, dict):
            return given
        if given.get("not") in ({}, True):
            return False
        schema = dict(given)
        for key, value in given.items():
            if key in _ONE_OR_LIST:
                schema[key] = self.narrow(value)
            elif key in _BY_NAME and isinstance(value, dict):
                schema[key] = {name: self.narrow(each) for name, each in value.items()}
        also = [*self._strings(schema), *self._arrays(schema, given), *self._choices(schema)]
        self._objects(schema)
        loosen_object(schema)
        if also:
            schema["allOf"] = [*schema.get("allOf", ()), *also]
        return schema

    def _strings(self, schema: Schema) -> list[Schema]:
        patterns = []
        if "pattern" in schema:
            # zod writes the pattern that it tests beside a format's name, which may mean another.
            patterns = without_lookarounds(schema.pop("pattern"))
            if schema.get("format") == "time":  # zod's has no offset, which the standard's needs.
                del schema["format"]
        elif schema.get("format") == "uri" and schema.get("maxLength") == _HTTP_URL_LENGTH:
            # pydantic's HttpUrl.
            patterns = [f"^(?:{WEB_URL})$"]
            del schema["format"]
        elif schema.get("format") in FORMATS:
            patterns = [f"^(?:{FORMATS[schema.pop('format')]})$"]
        if patterns:
            schema["pattern"] = patterns[0]
        return [{"pattern": each} for each in patterns[1:]]

    def _arrays(self, schema: Schema, given: Schema) -> list[Schema]:
        if "prefixItems" in schema or isinstance(schema.get("items"), list):
            return []
        if "contains" in schema and (count := schema.get("minContains", 1)):
            first = {"allOf": [schema.get("items", True), schema["contains"]]}
            schema["prefixItems"] = [first] * int(count)
            schema["minItems"] = max(count, schema.get("minItems", 0))
        values = self._values(given.get("items")) if schema.get("uniqueItems") else None
        if values is None:
            return []
        schema["maxItems"] = most = int(min(schema.get("maxItems", len(values)), len(values)))
        if len(values) > _SET_VALUES:
            return []
        pick = permutations if len(values) <= _ANY_ORDER_VALUES else combinations
        sizes = range(int(schema.get("minItems", 0)), most + 1)
        return [{"enum": [list(each) for size in sizes for each in pick(values, size)]}]

    def _choices(self, schema: Schema) -> list[Schema]:
        also: list[Schema] = []
        tag = schema.get("discriminator")
        if isinstance(tag, dict) and isinstance(name := tag.get("propertyName"), str):
            # A tag with a default is not required, and without it every member would match.
            for key in {"oneOf", "anyOf"} & schema.keys():
                schema[key] = [{"allOf": [each, {"required": [name]}]} for each in schema[key]]
        if "if" in schema:
            then = {"allOf": [schema["if"], schema.get("then", True)]}
            also.append({"anyOf": [then, schema.get("else", True)]})
        for name, needed in schema.get("dependentRequired", {}).items():
            also.append({"anyOf": [{"required": needed}, {"properties": {name: False}}]})
        return also

    def _objects(self, schema: Schema) -> None:
        if "unevaluatedProperties" in schema and not _APPLICATORS & schema.keys():
            schema.setdefault("additionalProperties", schema["unevaluatedProperties"])
        if patterns := schema.get("patternProperties"):
            schema["patternProperties"] = {
                without_lookarounds(pattern)[0]: value for pattern, value in patterns.items()
            }
            if not schema.get("required"):
                # pydantic leaves this out, and yet refuses any other key.
                schema.setdefault("additionalProperties", False)
        if "propertyNames" not in schema:
            return
        value = schema.get("additionalProperties", True)
        if (names := self._values(schema["propertyNames"])) is not None:
            known = schema.get("properties", {})
            schema["properties"] = {
                name: known.get(name, True if patterns else value)
                for name in (*(each for each in known if each in names), *names)
                if isinstance(name, str)
            }
            schema["additionalProperties"] = False
        elif not patterns and (pattern := _key_pattern(self._resolve(schema["propertyNames"]))):
            schema["patternProperties"] = {pattern: value}
            schema["additionalProperties"] = False
            for name in schema.get("required", ()):
                schema["properties"] = {name: value} | schema.get("properties", {})

    def _values(self, schema: Any) -> list[Any] | None:
        """All that it allows, if it lists them."""
        schema = self._resolve(schema)
        if "const" in schema:
            values = [schema["const"]]
        elif "enum" in schema:
            values = schema["enum"]
        elif schema.get("type") in ("boolean", "null"):
            values = [False, True] if schema["type"] == "boolean" else [None]
        elif schema.get("type") == "integer" and {"minimum", "maximum"} <= schema.keys():
            span = range(-int(-schema["minimum"] // 1), int(schema["maximum"] // 1) + 1)
            return None if span[_SET_VALUES:] else list(span)
        elif members := schema.get("anyOf") or schema.get("oneOf"):
            lists = [self._values(each) for each in members]
            if None in lists:
                return None
            values = [value for each in lists for value in each or ()]
        else:
            return None
        return list({json.dumps(each): each for each in values}.values())

    def _resolve(self, schema: Any) -> Schema:
        """With what a local `$ref` or a lone `allOf` stands for."""
        if not isinstance(schema, dict):
            return {}
        own, target = dict(schema), None
        if len(own.get("allOf", ())) == 1:
            (target,) = own.pop("allOf")
        elif str(own.get("$ref")).startswith("#/"):
            target = self._root
            for step in unquote(own.pop("$ref")).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target.get(step) if isinstance(target, dict) else None
        return self._resolve(target) | own


def _key_pattern(names: Schema) -> str | None:
    if "pattern" in names:
        return without_lookarounds(names["pattern"])[0]
    if pattern := {**FORMATS, "uuid": _UUID}.get(names.get("format", "")):
        return f"^(?:{pattern})$"
    if {"minLength", "maxLength"} & names.keys():
        least, most = int(names.get("minLength", 0)), names.get("maxLength")
        return rf"^[\s\S]{{{least},{'' if most is None else int(most)}}}$"
    return None
