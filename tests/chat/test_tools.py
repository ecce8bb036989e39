"""Tools and thinking. The replies are scripted, and a grammar's masks are checked against the script."""

import json
import random
import re

import jsonschema
import pytest
import transformers
from support import toys
from support.actors import ASK, Actor, calls_of, shown, write_model
from support.tool_templates import JSON_TEMPLATES, NINE, PLAIN, each_call, with_calls

import tokenloom
from tokenloom import ArgumentError

SCHEMA = {"type": "object", "properties": {"what": {"type": "string", "maxLength": 40}}, "required": ["what"]}
WEIGH = {"type": "function", "function": {"name": "weigh", "description": "Weighs", "parameters": SCHEMA}}
TOOLS = [WEIGH, {"name": "wait"}]
STRICT = [{**WEIGH["function"], "strict": True}, {"name": "wait"}]
WOOL = '{"what": "wö\\"ol} \\\\"}'
MARKERS = [
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<think>",
    "</think>",
]


SPELLINGS = {  # before, each call, between, after
    "hermes": ("", '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>', "\n", ""),
    "llama": ("", '{"name": "%s", "parameters": %s}', "; ", ""),
    "list": ("[TOOL_CALLS][", '{"name": "%s", "arguments": %s, "id": "abcDEF123"}', ", ", "]"),
    "args": ("", "[TOOL_CALLS]%s[ARGS]%s", "", ""),
    "ids": ("", "[TOOL_CALLS]%s[CALL_ID]abcDEF123[ARGS]%s", "", ""),
}
ONE, TWO = [("weigh", WOOL)], [("weigh", WOOL), ("wait", "{}")]


def spell(convention, calls):
    before, call, between, after = SPELLINGS[convention]
    return before + between.join(call % each for each in calls) + after


@pytest.fixture(scope="module", params=["ordinary", "added", "special"])
def folder(request, tmp_path_factory):
    """A toy whose markers are split over ordinary tokens, or are tokens of their own: shown, as Qwen's, or special."""
    added = {} if request.param == "ordinary" else dict.fromkeys(MARKERS, request.param == "special")
    return write_model(tmp_path_factory.mktemp(request.param), added)


@pytest.fixture(scope="module", params=JSON_TEMPLATES)
def convention(request):
    return request.param


@pytest.fixture(scope="module")
def actor(folder, convention):
    return Actor(folder, JSON_TEMPLATES[convention])


@pytest.fixture(scope="module")
def hermes(folder):
    return Actor(folder, JSON_TEMPLATES["hermes"])


def test_calls_are_read_as_they_stream(actor, convention):
    lead = "" if convention == "llama" else "Let me see.\n"
    reply = actor.say(f"<think>\nHm, so.\n</think>\n\n{lead}{spell(convention, TWO)}\n", tools=TOOLS)
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("Hm, so.", lead.strip(), TWO)
    assert reply.finish_reason == "tool_calls"
    assert sum(bool(piece.tool_calls) for piece in actor.pieces) > 8


def test_cuts_change_nothing(actor, convention):
    rng = random.Random(convention)
    bits = [*MARKERS, spell(convention, ONE), spell(convention, TWO), " ", "\n", "é", "Hello world", *'{}[]",<']
    with_calls = 0
    for _ in range(25):
        text = "".join(rng.choices(bits + bits[8:10] * 3, k=rng.randint(1, 4)))
        gap = rng.randrange(len(text))
        text = text[:gap] + text[gap + rng.choice([0, 0, 1, 3, 999]) :]
        options = {"tools": TOOLS, "stop": "o w", "skip_special_tokens": False}
        first, second = (actor.say(text, cuts, **options) for cuts in (None, rng))
        for field in ("text", "reasoning", "tool_calls", "finish_reason"):
            assert getattr(first, field) == getattr(second, field), text
        with_calls += bool(first.tool_calls)
    assert with_calls > 3


def test_a_cut_off_call_loses_nothing(actor, convention):
    text = spell(convention, ONE)
    start = text.index(WOOL)
    for end in range(1, start + len(WOOL), 2):
        reply = actor.say(text[:end], tools=TOOLS)
        expected = (text[:end], [], "stop") if end <= start else ("", [("weigh", text[start:end])], "length")
        assert (reply.text, calls_of(reply), reply.finish_reason) == expected
    count = len(actor.say(text, tools=TOOLS).token_ids)
    assert actor.say(text, tools=TOOLS, max_tokens=count - 1).finish_reason == "length"


def test_what_is_no_call_is_text(actor, convention):
    for text in (spell(convention, [("other", "{}")]), spell(convention, [("weigh", "[1]")]), ' {"name": "Bo"} \n'):
        reply = actor.say(text, tools=TOOLS)
        assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize(
    ("inside", "calls", "text", "reason"),
    [
        ('{"arguments": {"a": 1}, "name": "weigh"}', [("weigh", '{"a": 1}')], "", "tool_calls"),
        ('{"name": "weigh", "arguments": "{\\"a\\": 1}"}', [("weigh", '{"a": 1}')], "", "tool_calls"),
        ('{"name": "wait", "arguments": {"a": 1e999}}', [("wait", '{"a": 1e999}')], "", "tool_calls"),
        ('{"name": "wait", "arguments": {"a": NaN}}', [("wait", '{"a": NaN}')], "", "length"),
        ('{"name": "wait"}', [("wait", "{}")], "", "tool_calls"),
        ('{"name":"wait","arguments":{"a":"</tool_call>"}}', [("wait", '{"a":"</tool_call>"}')], "", "tool_calls"),
        ('{"name": "wait", "arguments": {a: 1}}', [("wait", "{a: 1}")], "", "length"),
        ('{"name": "wait", "arguments": {"a": [1', [("wait", '{"a": [1')], "", "length"),
        ('{"name": "wait", "arguments": {}, "b": 2}', [("wait", "{}")], ', "b": 2}</tool_call>', "tool_calls"),
    ],
)
def test_odd_calls(hermes, inside, calls, text, reason):
    reply = hermes.say(f"<tool_call>{inside}</tool_call>", tools=TOOLS)
    assert (calls_of(reply), reply.text, reply.finish_reason) == (calls, text, reason)


def test_ids_follow_from_the_seed_and_the_prompt(hermes):
    def ids(**options):
        return [call.id for call in hermes.say(spell("hermes", TWO), tools=TOOLS, **options).tool_calls]

    assert ids() == ids()
    as_long = [[{"role": "user", "content": letter}] for letter in "XY"]
    every = {*ids(), *ids(seed=2), *(id for prompt in (ASK * 2, *as_long) for id in ids(prompt=prompt))}
    assert len(every) == 10
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", id) for id in every)


def test_grammars_for_calls(actor, convention):
    good, bad, two = spell(convention, ONE), spell(convention, [("weigh", '{"what": 1}')]), spell(convention, TWO)
    thought, idle, several = "<think>a <b>\n</think>\n\n", spell(convention, TWO[1:]), convention != "llama"
    after_text = "So.\n" + ("<|python_tag|>" if convention == "llama" else "")
    cases = [
        ({"tool_choice": "required"}, [good, idle, thought + good], [bad, "Hi", "", thought, "<think>a"]),
        ({"tool_choice": {"type": "function", "function": {"name": "weigh"}}}, [good], [idle, two]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [good], [two]),
        ({"tools": STRICT}, [good, "", "a < [b]", '{"name": "Bo"}', thought + "Hi", after_text + good], [bad]),
        ({"tools": STRICT}, [thought + good, f"<think>{bad[:1]}</think>"], [thought + bad, after_text + bad]),
        ({"parallel_tool_calls": False}, [good, bad, "Hi"], [two]),
    ]
    if several:
        cases.append(({"tool_choice": "required"}, [two], []))
        cases.append(({"json_schema": {"type": "array"}}, [two, "[1]", thought + "[]"], ["Hi", "{}"]))
    for options, allowed, refused in cases:
        said = [text for text in allowed + refused if actor.can_say(text, **{"tools": TOOLS} | options)]
        assert said == allowed, options
    reply = actor.say(thought + good, tools=TOOLS, tool_choice="required")
    assert (reply.reasoning, reply.text, calls_of(reply), reply.finish_reason) == ("a <b>", "", ONE, "tool_calls")


@pytest.mark.parametrize(
    "constraint", [{"regex": "[<0-9].*"}, {"json_schema": {"type": "integer"}}, {"grammar": 'root ::= "4" [0-9]'}]
)
def test_a_constraint_starts_after_the_thinking(folder, hermes, constraint):
    options = {"split_reasoning": True, **constraint}
    reply = hermes.say("<think>Not\n{this}</think>\n\n42", **options)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Not\n{this}", "42", "stop")
    assert hermes.can_say("42", **options)
    assert not hermes.can_say("<think>a\n</think>x", **options)
    opened = Actor(folder, JSON_TEMPLATES["hermes"] + "<think>\n\n")
    assert opened.say("So.</think>42", **options).text == "42"
    assert not opened.can_say("42", **options)
    closed = Actor(folder, JSON_TEMPLATES["hermes"] + "<think>\n\n</think>\n\n\n")
    assert not closed.can_say("<think>a\n</think>42", **options)


def test_thinking(folder, hermes):
    def parts(actor, text, **options):
        reply = actor.say(text, **{"split_reasoning": True} | options)
        return reply.reasoning, reply.text

    assert parts(hermes, "<think>a</think>b", split_reasoning=None, skip_special_tokens=False)[1] == "<think>a</think>b"
    assert parts(hermes, "<think>\ncut off ") == ("cut off", "")
    assert parts(hermes, " b <think>a</think>") == ("", " b <think>a</think>")
    assert parts(hermes, "b", prompt=[{"role": "user", "content": "<think>"}]) == ("", "b")
    assert parts(hermes, "b</think>c", prompt="Q<think>a") == ("b", "c")
    assert parts(Actor(folder, PLAIN + "<think>\n\n"), "a</think>\n\n b") == ("a", " b")
    assert parts(Actor(folder, PLAIN + "{# [THINK] #}"), "[THINK]a[/THINK]b") == ("a", "b")


def test_stop_strings_count_in_the_answer_only(hermes):
    reply = hermes.say(f"<think>what</think>wh{spell('hermes', ONE)}at, what else", tools=TOOLS, stop="what")
    assert (reply.reasoning, reply.text, calls_of(reply), reply.stopped_by) == ("what", "what, ", ONE, "what")


def history(arguments, id="abcDEF123", content=None):
    call = {"id": id, "type": "function", "function": {"name": "weigh", "arguments": arguments}}
    asking = {"role": "assistant", "content": content, "tool_calls": [call]}
    return [*ASK, asking, {"role": "tool", "tool_call_id": id, "content": "3.5"}]


def test_prompts_are_those_of_transformers(folder, actor, convention):
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        history(WOOL if convention == "args" else json.loads(WOOL), content=""),
        tools=[WEIGH],
        chat_template=JSON_TEMPLATES[convention],
        tokenize=False,
    )
    assert shown(actor.model, history(WOOL), tools=[WEIGH]) == expected
    assert shown(actor.model, history(json.loads(WOOL)), tools=[WEIGH["function"]]) == expected
    assert ("call_from_elsewhere" in shown(actor.model, history(WOOL, "call_from_elsewhere"))) == (
        NINE not in JSON_TEMPLATES[convention]
    )


def test_a_template_that_ignores_tools(folder):
    actor = Actor(folder, PLAIN)
    said = spell("hermes", ONE)
    assert calls_of(actor.say(said, tools=TOOLS)) == ONE
    system = [{"role": "developer", "content": "Be brief."}]
    first, second = (shown(actor.model, system + messages, tools=TOOLS) for messages in (ASK, history(WOOL) + ASK))
    assert first.startswith("<system>Be brief.\n\n")
    assert json.dumps(WEIGH["function"]) in first
    turns = f"<assistant>{said}</s><user><tool_response>\n3.5\n</tool_response>\nHi</s>"
    assert second == first.replace("<go>", turns + "<go>")
    without_system = Actor(folder, "{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN)
    assert re.fullmatch("<user>You can.*weigh.*\n\nHi</s><go>", shown(without_system.model, ASK, tools=TOOLS), re.S)


def test_tool_choice_none(hermes):
    reply = hermes.say(spell("hermes", ONE), tools=TOOLS, tool_choice="none")
    assert (reply.tool_calls, reply.usage.prompt_tokens) == ([], len(hermes.model.encode(ASK)))


def test_a_template_may_know_the_developer_role(folder):
    model = Actor(folder, "{% set known = ['developer'] %}" + PLAIN).model
    assert shown(model, [{"role": "developer", "content": "a"}]) == "<developer>a</s><go>"


@pytest.mark.parametrize("in_files", [False, True])
def test_the_tool_use_template(copy_of, in_files):
    folder, named = copy_of("gpt2"), {"default": PLAIN, "tool_use": JSON_TEMPLATES["hermes"]}
    if in_files:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
        (folder / "chat_template.jinja").write_text(PLAIN)
    else:
        listed = [{"name": name, "template": text} for name, text in named.items()]
        toys.edit_json(folder / "tokenizer_config.json", chat_template=listed)
    ours, theirs = tokenloom.load_tokenizer(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for tools in (None, [WEIGH]):
        assert shown(ours, ASK, tools=tools) == theirs.apply_chat_template(ASK, tools=tools, tokenize=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": WEIGH}, "a list of at most"),
        ({"tools": [{"type": "web_search"}]}, "must be 'function'"),
        ({"tools": [{"name": 'a"b'}]}, "letters, digits"),
        ({"tools": [WEIGH, WEIGH]}, "Two tools are named"),
        ({"tools": [{"name": "a", "input_schema": {}}]}, "goes in 'parameters'"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "of type 'object'"),
        ({"tools": [{"name": "a", "strict": True, "parameters": {"$ref": "#/no"}}]}, "parameters of a cannot be used"),
        ({"tools": [], "tool_choice": "required"}, "no tools"),
        ({"tool_choice": "weigh"}, "'auto', 'none'"),
        ({"tool_choice": {"name": "other"}}, "'weigh' or 'wait'"),
        ({"regex": "a"}, "could not be told"),
        ({"template_args": {"tools": []}}, "both"),
        ({"prompt": "Hi"}, "list of messages"),
        ({"prompt": history(3)}, "arguments of call 0 of message 1"),
        ({"prompt": [{"role": "assistant", "tool_calls": "a"}]}, "must be a list"),
    ],
)
def test_bad_requests(hermes, options, message):
    with pytest.raises(ArgumentError, match=message):
        hermes.say("", **{"tools": TOOLS} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tools": [{"name": 3}]}, "name of TOOLS[0]"), ({"tools": TOOLS, "tool_choice": {}}, "name of TOOL_CHOICE")],
)
def test_errors_mark_the_option_for_a_command_to_spell(hermes, options, message):
    with pytest.raises(ArgumentError) as caught:
        hermes.say("", **options)
    assert message in caught.value.spelled(lambda name, value: name.upper())


_OBJECT, _THOUGHT = '{"name": "NAME", "arguments": JSON}', "{{ m.reasoning_content }}"
_XML = (
    "<tool_call>\n<function=NAME>\n{% for k, v in c.function.arguments | items %}<parameter={{ k }}>\n{{ '' + v }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_TWO_IN_XML = (
    '<tool_call>\n<function=weigh>\n<parameter=what>\nwö"ol} \\\n</parameter>\n</function>\n</tool_call>\n'
    "<tool_call>\n<function=wait>\n</function>\n</tool_call>"
)
ODD_TEMPLATES = {  # with how their models write two calls
    "all calls in one tag": (f"<tool_call>{each_call(_OBJECT)}</tool_call>", spell("hermes", TWO)),
    "a turn for each call": (each_call(f"<tool_call>{_OBJECT}</tool_call></s><assistant>"), spell("hermes", TWO)),
    "a list for each call": (each_call(f"[TOOL_CALLS][{_OBJECT}]"), spell("list", TWO)),
    "unmarked thinking": (_THOUGHT + each_call("[TOOL_CALLS]NAME[ARGS]JSON"), spell("args", TWO)),
    "only strings": (each_call(_XML), _TWO_IN_XML),
}


@pytest.mark.parametrize("folder", ["special"], indirect=True)
@pytest.mark.parametrize("name", ODD_TEMPLATES)
def test_a_common_convention_is_known_in_an_odd_template(folder, name):
    calls, said = ODD_TEMPLATES[name]
    actor = Actor(folder, with_calls(calls))
    for choice in ("auto", "required"):
        reply = actor.say(said, tools=TOOLS, tool_choice=choice)
        assert (reply.text, calls_of(reply)) == ("", TWO)


@pytest.mark.parametrize("folder", ["special"], indirect=True)
def test_what_a_template_asks_for_outweighs_a_phrase_of_lfm2s(folder):
    asking = 'List of tools: {{ tools | tojson }} Write <tool_call>{"name": "f", "arguments": {} }</tool_call>'
    assert calls_of(Actor(folder, asking + PLAIN).say(spell("hermes", TWO), tools=TOOLS)) == TWO


def test_what_a_model_cannot_do_is_refused(folder):
    with pytest.raises(ArgumentError, match="in a way that tools cannot read"):
        Actor(folder, with_calls(each_call("NAME wants JSON"))).say("", tools=TOOLS)
    with pytest.raises(ArgumentError, match="could not be told from an answer in this model"):
        Actor(folder, JSON_TEMPLATES["llama"]).say("", tools=TOOLS, json_schema={})


def test_smol_makes_a_required_call(smol):
    city = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
    options = {"tools": [{"name": "get_weather", "parameters": city}], "temperature": 0, "max_tokens": 60, "seed": 0}
    ask = [{"role": "user", "content": "What is the weather in Paris?"}]
    (reply,) = smol.generate_many([ask], tool_choice="required", parallel_tool_calls=False, **options)
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason, call.name) == ("", "tool_calls", "get_weather")
    jsonschema.validate(json.loads(call.arguments), city)
    assert "Paris" in call.arguments


def test_a_message_of_thinking_alone_is_continued_inside_it(hermes):
    chat = [*ASK, {"role": "assistant", "content": "", "reasoning_content": "Half"}]
    reply = hermes.say(" a thought</think>Done", prompt=chat, split_reasoning=True)
    assert (reply.reasoning, reply.text) == (" a thought", "Done")
