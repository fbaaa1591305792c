"""vLLM's structural tags: free text, in which a trigger must lead into one of some JSON texts."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from snugllm.errors import RequestError

if TYPE_CHECKING:
    from snugllm.text.tokenizer import Tokenizer

_MAX_TAGS, _MAX_MARK_CHARS = 256, 256
_FORM = (
    "A structural tag is a JSON object of 'structures', each with 'begin', 'schema' and 'end', and "
    f"of 'triggers', one of which starts each 'begin'. It has at most {_MAX_TAGS} of each, and a "
    f"mark at most {_MAX_MARK_CHARS} characters. For any other form, write a Lark grammar."
)


def tag_grammar(source: str, tokenizer: Tokenizer, whitespace: Mapping[str, Any]) -> str:
    """The same constraint in Lark."""
    try:
        triggers, tags = _read(json.loads(source))
    except (ValueError, KeyError, TypeError, RecursionError):
        raise RequestError(_FORM, "structured_outputs") from None
    special = tokenizer.special_tokens_in(mark for begin, _, end in tags for mark in (begin, end))

    def pieces(text: str) -> list[str]:
        found = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
        return list(filter(None, found))

    def lark(text: str) -> str:
        """No text can spell a special token, so that goes by its id."""
        return " ".join(
            f"<[{special[each]}]>" if each in special else json.dumps(each, ensure_ascii=False)
            for each in pieces(text)
        )

    rules, ways = ["TEXT: /(?s:.*)/"], []
    for index, trigger in enumerate(triggers):
        first = pieces(trigger)[0]
        rules.append(f"trigger{index}{'' if first in special else '[lazy]'}: TEXT {lark(first)}")
        for begin, schema, end in tags:
            if begin.startswith(trigger):
                body = json.dumps(schema | {"x-guidance": whitespace})
                ways.append(f"trigger{index} {lark(begin[len(first) :])} %json {body} {lark(end)}")
    return "\n".join(["start: tag* TEXT", "tag: " + "\n    | ".join(ways), *rules])


def _read(given: Any) -> tuple[list[str], list[tuple[str, dict[str, Any], str]]]:
    triggers = given["triggers"]
    tags = [(each["begin"], each["schema"], each["end"]) for each in given["structures"]]
    marks = [*triggers, *(mark for begin, _, end in tags for mark in (begin, end))]
    if not (
        isinstance(triggers, list)
        and 0 < len(triggers) <= _MAX_TAGS >= len(tags)
        and all(isinstance(each, str) and len(each) <= _MAX_MARK_CHARS for each in marks)
        and all(isinstance(schema, dict) for _, schema, _ in tags)
        and all(sum(map(begin.startswith, triggers)) == 1 for begin, _, _ in tags)
        and all(each and any(begin.startswith(each) for begin, _, _ in tags) for each in triggers)
    ):
        raise ValueError
    return triggers, tags
