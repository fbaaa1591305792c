"""Requests that each blow up one field, made from a server's own OpenAPI document.

Nothing here lists the fields or the routes, so a new one is covered as soon as it is served.
"""

import io
import random
import wave
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benches.hostile import Form

Schema = dict[str, Any]
Maker = Callable[[int], Any]
"""From a number of bytes to a value that takes about twice that much of the server's queue."""

PLAIN = "plain"
"""The place of a route's request in which nothing is blown up."""

_MAX_DEPTH = 7
_TEXTS = ("a", " ", "ab ", "\n", "é", "7", "<|im_end|>", "{[")


def field_requests(document: Schema, rng: random.Random) -> Iterator[tuple[str, str, Maker]]:
    """For each route with a body and each place in its model: the route, the place, the bodies."""
    walker = _Walker(document["components"]["schemas"], rng)
    routes = {
        path: (kind, walker.resolve(content["schema"]))
        for path, methods in document["paths"].items()
        for kind, content in methods.get("post", {})
        .get("requestBody", {})
        .get("content", {})
        .items()
    }
    for path, (kind, schema) in routes.items():
        finish: Callable[[Schema], Any] = dict if kind == "application/json" else _as_form
        if schema.get("additionalProperties") and len(schema.get("properties", ())) <= 1:
            # It hands its fields on to the route above it, or else to the first.
            finish = partial(_relayed, schema)
            _, schema = routes.get(path.rpartition("/")[0]) or next(iter(routes.values()))
        base = walker.multiplied(schema)
        yield (
            path,
            PLAIN,
            partial(_over, base, partial(_constant, walker.least(schema)), "", finish),
        )
        for place, make in walker.makers(schema, 0):
            yield path, place, partial(_over, base | walker.switches(schema), make, place, finish)


def _relayed(schema: Schema, body: Schema) -> Schema:
    """A field that the relay has itself holds many of what the other route takes."""
    for name, field in schema.get("properties", {}).items():
        count = max(1, min(field["maxItems"] // 4, (64 << 10) // len(str(body[name]))))
        body = body | {name: [body[name]] * count, "n": 1}
    return body


def _as_form(body: Schema) -> Form:
    sound = io.BytesIO()
    with wave.open(sound, "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(random.Random(0).randbytes(max(len(body["file"]) // 2 * 2, 16_000)))
    return Form(body | {"file": sound.getvalue()})


def _constant(value: Any, size: int) -> Any:
    return value


def _over(base: Schema, make: Maker, place: str, finish: Callable[[Schema], Any], size: int) -> Any:
    body = make(size)
    name = place.split(".")[1] if "." in place else None
    if name in ("prompt", "messages"):
        base = {key: value for key, value in base.items() if key != "prompt"}
    return finish(body | {key: value for key, value in base.items() if key != name})


class _Walker:
    def __init__(self, definitions: Schema, rng: random.Random) -> None:
        self._definitions, self._rng = definitions, rng

    def resolve(self, schema: Any) -> Schema:
        schema = schema if isinstance(schema, dict) else {}
        if "$ref" in schema:
            return self.resolve(self._definitions[schema["$ref"].rpartition("/")[2]])
        return schema

    def multiplied(self, schema: Schema) -> Schema:
        """Whatever multiplies a cost: several of a required text that may be several, and `n`."""
        fields, required = schema.get("properties", {}), schema.get("required", ())
        # A model may leave it to its route to ask for the text.
        base: Schema = {name: "Hi" for name in ("input", "prompt") if name in fields}
        for name in required:
            members = self._members(fields[name])
            if any(self.resolve(each.get("items")).get("type") == "string" for each in members):
                base[name] = ["Hi"] * 4
        base |= {"n": 8} if "n" in fields else {}
        limits = [name for name in fields if name.startswith("max_") and name.endswith("tokens")]
        return base | dict.fromkeys(limits, 2)

    def switches(self, schema: Schema) -> Schema:
        """A few of the flags that are off by default, since they repeat or add to the output."""
        fields = schema.get("properties", {})
        flags = [name for name in fields if name in ("stream", "echo") or name[:7] == "return_"]
        return {name: True for name in flags if self._rng.random() < 1 / 3}

    def least(self, schema: Any) -> Any:
        schema = self._members(schema)[0]
        if "const" in schema or "enum" in schema:
            return schema["const"] if "const" in schema else schema["enum"][0]
        match schema.get("type"):
            case "object":
                fields = schema.get("properties", {})
                # A message without content would be refused before it has cost anything.
                wanted = {*schema.get("required", ()), "content"} & fields.keys()
                return {name: self.least(fields[name]) for name in fields if name in wanted}
            case "array":
                return [self.least(schema.get("items"))]
            case "integer" | "number":
                return 1
            case "boolean":
                return True
        return "user"

    def makers(self, schema: Any, depth: int) -> Iterator[tuple[str, Maker]]:
        for member in self._members(schema) if depth < _MAX_DEPTH else ():
            if "const" not in member and "enum" not in member:
                yield from self._makers_of(member, depth)

    def _makers_of(self, schema: Schema, depth: int) -> Iterator[tuple[str, Maker]]:
        kind, least = schema.get("type"), self.least(schema)
        if kind in ("string", None):
            unit, lead = self._rng.choice(_TEXTS), self._rng.choice(("", "", "🙂"))
            yield "", lambda size: lead + unit * (size // len(ascii(unit).strip("'")) * 2 // 3)
        if kind in ("integer", "number"):
            yield "", partial(_constant, self._rng.choice((20, 500, 16384, 2**31 - 1, 2**64, -1)))
        if kind == "boolean":
            yield "", partial(_constant, True)
        if kind == "array":
            text = str(least)
            cost = 3 * len(text) + 56 * (1 + text.count(",")) + 320 * text.count(":")
            yield ".many", lambda size: least * (2 * size // cost)
            yield ".wrong", lambda size: [None] * (size // 36)
            for place, make in self.makers(schema.get("items"), depth + 1):
                yield f".0{place}", lambda size, make=make: [make(size)]
        if kind == "object":
            for name, field in schema.get("properties", {}).items():
                for place, make in self.makers(field, depth + 1):
                    yield f".{name}{place}", lambda s, n=name, make=make: least | {n: make(s)}
            yield ".wrong", lambda size: least | {f"k{i}": None for i in range(size // 80)}
            if others := schema.get("additionalProperties"):
                value = self.least(others)
                yield ".many", lambda size: least | dict.fromkeys(range(size // 80), value)
                yield ".long", lambda size: least | {"text": "a " * (size // 3)}
                yield ".deep", lambda size: least | {"deep": _nested([0] * (size // 256), 50)}

    def _members(self, schema: Any) -> list[Schema]:
        schema = self.resolve(schema)
        members = schema.get("anyOf") or schema.get("oneOf")
        if not members:
            return [schema]
        found = [each for member in members for each in self._members(member)]
        return [each for each in found if each.get("type") != "null"] or found


def _nested(value: Any, depth: int) -> Any:
    for _ in range(depth):
        value = [value]
    return value
