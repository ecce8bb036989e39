"""Random schemas with values that fit them, random ways to write a value, and random walks through a constraint."""

import json
import re
from decimal import Decimal

import numpy as np

from tokenloom.grammar.grammars import from_schema
from tokenloom.model import pipeline_of

WORDS = [
    "city",
    "",
    "a b",
    "téal",
    "x/y",
    'say "hi"',
    "back\\slash",
    "😊",
    "two\nlines",
    "<&>",
    "\x7f\x01",
    "日本",
    "7",
]
NUMBERS = [0.0, 0.5, -2.25, 1e-7, 3.0, 1250.0, 1e22, -1e-300, 19.99]
PATTERNS = [
    ({"pattern": r"^\d{2}/[a-cé]+$"}, "12/béa"),
    ({"pattern": "😊|b"}, "a\n😊 c"),
    ({"pattern": r"^(?!x)\S+$", "maxLength": 4}, "日/本"),
    ({"format": "uri"}, "https://example.org/a/b?c=d&e=f#g"),
    ({"format": "date-time"}, "2024-02-29T23:59:00+01:00"),
    ({"format": "path"}, "C:\\any thing"),
]


def schema_and_value(rng, depth=0):
    """The value fits the schema, and has its keys in the schema's order."""
    kind = rng.choice(["object", "object", "array", "choice"] * (4 - depth) + ["scalar"] * (1 + 3 * depth))
    if kind == "scalar":
        return _scalar(rng)
    parts = [schema_and_value(rng, depth + 1) for _ in range(rng.randrange(kind == "choice", 4))]
    schemas, values = [part[0] for part in parts], [part[1] for part in parts]
    if kind == "choice":
        return {"anyOf": schemas}, rng.choice(values)
    if kind == "array":
        items = {"prefixItems": schemas} if rng.random() < 0.5 else {"items": {"anyOf": [*schemas, False]}}
        return {"type": "array", **items, **_counts(rng, "Items", len(values))}, values
    keys = rng.sample(WORDS, len(parts))
    value = {key: each for key, each in zip(keys, values, strict=True) if rng.random() < 0.8}
    schema = {"properties": dict(zip(keys, schemas, strict=True)), "required": [k for k in value if rng.random() < 0.6]}
    if rng.random() < 0.3:
        value["other"] = schema_and_value(rng, 4)[1]
    else:
        schema["additionalProperties"] = False
    return {"type": "object", **schema, **_counts(rng, "Properties", len(value))}, value


def _counts(rng, noun, count):
    counts = {f"min{noun}": max(count - rng.randrange(2), 0), f"max{noun}": count + rng.randrange(2)}
    return {key: value for key, value in counts.items() if rng.random() < 0.3}


def _scalar(rng):
    word, number, whole = rng.choice(WORDS), rng.choice(NUMBERS), rng.choice([0, -7, 42, 2**70])
    limits, text = rng.choice(PATTERNS)
    return rng.choice(
        [
            ({"type": "string", **_counts(rng, "Length", len(word))}, word),
            ({"type": "string", **limits}, text),
            ({"enum": [word, number, None, [1]]}, rng.choice([word, None, [1]])),
            ({"type": "number", "const": number}, number),
            ({"type": "number"}, number),
            ({"type": "number", "minimum": number, "exclusiveMaximum": abs(number) * 2 + 1}, number),
            ({"type": "number", "maximum": number}, number),
            ({"type": "integer", "exclusiveMinimum": whole - 1, "maximum": whole + 5}, whole),
            ({"type": "integer", "multipleOf": 7}, rng.choice([0, -7, 42])),
            ({"type": ["boolean", "null"]}, rng.choice([True, False, None])),
            ({"type": "array", "uniqueItems": True}, rng.sample([*WORDS, 1, 12, 1.5, True, [1], [1, 2]], 4)),
            ({}, {word: [number, {"a": None}]}),
        ]
    )


def written(rng, value):
    """The value in JSON, with a layout, escapes and spellings of numbers chosen at random, as JSON writers vary."""
    newline, indent = rng.choice([("", ""), ("\n", "  "), ("\n", "    "), ("\n", "\t"), ("\r\n", "  "), (" ", "")])
    colon, comma, escaping = rng.choice([":", ": ", " : ", ":\t"]), rng.choice([",", ", ", " ,"]), rng.random()

    def character(each):
        units = each.encode("utf-16-be").hex(" ", 2).split()
        escaped = "".join("\\u" + rng.choice([unit, unit.upper()]) for unit in units)
        if rng.random() < escaping and not re.match(r"[\w .-]", each, re.ASCII):
            return rng.choice([escaped, "\\/"]) if each == "/" else escaped
        return json.dumps(each, ensure_ascii=False)[1:-1]

    def write(item, depth):
        if isinstance(item, str):
            return f'"{"".join(map(character, item))}"'
        if isinstance(item, float):
            ways = [repr(item), f"{Decimal(repr(item)):e}", f"{Decimal(repr(item)):E}".replace("E+", "E")]
            return rng.choice([*ways, *[repr(item) + "0"] * ("e" not in repr(item))] if item else ["0", "-0.0", "0e0"])
        if not isinstance(item, dict | list):
            return json.dumps(item)
        if isinstance(item, dict):
            ends, entries = "{}", [write(key, 0) + colon + write(each, depth + 1) for key, each in item.items()]
        else:
            ends, entries = "[]", [write(each, depth + 1) for each in item]
        lines = comma.join(newline + indent * (depth + 1) + entry for entry in entries)
        return ends[0] + lines + (newline + indent * depth) * (bool(entries) or rng.random() < 0.2) + ends[1]

    return rng.choice(["", "", "\n", " ", "\r\n\r\n"]) + write(value, 0) + rng.choice(["", "", "\n", "\r\n"])


def bits(mask):
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")


def start(model, schema):
    return pipeline_of(model).grammars.start(from_schema("the schema", schema), pipeline_of(model).end_ids, set())


def survives(model, schema, ids):
    """Whether a model that wants to write just these tokens and then end may do so."""
    constraint = start(model, schema)
    for id in ids:
        if not bits(constraint.mask(0))[id]:
            return False
        constraint.take(id)
    return not constraint.forced and bool(bits(constraint.mask(0))[min(pipeline_of(model).end_ids)])


def scripted(model, schema, text, rng):
    """What a model writes that wants this text, and takes any allowed token that goes on with it."""
    constraint, rest, index = start(model, schema), text.encode(), pipeline_of(model).grammars.index
    while rest:
        allowed, starts = bits(constraint.mask(0)), (rest[:length] for length in range(1, min(len(rest), 20) + 1))
        if not (ids := [id for each in starts for id in index.starting(each, whole=True) if allowed[id]]):
            break
        constraint.take(id := rng.choice(ids))
        rest = rest[len(index.tokens[id]) :]
    return text.encode().removesuffix(rest).decode(errors="replace")


def random_reply(model, schema, rng):
    """A finished reply made of tokens that the constraint allows, or None. It favours those that end a value."""
    constraint, text, tokens = start(model, schema), b"", pipeline_of(model).grammars.index.tokens
    weights = np.array([_weight(data) for data in tokens[:-1]])
    closing = np.array([data in (b'"', b"]", b"}", b"@", b":", b".") for data in tokens[:-1]])
    for step in range(600):
        allowed = bits(constraint.mask(0))[: len(weights)].astype(bool)
        if allowed[min(pipeline_of(model).end_ids)] and (constraint.closed or rng.random() < 0.3):
            return text.decode()
        allowed[[*pipeline_of(model).end_ids]] = False
        ids = np.flatnonzero(allowed).tolist()
        constraint.take(id := rng.choices(ids, (weights * (1 + closing * step))[ids])[0])
        text += tokens[id]
    return None


def _weight(data):
    return 0.02 if data.isspace() or not data.isascii() else 0.2 if data == b"\\" or len(data) > 1 else 1
