"""Schemas hold for a call's arguments in each notation: JSON, Qwen's XML and Gemma 4's."""

import datetime
import json
from typing import Annotated, Literal

import pydantic
import pytest
from support.actors import parsed
from support.chat_templates import source_of
from support.tool_templates import OWN, REAL, Speaker, write_marked_model

import tokenloom
from tokenloom import ArgumentError


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    young: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Visit(pydantic.BaseModel):
    day: datetime.date
    pair: tuple[int, str]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    prices: dict[Literal["a", "b"], float]
    room: str = pydantic.Field(pattern=r"^\d+/[a-zé]$")
    tags: set[str]
    weight: float = pydantic.Field(gt=0, multiple_of=0.5)


GOOD = {
    "day": "2024-02-29",
    "pair": [1, ""],
    "pet": {"kind": "cat", "young": [{"kind": "cat"}]},
    "prices": {"b": 1e-07},
}
GOOD |= {"room": "12/é", "tags": ['a"[', 'a"[b', "", "c"], "weight": 2.5}
BAD = [{"day": "2023-02-29"}, {"pair": [1]}, {"pet": {}}, {"prices": {"c": 1}}, {"room": "12"}, {"weight": 2.25}]
BAD += [{"tags": ['a"[', "c", 'a"[']}]
FORCED = {"tool_choice": "required", "template_args": {"enable_thinking": True}}


@pytest.fixture(scope="module", params=["ordinary", "special"])
def folder(request, tmp_path_factory):
    return write_marked_model(tmp_path_factory.mktemp(request.param), request.param == "special")


@pytest.mark.parametrize("family", OWN)
def test_ordinary_types(folder, family):
    speaker, tools = Speaker(folder, family, OWN[family]), [{"name": "cut", "parameters": Visit.model_json_schema()}]
    reply = speaker.say(speaker.written(("cut", GOOD)), tools=tools, **FORCED)
    assert parsed(reply) == [("cut", GOOD)]
    Visit.model_validate_json(json.dumps(GOOD))
    assert [bad for bad in BAD if speaker.can_say(speaker.written(("cut", GOOD | bad)), tools=tools, **FORCED)] == []


@pytest.mark.parametrize("family", OWN)
def test_a_refusal_names_the_tool_and_the_field(folder, family):
    inner = {"type": "object", "properties": {"code": {"type": "string", "pattern": r"(a)\1"}}}
    tools = [{"name": "cut", "parameters": {"type": "object", "properties": {"size": inner}}}]
    with pytest.raises(ArgumentError, match=r"parameters of cut cannot be used: at 'size.code', .* back-reference"):
        Speaker(folder, family, OWN[family]).say("", tools=tools, **FORCED)


@pytest.mark.parametrize("family", REAL)
def test_a_reference_gives_the_prompt_of_the_object_inline(folder, family):
    place = {"type": "object", "properties": {"postcode": {"type": "string"}}, "required": ["postcode"]}
    inline = {"type": "object", "properties": {"to": place}}
    referring = {"$defs": {"Place": place}, "type": "object", "properties": {"to": {"$ref": "#/$defs/Place"}}}
    with tokenloom.load(folder, chat_template=source_of(REAL[family]), threads=1) as model:
        tools = ([{"name": "send", "description": "Sends", "parameters": each}] for each in (inline, referring))
        first, second = (model.decode(model.encode([{"role": "user", "content": "Hi"}], tools=each)) for each in tools)
    assert first == second
    assert "postcode" in first
