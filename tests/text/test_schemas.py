"""Schemas as pydantic and zod write them, answered by a model that knows nothing of them."""

import datetime
import enum
import ipaddress
import itertools
import json
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field

from snugllm import LLM, SamplingParams, StructuredOutputsParams
from snugllm.errors import RequestError
from snugllm.text.matching.patterns import without_lookarounds

Digit = Annotated[int, Field(ge=0, le=9)]


class Colour(str, enum.Enum):
    red = "red"
    green = "green"
    blue = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Digit = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    coats: set[Colour] = set()


class Tree(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    child: "Tree | None" = None


TYPES = [
    *(dict[Colour, Digit], dict[Literal["a", "b"], bool], dict[uuid.UUID, bool]),
    dict[Annotated[str, Field(pattern="^x[a-c]$")], bool],
    dict[Annotated[str, Field(min_length=1, max_length=2)], bool],
    dict[datetime.date, bool],
    Annotated[dict[Colour, bool], Field(min_length=1, max_length=3)],
    *(set[Colour], frozenset[bool], set[Literal[1, 2, 3, 4, 5, 6]], set[uuid.UUID]),
    Annotated[set[Colour | None], Field(min_length=2, max_length=3)],
    *(Annotated[Cat | Dog, Field(discriminator="kind")], Tree, tuple[bool, Colour]),
    *(Path, bytes, pydantic.SecretStr, pydantic.Base64Bytes, pydantic.Base64UrlBytes),
    *(pydantic.UUID1, pydantic.UUID4, pydantic.UUID5, pydantic.HttpUrl),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    *(pydantic.IPvAnyAddress, pydantic.IPvAnyInterface, pydantic.IPvAnyNetwork),
    *(ipaddress.IPv4Network, ipaddress.IPv6Network, ipaddress.IPv6Interface),
    Annotated[Fraction, pydantic.WithJsonSchema({"type": "string", "format": "fraction"})],
]

# As pydantic 2.12 writes Decimal, without and with limits on its digits.
DECIMALS = {
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": Decimal,
    r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)": Annotated[
        Decimal, Field(max_digits=5, decimal_places=2)
    ],
}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
FLAG = {"type": "boolean"}
SCHEMAS = [
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": FLAG},
    {
        "type": "object",
        "propertyNames": {"type": "string", "enum": ["a", "b"]},
        "additionalProperties": FLAG,
        "required": ["a", "b"],
    },
    {"type": "string", "format": "email", "pattern": ZOD_EMAIL, "maxLength": 30},
    {"type": "string", "pattern": r"^(?=.*[A-Z])(?=.*\d)[a-zA-Z\d]{8,12}$"},
    {"type": "string", "pattern": r"\bcat\b"},
    {"type": "string", "format": "time", "pattern": r"^(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d)?$"},
    {"type": "object", "patternProperties": {"^a.?$": FLAG, "^.?b$": FLAG}, "maxProperties": 3},
    {"type": "array", "items": FLAG, "contains": {"const": True}, "maxItems": 2},
    {"type": "object", "properties": {"never": {"not": {}}}, "additionalProperties": False},
    {
        "type": "object",
        "properties": {"a": FLAG, "b": FLAG},
        "dependentRequired": {"a": ["b"]},
        "unevaluatedProperties": False,
    },
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [FLAG, {"type": "string", "format": "cuid2", "pattern": "^[0-9a-z]{3}$"}],
        "additionalItems": False,
    },
]


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny("llama"), device="cpu", num_threads=1, max_model_len=512) as own:
        yield own


def answers(llm, n=12, **constraint):
    """The texts that came to an end. The bias makes most do so."""
    tokenizer = llm.get_tokenizer()
    bias = {tokenizer.token_to_id(each): 2 if each in "}]" else 8 for each in '"}]@.'}
    params = SamplingParams(
        n=n, seed=0, temperature=2, max_tokens=300, logit_bias=bias, structured_outputs=constraint
    )
    (output,) = llm.generate("Hi", params, use_tqdm=False)
    texts = [each.text for each in output.outputs if each.finish_reason == "stop"]
    assert texts
    return texts


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: str(kind)[:60])
def test_pydantic_accepts_the_answers_to_its_schema(llm, kind):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    texts = answers(llm, n=24, json=schema, disable_any_whitespace=True)
    assert len(set(texts)) > 1
    for text in texts:
        adapter.validate_json(text)
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("pattern", DECIMALS)
def test_decimals(llm, pattern):
    for text in answers(llm, n=32, json={"type": "string", "pattern": pattern}):
        pydantic.TypeAdapter(DECIMALS[pattern]).validate_json(text)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_other_schemas(llm, schema):
    for text in answers(llm, json=schema):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "lookahead",
    [
        *("(?!a)", "(?!ab)", "(?!ab$)", "(?!a|bc)", "(?!(?:ab|c)$)", "(?!^[ab]*$)", "(?!.*a)"),
        *("(?!.*a$)", "(?!.*aa)", "(?!.*ab)", "(?=.*a)(?=.*b)", "(?=a|.b)", "(?=.{2,3}$)"),
    ],
)
def test_a_leading_lookahead_is_enforced_exactly(lookahead):
    pattern = f"^{lookahead}[abc]*$"
    # Python's classes do not nest.
    plain = [re.sub(r"\[\^\[(\w+)\]\]", r"[^\1]", each) for each in without_lookarounds(pattern)]
    for text in ("".join(each) for n in range(5) for each in itertools.product("abc", repeat=n)):
        assert all(re.search(each, text) for each in plain) == bool(re.search(pattern, text))


TWICE = {"type": "array", "items": {"multipleOf": 7, "const": 7}, "minItems": 2, "maxItems": 2}
UNENFORCED = {
    "uniqueItems": {
        "type": "array",
        "items": {"type": "string", "maxLength": 0},
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": True,
    },
    "minProperties": {
        "type": "object",
        "properties": {"a": FLAG, "b": False},
        "additionalProperties": False,
        "minProperties": 2,
    },
    "not": TWICE | {"not": {"minItems": 1}},
    "oneOf": {"oneOf": [TWICE, TWICE]},
    "pattern": {"type": "string", "pattern": "^a(?!b)b$"},
}


@pytest.mark.parametrize("keyword", UNENFORCED)
@pytest.mark.parametrize("framed", [False, True])
def test_an_answer_that_breaks_its_schema_fails_by_the_keyword(llm, keyword, framed):
    schema = UNENFORCED[keyword]
    lark = f'start: "%json " %json {json.dumps(schema)} "!"'
    with pytest.raises(RequestError, match=f"'{keyword}'"):
        answers(llm, **{"grammar": lark} if framed else {"json": schema})


def test_a_schema_in_a_grammar_is_narrowed_too(llm):
    adapter = pydantic.TypeAdapter(dict[Colour, pydantic.UUID4])
    schema = json.dumps(adapter.json_schema() | {"x-guidance": {"whitespace_flexible": False}})
    for text in answers(llm, grammar=f'start: "<" %json {schema} ">"'):
        adapter.validate_json(text[1:-1])


@pytest.mark.parametrize("as_token", [False, True])
def test_a_stop_cannot_pass_half_an_answer_for_a_whole_one(llm, as_token):
    comma = llm.get_tokenizer().token_to_id(",")
    stop = {"stop_token_ids": [comma]} if as_token else {"stop": ","}
    constraint = StructuredOutputsParams(json=TWICE, disable_any_whitespace=True)
    with pytest.raises(RequestError, match="before it satisfied"):
        llm.generate("Hi", SamplingParams(structured_outputs=constraint, **stop))


def test_a_schema_that_breaks_the_standard_is_followed_strictly(llm):
    assert set(answers(llm, json=FLAG | {"title": 5})) == {"true", "false"}
    with pytest.raises(RequestError, match="uniqueItems"):
        answers(llm, json=UNENFORCED["uniqueItems"] | {"title": 5})
