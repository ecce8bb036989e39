"""Structured output, checked by jsonschema, re and Pydantic."""

import contextlib
import dataclasses
import datetime
import enum
import json
import math
import re
import subprocess
import sys
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from support import toys
from support.grammars import allowed_by
from support.steps import assert_idle, limit_steps, spy

import tokenloom
from benchmarks.accuracy import log_softmax
from benchmarks.structured import SCHEMAS
from tokenloom import ArgumentError, Request
from tokenloom.grammar.grammars import from_schema
from tokenloom.tokenizer import codec_of

PROMPT = toys.random_ids(9)
SENTENCE = "the quick brown fox jumps over the lazy dog"
FORCED = f"[ab] {SENTENCE} [0-9]{{3}} {SENTENCE}"
EVERYWHERE = pytest.mark.backends("native", "torch", "transformers")


def untimed(completion):
    return dataclasses.replace(completion, timings=None, usage=None)


def no_blanks(model):
    return {id: -50 for id in range(toys.VOCAB_SIZE) if codec_of(model).bytes[id].isspace()}


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_random_model_writes_only_what_the_schemas_allow(toy, name):
    requests = [Request(PROMPT, json_schema=schema) for schema in SCHEMAS.values()] * 3
    model = tokenloom.load(toy(name))
    quote = {id: 3 for id in range(toys.VOCAB_SIZE) if model.decode([id]) in '"]}'}
    replies = model.generate_many(requests, max_tokens=300, seed=0, logit_bias=quote | no_blanks(model))
    finished = [(r.text, each) for r, each in zip(replies, requests, strict=True) if r.finish_reason == "stop"]
    assert len(finished) > 0.8 * len(requests)
    for text, request in finished:
        jsonschema.validate(json.loads(text), request.options["json_schema"])


def test_whitespace_is_bounded(model):
    blanks = {id: 50 for id in range(toys.VOCAB_SIZE) if codec_of(model).bytes[id].isspace()}
    reply = model.generate(PROMPT, json_schema={"const": [1]}, logit_bias=blanks, seed=0)
    assert re.fullmatch(r"\s{1,16}\[\s{1,64}1\s{1,64}\]\s{1,4}", reply.text)
    assert max(run.count("\n") for run in re.findall(r"\s+", reply.text)) <= 4


@pytest.mark.parametrize(
    ("schema", "pattern"),
    [
        ({"type": "integer"}, "7{24}"),
        (
            {"type": "array", "prefixItems": [{"const": 'a"\\'}, {"type": "integer"}], "items": False, "minItems": 2},
            r".*,7{24}\]",
        ),
        ({"type": "string", "maxLength": 40}, '"7{40}"'),
    ],
)
def test_a_numbers_digits_end_but_not_a_strings(model, schema, pattern):
    sevens = {id: 50 for id in range(toys.VOCAB_SIZE) if codec_of(model).bytes[id] == b"7"}
    reply = model.generate(PROMPT, json_schema=schema, logit_bias=sevens | no_blanks(model), temperature=0)
    assert re.fullmatch(pattern, reply.text)


@pytest.mark.parametrize(
    ("bounds", "texts"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0", "0.0", "0.001", "0.5", "0.6"]),
        ({"exclusiveMinimum": 10, "exclusiveMaximum": 10.5}, ["10", "10.01", "10.5"]),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, ["-0", "0", "-0.01", "-0.5"]),
        ({"exclusiveMinimum": 0, "maximum": 1e-10}, ["0", "0.00000000001"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63) - 1, -(2**62), 5, 2**63]),
        ({"type": "integer", "minimum": 2**53 + 1}, [2**53, 2**53 + 2]),
        ({"type": "integer", "exclusiveMaximum": 2**60}, [2**59, 2**60]),
        ({"type": "integer", "minimum": 10**30}, [10**30 - 1, 10**30]),
        ({"enum": [1234567890123456789]}, [1234567890123456789, 1234567890123456768]),
    ],
)
def test_a_number_keeps_within_its_bounds(bounds, texts):
    schema, texts = {"type": "number", **bounds}, [*map(str, texts)]
    valid = {text for text in texts if jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))}
    assert allowed_by(from_schema("schema", schema), texts) == valid


def test_a_date_is_one_that_exists():
    def exists(text):
        with contextlib.suppress(ValueError):
            return datetime.date.fromisoformat(json.loads(text)["const"])

    days = ["01-31", "02-09", "02-28", "02-29", "02-30", "04-31", "12-31"]
    texts = [f'{{"const": "{year:04}-{day}"}}' for year in (0, 4, 10, 1000, 1900, 2000, 2023, 2024) for day in days]
    schema = {"properties": {"const": {"type": "string", "format": "date"}}}
    assert allowed_by(from_schema("schema", schema), texts) == set(filter(exists, texts))


class Colour(enum.Enum):
    RED = "red"
    TEAL = "téal"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    colour: Colour | None


class Owner(pydantic.BaseModel):
    born: datetime.date
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def test_a_pydantic_model(model):
    for reply in model.generate_many(
        [PROMPT] * 8, json_schema=Owner, seed=0, logit_bias={3 + ord("0"): 9} | no_blanks(model)
    ):
        assert Owner.model_validate_json(reply.text).model_dump(mode="json") == json.loads(reply.text)


@EVERYWHERE
@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]+\.(é|😊)"}, r"[0-9]{3}/[a-c]+\.(é|😊)"),
        ({"regex": "a\nb</s> <s>[yz]"}, "a\nb</s> <s>[yz]"),
        ({"regex": "^(yes|no)$"}, "yes|no"),
        ({"regex": ""}, ""),
        ({"grammar": '\ufeff# pairs\r\nroot ::= "(" root ")" | [xy]\r\n'}, r"\(*[xy]\)*"),
        ({"grammar": 'start: N ("+" N)~1..3\nN: /[1-9]/'}, r"[1-9](\+[1-9]){1,3}"),
    ],
)
def test_regexes_and_grammars(model, options, pattern):
    for reply in model.generate_many([PROMPT] * 4, seed=0, **options):
        assert reply.finish_reason == "stop"
        assert re.fullmatch(pattern, reply.text)
    assert_idle(model)


@EVERYWHERE
def test_forced_tokens_go_through_in_one_step_with_their_own_probabilities(model):
    steps = spy(model)
    reply = model.generate(PROMPT, regex=FORCED, seed=0, logprobs=3)
    assert re.fullmatch(FORCED, reply.text)
    assert len(steps) <= 7 < 20 <= len(reply.token_ids)
    assert reply.token_ids[1:8] == model.encode(f"a {SENTENCE}", add_special_tokens=False)[1:8]
    expected = log_softmax(model.logits(PROMPT + reply.token_ids))[np.arange(8, 8 + len(reply.tokens)), reply.token_ids]
    np.testing.assert_allclose([token.logprob for token in reply.tokens], expected, atol=1e-3)
    assert [(each.id, each.logprob) for each in reply.tokens[3].sampled_from] == [(reply.token_ids[3], 0)]


def test_the_sampler_draws_from_the_allowed_tokens_in_proportion(model):
    (token,) = model.generate(PROMPT, regex="[XYZ]", logprobs=9).tokens
    ids = [id for id in range(toys.VOCAB_SIZE) if codec_of(model).bytes[id] in (b"X", b"Y", b"Z")]
    expected = dict(zip(ids, log_softmax(model.logits(PROMPT)[-1, ids]), strict=True))
    assert {each.id: each.logprob for each in token.sampled_from} == pytest.approx(expected, abs=1e-5)


def test_same_bits_however_it_is_batched_chunked_or_preempted(toy, model, monkeypatch):
    options = {"regex": FORCED, "logprobs": 2, "min_tokens": 6, "repetition_penalty": 1.3}
    prompts = [toys.random_ids(5 + 4 * i, i) for i in range(6)]
    alone = [untimed(model.generate(prompt, seed=i, **options)) for i, prompt in enumerate(prompts)]
    limit_steps(monkeypatch, 5)
    cramped = tokenloom.load(toy("llama"), cache_bytes=30_000)
    assert [untimed(reply) for reply in cramped.generate_many(prompts, seed=0, **options)] == alone
    assert_idle(cramped)


def test_limits_and_stops_fall_inside_forced_text(model):
    whole = model.generate(PROMPT, regex=FORCED, seed=0)
    for count in range(len(whole.token_ids) + 1):
        pieces = list(model.stream(PROMPT, regex=FORCED, seed=0, max_tokens=count))
        assert pieces[-1].completion.token_ids == whole.token_ids[:count]
        assert pieces[-1].completion.finish_reason == ("stop" if count == len(whole.token_ids) else "length")
    stopped = model.generate(PROMPT, regex=FORCED, seed=0, stop="fox")
    assert (stopped.text, stopped.stopped_by) == (whole.text.partition("fox")[0], "fox")
    assert stopped.token_ids == whole.token_ids[: stopped.usage.completion_tokens]


def test_end_tokens_come_only_where_the_grammar_may_end(model):
    def reply(**options):
        found = model.generate(PROMPT, regex="X{3,6}", **{"logit_bias": {2: 99, 0: 99}, "temperature": 0} | options)
        return found.text, found.stopped_by

    assert reply() == ("XXX", 2)
    assert reply(min_tokens=5) == ("XXXXX", 2)
    assert reply(ignore_eos=True) == ("XXXXXX", None)
    assert reply(ignore_eos=True, stop_ids=[0]) == ("XXX", 0)
    with pytest.raises(tokenloom.GenerationError, match="rule out every token"):
        reply(logit_bias=dict.fromkeys(range(3, toys.VOCAB_SIZE), -math.inf))


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def chain(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def rules(name, count):
    links = "".join(f'{name}{i}: {name}{i + 1} "b"\n' for i in range(count))
    return f'start: {name}0\n{links}{name}{count}: "a"'


CYCLE = {}
CYCLE["items"] = [CYCLE, CYCLE]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema cannot be used.*minimum"),
        ({"json_schema": {"type": "words"}}, "words"),
        ({"json_schema": {"type": "array", "contains": {}}}, "'contains' cannot be enforced"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema cannot be used"),
        ({"json_schema": {"const": math.nan}}, "not JSON"),
        ({"json_schema": {"const": {1}}}, "not JSON"),
        ({"json_schema": {"const": "\ud800"}}, "lone surrogate"),
        ({"json_schema": {"title": "x" * 200_000}}, "over the limit of 200000"),
        ({"json_schema": nested(65)}, "more than 64 deep"),
        ({"json_schema": chain(4000)}, "go too deep"),
        ({"grammar": rules("r", 9000)}, "go too deep"),
        ({"grammar": rules("T", 9000)}, "go too deep"),
        ({"regex": "(" * 2000 + "a" + ")" * 2000}, "regex cannot be used"),
        ({"grammar": "start: " + "(" * 2000 + '"a"' + ")" * 2000}, "too deeply nested"),
        ({"json_schema": CYCLE}, "over the limit"),
        ({"json_schema": int}, "a Pydantic model's class"),
        ({"regex": "(a"}, "regex cannot be used: invalid regex.*unclosed group$"),
        ({"regex": "(a 1 | b"}, "unclosed group$"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "[^\\s\\S]"}, "regex cannot be used: no reply can fit it"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "Use anyOf"),
        ({"json_schema": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}}, "with no end"),
        ({"json_schema": {"allOf": [{"anyOf": [{"minimum": n} for n in range(9)]}] * 9}}, "are too many"),
        ({"regex": 5}, "regex must be a string"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= " + "(" * 5000}, "nor valid GBNF"),
        ({"grammar": ""}, "grammar"),
        ({"regex": "a", "json_schema": {}}, "json_schema and regex cannot be used together"),
    ],
)
def test_what_cannot_be_followed_is_refused_at_once(model, options, message):
    with pytest.raises(ArgumentError, match=message):
        model.stream(PROMPT, **options)


@pytest.mark.parametrize(
    "options", [{"regex": "a?" * 90_000}, {"json_schema": {"type": "string", "pattern": "^" + "a?" * 90_000 + "$"}}]
)
def test_a_pattern_that_takes_too_long_to_compile_is_refused(model, monkeypatch, options):
    monkeypatch.setattr("tokenloom.grammar.cost_check.CPU_SECONDS", 1)
    with pytest.raises(ArgumentError, match=r"(regex|its pattern) cannot be used: .* more than 1 seconds or 1 GB"):
        model.stream(PROMPT, **options)


def test_long_and_deep_ones_within_the_limits_work(model):
    names = [f"name {i}" for i in range(2000)]
    assert json.loads(model.generate(PROMPT, json_schema={"enum": names}).text) in names
    assert model.generate(PROMPT, json_schema=chain(150)).text.strip() == "null"
    assert model.generate(PROMPT, grammar=rules("r", 400)).text == "a" + "b" * 400


def test_the_flags(toy, tmp_path):
    def run(*flags):
        command = [sys.executable, "-m", "tokenloom", "generate", toy("llama"), "Hi", *flags]
        return subprocess.run(command, capture_output=True, text=True)

    (tmp_path / "schema.json").write_text('{\r\n"const": "é"}', "utf-16")
    assert json.loads(run("--json-schema", tmp_path / "schema.json").stdout) == "é"
    assert run("--grammar", 'root ::= "yes"').stdout.strip() == run("--regex", "yes").stdout.strip() == "yes"
    missing = run("--grammar", "absent.gbnf")
    assert (missing.returncode, "there is no file 'absent.gbnf'" in missing.stderr) == (2, True)
