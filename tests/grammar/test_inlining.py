"""A tool's references, written inline for templates."""

import json
import random

import jsonschema
import pydantic
import pytest
from support.json_replies import schema_and_value

from tokenloom.chat.tools import check_tools
from tokenloom.grammar.inlining import MAX_ADDED_CHARACTERS, inlined
from tokenloom.grammar.subschemas import map_subschemas

PLACE = {"type": "object", "properties": {"town": {"type": "string"}, "code": {"type": "integer"}}}


def tool(parameters):
    return check_tools("tools", [{"parameters": parameters, "name": "send"}])[0]


def test_a_tool_with_no_references_is_unchanged():
    odd = {"required": [], "properties": {"$ref": {"const": {"$ref": "#"}}}, "$defs": {"Unused": PLACE}, "$id": "a"}
    assert json.dumps(tool(odd).inlined) == json.dumps({"parameters": odd, "name": "send"})


def test_moving_parts_behind_references_changes_nothing():
    for seed in range(100):
        schema, definitions = schema_and_value(rng := random.Random(seed))[0], {}

        def moved(part, _, rng=rng, definitions=definitions):
            if not isinstance(part, dict) or rng.random() < 0.4:
                return part
            inner = map_subschemas(part, moved)
            definitions[f"a/b {len(definitions)}"] = inner
            reference = {"$ref": f"#/$defs/a~1b%20{len(definitions) - 1}"}
            return rng.choice([reference, {"allOf": [reference]}])

        referring = map_subschemas(schema, moved)
        assert json.dumps(inlined({"$defs": definitions} | referring if definitions else referring)) == json.dumps(
            schema
        )


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"to": {"$ref": "#/definitions/Place"}}, "definitions": {"Place": PLACE}},
        {"properties": {"to": {"$ref": "#place"}}, "$defs": {"Place": PLACE | {"$anchor": "place"}}},
        {"properties": {"to": {"$ref": "Place"}}, "$defs": {"Place": PLACE | {"$id": "Place"}}},
        {"properties": {"from": PLACE, "to": {"$ref": "#/properties/from"}}},
        {"$ref": "#/$defs/Arguments", "$defs": {"Arguments": {"properties": {"to": PLACE}}}},
    ],
)
def test_every_kind_of_local_reference_is_followed(parameters):
    shown = tool(parameters).inlined["parameters"]
    assert shown["properties"]["to"]["properties"] == PLACE["properties"]
    assert "$ref" not in json.dumps(shown)
    assert tool(parameters).schema["additionalProperties"] is False


def test_beside_a_reference_a_description_wins_and_limits_add_up():
    field = {"$ref": "#/$defs/Small", "description": "Mine", "maximum": 9}
    shown = inlined({"properties": {"n": field}, "$defs": {"Small": {"description": "Theirs", "maximum": 5}}})
    assert shown["properties"]["n"]["description"] == "Mine"
    assert [jsonschema.Draft202012Validator(shown).is_valid({"n": n}) for n in (5, 6)] == [True, False]


class Node(pydantic.BaseModel):
    size: int
    children: list["Node"]


def test_a_recursive_model_shows_its_fields_and_keeps_its_meaning():
    shown = inlined(Node.model_json_schema())
    assert list(shown["properties"]) == ["size", "children"]
    trees = [{"size": 1, "children": [{"size": size, "children": []}]} for size in (2, "two")]
    assert [jsonschema.Draft202012Validator(shown).is_valid(tree) for tree in trees] == [True, False]


def test_references_that_double_at_each_level_stay_small():
    levels = {f"d{n}": {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/d{n + 1}"})} for n in range(40)}  # noqa: RUF024
    shown = inlined({"$ref": "#/$defs/d0", "$defs": levels | {"d40": PLACE}})
    assert "a" in shown["properties"]["a"]["properties"]
    assert len(json.dumps(shown)) < 2 * MAX_ADDED_CHARACTERS
