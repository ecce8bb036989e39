"""The calls and thinking of Qwen3.5, Gemma 4 and gpt-oss. LLAMA_CPP may name llama.cpp's source, for real templates."""

import json
import random

import jsonschema
import pytest
from support.actors import ASK, Actor, calls_of, parsed, shown
from support.chat_templates import source_of
from support.tool_templates import (
    INLINED,
    MARKERS,
    OWN,
    PROPERTIES,
    REAL,
    SCHEMA,
    TOOLS,
    Speaker,
    turn,
    write_marked_model,
)

import tokenloom
from tokenloom import ArgumentError

STRICT = [TOOLS[0] | {"strict": True}, TOOLS[1]]
FULL = {
    "code": "007",
    "count": 7,
    "fine": True,
    "note": 'wö "o}\n\\,<l',
    "size": {"h": -1.5, "w": 2},
    "tags": ["a", "b"],
}
SPARSE = {"code": "true", "count": 1, "note": None}
WRONG = [{"code": "a"}, FULL | {"count": 0}, FULL | {"code": ""}, FULL | {"code": "a" * 13}, FULL | {"tags": ["c"]}]
WRONG += [FULL | {"tags": ["a"] * 3}, FULL | {"size": {"h": 1}}, FULL | {"zz": 1}]


THINK = {"template_args": {"enable_thinking": True}}


@pytest.fixture(scope="module", params=["ordinary", "special"])
def folder(request, tmp_path_factory):
    return write_marked_model(tmp_path_factory.mktemp(request.param), request.param == "special")


@pytest.fixture(scope="module", params=[*OWN, *(f"real {family}" for family in REAL)])
def speaker(request, folder):
    family = request.param.removeprefix("real ")
    return Speaker(folder, family, OWN[family] if family == request.param else source_of(REAL[family]))


def test_calls_and_thinking_go_round(speaker):
    calls = [("cut", FULL)] if speaker.family == "oss" else [("cut", FULL), ("wait", {}), ("cut", SPARSE)]
    reply = speaker.say(speaker.written(*calls), tools=TOOLS, **THINK)
    assert (reply.reasoning, reply.text, parsed(reply), reply.finish_reason) == ("Hm, so.", "", calls, "tool_calls")
    assert sum(bool(piece.tool_calls) for piece in speaker.pieces) > 15
    ours = turn(*calls_of(reply), content=None) | {"reasoning_content": reply.reasoning, "thinking": None}
    result = {"role": "tool", "tool_call_id": "id0", "content": "3.5"}
    expected = speaker.render([*ASK, turn(*calls), result], prompt=True)
    text = shown(speaker.model, [*ASK, ours, result], tools=TOOLS[:1], **THINK)
    # The published gpt-oss template leaves out the values that a list's items may have.
    assert text.replace(f" The JSON schema of tags: {json.dumps(PROPERTIES['tags'])}", "") == expected
    assert speaker.say(speaker.written(content="It is 3."), split_reasoning=True, **THINK).text == "It is 3."


def test_grammars(speaker):
    good, idle = [speaker.written(("cut", each)) for each in (FULL, SPARSE)], speaker.written(("wait", {}))
    bad, answer = [speaker.written(("cut", each)) for each in WRONG], speaker.written(content="[1]")
    two = [] if speaker.family == "oss" else [speaker.written(("cut", SPARSE), ("wait", {}))]
    cases = [
        ({"tool_choice": "required"}, [*good, idle, *two], [*bad, answer]),
        ({"tool_choice": {"name": "cut"}}, good[1:], [idle, *two]),
        ({"tools": STRICT}, [good[1], idle, answer], bad[:1]),
        ({"parallel_tool_calls": False}, [good[0], bad[0], answer], two),
        ({"json_schema": {"type": "array"}}, [good[1], answer], [speaker.written(content="Hi")]),
        ({"json_schema": {"type": "array"}, "tools": None, "split_reasoning": True}, [answer], [idle]),
    ]
    for options, allowed, refused in cases:
        said = [text for text in allowed + refused if speaker.can_say(text, **{"tools": TOOLS} | THINK | options)]
        assert said == allowed, options


@pytest.mark.parametrize("family", OWN)
def test_a_random_model_is_held_to_the_schema(folder, family):
    text = OWN[family].replace("assistant<think>\n", "assistant")
    options = {"tools": TOOLS, "tool_choice": {"name": "cut"}, "split_reasoning": False, "max_tokens": 400}
    with tokenloom.load(folder, chat_template=text, threads=1) as model:
        replies = model.generate_many([ASK] * 6, temperature=1, seed=0, **options)
    for reply in replies:
        ((_, arguments),) = parsed(reply)
        jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("family", OWN)
def test_cuts_and_damage(folder, family):
    speaker, rng = Speaker(folder, family, OWN[family]), random.Random(family)
    whole = speaker.written(("cut", SPARSE))
    for _ in range(15):
        gap = rng.randrange(len(whole))
        text = whole[:gap] + rng.choice(["", "", "é", *MARKERS]) + whole[gap + rng.choice([0, 1, 5, 999]) :]
        first, second = (speaker.say(text, cuts, tools=TOOLS, skip_special_tokens=False) for cuts in (None, rng))
        for field in ("text", "reasoning", "tool_calls", "finish_reason"):
            assert getattr(first, field) == getattr(second, field), text
    cut_off = speaker.say(whole[: whole.index("true") + 2], tools=TOOLS)
    assert (calls_of(cut_off), cut_off.finish_reason) == ([("cut", '{"code": "tr')], "length")
    unknown = speaker.say(whole.replace("cut", "rip"), tools=TOOLS)
    assert (unknown.tool_calls, "rip" in unknown.text) == ([], True)


def test_channels(folder):
    oss, following = Actor(folder, OWN["oss"]), "<|end|><|start|>assistant<|channel|>"
    thought = "<|channel|>analysis<|message|>Hm."
    reply = oss.say(f"{thought}{following}final<|message|>Yes.<|return|>more")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "Yes.", "stop")
    call = f"{thought}{following}commentary<|message|>Wait.{following}commentary to=functions.wait <|constrain|>json"
    for tools in (TOOLS, STRICT):
        reply = oss.say(call + "<|message|>{}<|call|>more", tools=tools)
        assert (reply.reasoning, reply.text, calls_of(reply)) == ("Hm.", "Wait.", [("wait", "{}")])
    reply = oss.say(f" So.{following}final<|message|>4", prompt=thought, split_reasoning=True, regex="[0-9]")
    assert (reply.reasoning, reply.text) == (" So.", "4")
    prompt = shown(oss.model, [*ASK, turn(("wait", {}), ("cut", SPARSE), content="Wait.")], tools=TOOLS)
    assert all(part in prompt for part in ("Hm, so.", "Wait.", "to=functions.wait", "to=functions.cut"))
    reply = Actor(folder, OWN["gemma"]).say("<|channel>thought\nHm.\n<channel|>Yes.")
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_a_pattern_holds_a_bare_string(folder, family):
    speaker, part = Speaker(folder, family, OWN[family]), {"type": "string", "pattern": "^a+$"}
    tools = [{"name": "cut", "parameters": {"type": "object", "properties": {"x": part}}}]
    said = [
        speaker.can_say(speaker.written(("cut", {"x": x})), tools=tools, tool_choice="required", **THINK)
        for x in ("aa", "ab")
    ]
    assert said == [True, False]


@pytest.mark.parametrize("family", ["qwen", "gemma"])
@pytest.mark.parametrize(("part", "message"), [({"$ref": "#/no"}, "leads nowhere"), ({"enum": 3}, "list")])
def test_what_no_grammar_here_holds_to_is_refused(folder, family, part, message):
    speaker = Speaker(folder, family, OWN[family])
    tools = [{"name": "cut", "parameters": {"type": "object", "properties": {"x": part}}}]
    assert parsed(speaker.say(speaker.written(("cut", {"x": "a"})), tools=tools)) == [("cut", {"x": "a"})]
    with pytest.raises(ArgumentError, match=message):
        speaker.say("", tools=tools, tool_choice="required")


@pytest.mark.parametrize(
    "name", ["google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct", "HuggingFaceTB-SmolLM3-3B"]
)
def test_real_templates_that_ignore_tools(folder, name):
    actor, said = Actor(folder, source_of(name)), '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
    reply = actor.say(f"<think>\nHm.\n</think>\n{said}", tools=TOOLS)
    assert (reply.reasoning, calls_of(reply)) == ("Hm.", [("wait", "{}")])
    prompt = shown(actor.model, [*ASK, turn(("wait", {})), {"role": "tool", "content": "3.5"}], tools=TOOLS)
    assert all(part in prompt for part in (json.dumps(INLINED), said, "<tool_response>\n3.5"))
