"""What a JSON schema's constraint allows, judged by jsonschema, Pydantic, zod and re."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import itertools
import json
import os
import pathlib
import random
import re
import subprocess
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from support.grammars import allowed_by
from support.json_replies import bits, random_reply, schema_and_value, scripted, start, survives, written

import tokenloom
from tokenloom import ArgumentError
from tokenloom.grammar.grammars import from_schema
from tokenloom.grammar.unique_items import UniquenessFilter
from tokenloom.model import pipeline_of

HERE = pathlib.Path(__file__).parents[1]
ROUNDS = int(os.environ.get("SCHEMA_ROUNDS", 1))  # more, for a longer search
ZOD = json.loads((HERE / "data" / "zod-schemas.json").read_text())


@pytest.fixture(scope="module")
def small(toy):
    with tokenloom.load(toy("gpt2"), threads=1) as loaded:
        yield loaded


def is_valid(schema, value):
    return jsonschema.validators.validator_for(schema)(schema).is_valid(value)


def replies(model, schema):
    rng, count = random.Random(0), 6 * ROUNDS
    texts = [text for _ in range(count) if (text := random_reply(model, schema, rng))]
    assert len(texts) >= count / 2, schema
    return texts


def byte_ids(model, data):
    of_byte = {token: id for id, token in enumerate(pipeline_of(model).grammars.index.tokens) if len(token) == 1}
    return [of_byte[bytes([byte])] for byte in data]


@pytest.mark.parametrize(("vocabulary", "seeds"), [("small", 60), ("smol", 15)])
def test_a_valid_reply_is_not_changed(request, vocabulary, seeds):
    model = request.getfixturevalue(vocabulary)
    for seed in range(seeds * ROUNDS):
        schema, value = schema_and_value(rng := random.Random(f"{vocabulary} {seed}"))
        text = written(rng, value)
        assert json.loads(text) == value
        assert is_valid(schema, value)
        assert survives(model, schema, model.encode(text, add_special_tokens=False)), (schema, text)
        assert scripted(model, schema, text, rng) == text, schema


def test_only_what_the_schema_dictates_must_keep_its_letters_plain():
    schema = {"properties": {"a": {"enum": ["b"]}}, "additionalProperties": {"type": "string", "maxLength": 1}}
    free, dictated = r'{"a": "b", "\u0062": "\u0062"}', [r'{"\u0061": "c"}', r'{"a": "\u0062"}']
    assert allowed_by(from_schema("", schema), [free, *dictated]) == {free}


def test_every_reply_is_valid(small):
    for seed in range(60 * ROUNDS):
        schema, _ = schema_and_value(rng := random.Random(seed))
        if text := random_reply(small, schema, rng):
            assert is_valid(schema, json.loads(text)), (schema, text)


def test_a_real_model_keeps_its_keys():
    ask = [{"role": "user", "content": 'Return a JSON object with the keys "city" and "country" for Paris.'}]
    with tokenloom.load("HuggingFaceTB/SmolLM2-360M-Instruct", bits=8) as model:
        reply = model.generate(ask, json_schema={"type": "object"}, temperature=0, max_tokens=60)
    assert json.loads(reply.text) == {"city": "Paris", "country": "France"}


A, B = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}, {"properties": {"b": {"minimum": 2}}}
VALUES = [None, True, 0, 1, 2, 2.5, 6, -3, "", "a", "ab", "b1", [], [1], [1, 1], [1, "a"], ["a", 1, 2], [[1], [1]]]
VALUES += [{}, {"a": 1}, {"a": "x"}, {"b": 1}, {"b": 2}, {"a": 1, "b": 1}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "ab": ""}]


@pytest.mark.parametrize(
    "schema",
    [
        {"not": {"type": ["string", "null"]}},
        {"not": {"enum": [1, "a", None]}},
        {"not": {"pattern": "^a", "minimum": 2, "maxItems": 1}},
        {"oneOf": [A, B]},
        {"oneOf": [{"minLength": 2}, {"pattern": "a"}]},
        {"oneOf": [{"const": 1}, {"enum": [1, 2]}]},
        {"oneOf": [{"type": "array", "items": {"type": kind}, "maxItems": 1} for kind in ("string", "number")]},
        {"allOf": [A, B, {"maxProperties": 2}]},
        {"if": A, "then": B, "else": {"type": "string"}},
        {"properties": {"a": {}, "b": {}}, "dependentRequired": {"b": ["a"]}},
        {"properties": {"a": {}, "b": {}}, "minProperties": 2, "additionalProperties": False},
        {"propertyNames": {"maxLength": 1}, "properties": {"ab": {}}},
        {"patternProperties": {"a": {"type": "integer"}, "b": {"minimum": 2}}, "additionalProperties": False},
        {"type": "array", "uniqueItems": True},
        {"maxItems": 2**53, "maxLength": 2**31, "maximum": 1.7976931348623157e308},
        {"type": "array", "prefixItems": [{"type": "string"}], "items": {"maximum": 2}, "minItems": 2},
        {"enum": [0, 1, 2.5, "a", "ab", [1], {"a": 1}], "minimum": 1, "minLength": 2},
        {"allOf": [{"multipleOf": 2}, {"multipleOf": 1.5}], "exclusiveMinimum": 0},
        {"$ref": "#top", "$defs": {"x": {"$anchor": "top", "type": "array", "items": {"$ref": "#"}}}},
        {"$ref": "b", "$id": "a", "$defs": {"x": {"$id": "b", "$ref": "#/$defs/x", "$defs": {"x": {"const": 1}}}}},
        {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True},
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"const": 1}], "additionalItems": False},
        {"type": "string", "format": "starts_with", "pattern": "^a.*", "x-unknown": 1},
    ],
    ids=json.dumps,
)
def test_keywords_mean_what_jsonschema_says(small, schema):
    allowed = [value for value in VALUES if survives(small, schema, small.encode(json.dumps(value)))]
    assert json.dumps(allowed) == json.dumps([value for value in VALUES if is_valid(schema, value)])


@pytest.mark.parametrize(
    "pattern",
    [
        *(
            "a",
            "^a|b$",
            "^$",
            "(^|/)a(/|$)",
            "^(a|b1){2,3}?$",
            r"^[^\W\d]+\Z",
            r"^[\w/-]{2}$",
            "(?i)^Aé",
            "^a.$",
            "a{,",
        ),
        *(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", r"^(?=.*a)(?=.*\d)(?!.*/).{2,}$", r"^a(b(?=1))?", r"^\u00e9\x2f?$"),
        *("^[]a]+$", "^[^]a]$", "^[^][]$", "(?x) ^a  # a remark (\n [b1] + $"),
    ],
)
def test_patterns_mean_what_re_says(pattern):
    words = ["".join(each) for length in range(4) for each in itertools.product("ab1/.é", repeat=length)]
    flags = 0 if "(?i)" in pattern else re.ASCII
    texts = {json.dumps(word, ensure_ascii=escaped): word for word in words for escaped in (False, True)}
    expected = {text for text, word in texts.items() if re.search(pattern, word, flags)}
    assert allowed_by(from_schema("schema", {"type": "string", "pattern": pattern}), texts) == expected


def test_bounds_hold_for_every_spelling_of_a_number():
    rng, points = random.Random(0), [0, 0.001, 0.05, 0.5, 1, 1.25, 9.99, 10, 105, 1e-7, 2.5e10]
    points += [-each for each in points]
    texts = [f"{each:{form}}" for each in points for form in ("", "e", ".9f", "E")]
    texts += ["0.5e1", "50e-3", "105e-2", "0.99999999999999999999", "1e-400", "1e400", "1.0000001"]
    for _ in range(40):
        low, high = sorted(rng.sample([*dict.fromkeys(points)], 2))
        bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
        schema = {"type": "number", **dict(rng.sample([*bounds.items()], rng.choice([1, 2])))}
        allowed, valid = allowed_by(from_schema("", schema), texts), {t for t in texts if is_valid(schema, float(t))}
        assert allowed <= valid - {"1e400"}, schema
        assert valid - allowed <= {"1e400", "1e-400", "0.99999999999999999999"}, schema


@pytest.mark.parametrize(
    ("items", "begun", "barred", "free"),
    [
        ({"type": "string"}, '["é", "\\u00e9', '"', "a"),
        ({"type": "number"}, "[2.5, 1, 25e-1", "]", "1"),
        ({"enum": ["red", "green"]}, '["red", "', "r", "g"),
        ({"enum": ["red", "green"]}, '["red", "green"', ",", "]"),
        ({"type": "integer", "minimum": 1, "maximum": 99}, "[57, 5", "7", "8"),
        ({"type": "string", "format": "date"}, '["2024-01-15", "2024-01-1', "5", "6"),
        ({"type": "array"}, '[["a,[", 1], [ "a,[",1', "]", ","),
    ],
)
def test_a_set_is_steered_away_from_a_repeat(small, items, begun, barred, free):
    constraint = start(small, {"type": "array", "items": items, "uniqueItems": True})
    rest, tokens = begun.encode(), pipeline_of(small).grammars.index.tokens
    while rest:
        constraint.take(id := constraint.forced[0] if constraint.forced else byte_ids(small, rest)[0])
        rest = rest.removeprefix(tokens[id])
    assert bits(constraint.mask(0))[byte_ids(small, (barred + free).encode())].tolist() == [0, 1]


def test_a_set_of_objects_is_not_searched_through_every_spelling_of_zero(small, monkeypatch):
    searched, can_differ = [], UniquenessFilter._can_differ

    def counting(*arguments):
        searched.append(arguments[4])
        assert len(set(searched)) < 500
        return can_differ(*arguments)

    monkeypatch.setattr(UniquenessFilter, "_can_differ", counting)
    schema = {"items": {"properties": {"n": {"type": "number"}}, "additionalProperties": False}, "uniqueItems": True}
    assert survives(small, schema, small.encode('[{"n": 0}, {"n": 1}]'))
    assert not survives(small, schema, small.encode('[{"n": 0}, {"n": 0e12}]'))


def test_a_long_enum_of_words_that_are_not_ascii(smol):
    rng = random.Random(0)
    schema = {"enum": ["北京", *("".join(chr(0x4E00 + rng.randrange(9000)) for _ in range(5)) for _ in range(3000))]}
    for text, fits in ('"北京"', True), (json.dumps("北京"), True), ('"北"', False):
        assert survives(smol, schema, smol.encode(text, add_special_tokens=False)) == fits


@pytest.mark.parametrize("unit", [86400, 3600000, 2500.5])
@pytest.mark.parametrize("bounds", [{}, {"minimum": 1}, {"minimum": -(10**7), "maximum": 10**7}, {"maximum": -1}])
def test_large_multiples(unit, bounds):
    schema = {"type": "number", "multipleOf": unit, **bounds}
    texts = [json.dumps(count * unit + off) for count in (-37, -1, 0, 1, 2, 37) for off in (0, 1)]
    assert allowed_by(from_schema("", schema), texts) == {text for text in texts if is_valid(schema, float(text))}


def test_keywords_that_are_null_misplaced_or_from_draft_3():
    fields = {"a": {"type": "string", "required": True, "format": None}, "b": {"type": "integer", "minLength": "1"}}
    schema = {"type": "object", "required": False, "properties": fields | {"c": {"const": None}}}
    texts = ['{"a": "x", "b": 1, "c": null}', '{"b": 1}', '{"a": "x", "c": 1}']
    assert allowed_by(from_schema("", schema), texts) == {texts[0]}


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("uri", "https://example.org/%C3%A9", "https://example.org/é"),
        ("hostname", "abc." * 63 + "a", "abc." * 63 + "ab"),
        ("ipv6", "1::d6:192.168.0.1", "1:2:3::4:5:6:192.168.0.1"),
    ],
)
def test_formats_follow_their_rfcs(name, valid, invalid):
    assert allowed_by(from_schema("", {"format": name}), [f'"{valid}"', f'"{invalid}"']) == {f'"{valid}"'}


def test_pydantics_http_url_is_told_from_its_schema():
    texts = ['"https://example.org/a"', '"mailto:a@example.org"', '"about:blank"']
    for kind, allowed in (pydantic.HttpUrl, texts[:1]), (pydantic.AnyUrl, texts):
        assert allowed_by(from_schema("", pydantic.TypeAdapter(kind).json_schema()), texts) == set(allowed)


class Colour(enum.Enum):
    RED = "red"
    TEAL = "téal"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(pydantic.BaseModel):
    children: list["Tree"] = pydantic.Field([], max_length=2)


class Point(NamedTuple):
    x: int
    y: float = 0


SAID_IN_THE_SCHEMA = [
    *(Any, bytes, pathlib.Path, pydantic.SecretStr, pydantic.StrictInt, pydantic.PositiveFloat, pydantic.FiniteFloat),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, pydantic.AwareDatetime),
    *(uuid.UUID, pydantic.UUID4, pydantic.AnyUrl, pydantic.Base64Bytes, fractions.Fraction),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network),
    *(pydantic.IPvAnyAddress, pydantic.IPvAnyInterface, pydantic.IPvAnyNetwork),
    *(set[str], frozenset[int], set[Colour], set[bool], set[tuple[bool, int]], pydantic.conset(str, min_length=3)),
    *(tuple[int, str], tuple[int, ...], Point, collections.deque[int], collections.Counter[str]),
    *(dict[Colour, int], dict[uuid.UUID, None], pydantic.constr(pattern=r"^\p{Lu}\p{Ll}+$"), Literal[1, "a", None]),
    *(Tree, Cat | Dog | None, Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]),
]
KNOWN_ONLY_TO_THE_CLASS = [
    *(decimal.Decimal, pydantic.condecimal(gt=0, max_digits=5, decimal_places=2), pydantic.condecimal(max_digits=3)),
    *(complex, pydantic.NaiveDatetime, pydantic.HttpUrl, dict[int, bool], dict[pydantic.constr(pattern="^a"), int]),
]


@pytest.mark.parametrize("kind", [*SAID_IN_THE_SCHEMA, *KNOWN_ONLY_TO_THE_CLASS], ids=lambda kind: str(kind)[:50])
def test_pydantic_validates_the_replies(small, kind):
    holder = pydantic.create_model("Holder", it=(kind, ...))
    for schema in [holder, *[holder.model_json_schema()] * (kind in SAID_IN_THE_SCHEMA)]:
        for text in replies(small, schema):
            holder.model_validate_json(text)
            assert "p{" in repr(kind) or is_valid(holder.model_json_schema(), json.loads(text))  # re has no \p


def test_zods_types_give_valid_replies(small):
    """With ZOD set to a folder that has its packages, zod itself judges them too."""
    pairs = [(name, text) for name, schema in ZOD.items() for text in replies(small, schema)]
    for name, text in pairs:
        assert "emoji" in name or is_valid(ZOD[name], json.loads(text)), (name, text)  # re has no \p
    if folder := os.environ.get("ZOD"):
        # JavaScript counts a character past U+FFFF as two, and its list of emoji depends on its version.
        pairs = [
            (name, text) for name, text in pairs if "emoji" not in name and "\\ud" not in json.dumps(json.loads(text))
        ]
        command = ["node", HERE / "support" / "zod_types.mjs", "check"]
        ran = subprocess.run(command, input=json.dumps(pairs), text=True, capture_output=True, cwd=folder, check=True)
        assert ran.stdout.strip() == "[]", ran.stdout


ECHO = {"type": "string", "pattern": r"(a)\1"}


def test_the_branches_that_can_be_enforced_are_used():
    price = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    texts = ["1.5", '"1.5"', '"+"', '"aa"', '{"a": "aa"}', "null"]
    assert allowed_by(from_schema("", {"anyOf": [{"type": "number"}, price]}), texts) == {"1.5", '"1.5"'}
    schema = {"anyOf": [{"type": "object", "properties": {"a": ECHO}}, ECHO, {"type": "number"}]}
    assert allowed_by(from_schema("", schema), texts) == {"1.5"}


@pytest.mark.parametrize("required", [[], ["lines"]])
@pytest.mark.parametrize(
    ("part", "why"),
    [
        (ECHO, "a back-reference"),
        ({"anyOf": [ECHO, {"type": "null"}]}, "a back-reference"),
        ({"type": "string", "pattern": "(?<!a)b"}, "a look-behind"),
        ({"type": "string", "pattern": "^((?!ab).)*$"}, "inside a repetition"),
        ({"type": "array", "contains": {"const": 1}}, "'contains'"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "Use anyOf"),
        ({"$ref": "other.json"}, "leads nowhere"),
        ({"type": "integer", "multipleOf": 0.123456789}, "too many digits"),
        ({"type": "string", "minLength": 2**40}, "long enough"),
        ({"type": "text"}, "'type' must be"),
    ],
)
def test_a_refusal_names_the_field(part, why, required):
    line = {"type": "object", "properties": {"code": part}, "required": ["code"]}
    schema = {"properties": {"lines": {"type": "array", "items": line, "minItems": 1}}, "required": required}
    with pytest.raises(ArgumentError, match=rf"^the parameters of order cannot be used: at 'lines\[\].code', .*{why}"):
        from_schema("the parameters of order", {"type": "object", **schema})
