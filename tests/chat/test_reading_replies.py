"""What comes back is what the model meant, in every convention. The replies are scripted."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest
from support.actors import ASK, Actor, parsed, write_model
from support.chat_templates import source_of
from support.tool_templates import ENDS, JSON_TEMPLATES, LEARNT, LEARNT_MARKERS, MARKERS, OWN, PLAIN, SCHEMA

import tokenloom
from tokenloom import ArgumentError
from tokenloom.model import pipeline_of
from tokenloom.pipeline.reply_plan import plan_reply

EVERY_MARKER = [*MARKERS, *LEARNT_MARKERS, "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
TOOLS = [{"name": "cut", "parameters": SCHEMA}, {"name": "wait"}]
STRICT = [TOOLS[0] | {"strict": True}, TOOLS[1]]
GOOD = {"code": "xy", "count": 7}
NEXT = "<|end|><|start|>assistant"


def in_tags(call, argument):
    def fields(key, value):
        is_string = isinstance(value, str)
        return argument.format(key, value if is_string else json.dumps(value), json.dumps(is_string))

    return lambda name, arguments: call % (name, "".join(fields(*item) for item in arguments.items()))


in_xml = in_tags("\n<function=%s>\n%s</function>\n</tool_call>", "<parameter={}>\n{}\n</parameter>\n")


def in_python(name, arguments):
    listed = (f"{key}={json.dumps(value) if value is True else repr(value)}" for key, value in arguments.items())
    return f"[{name}({', '.join(listed)})]<|done|>"


def in_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(in_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def in_json(form):
    return lambda name, arguments: form % (name, json.dumps(arguments))


FORMS = {  # the opening marker, and the rest of a call
    "hermes": ("<tool_call>", in_json('\n{"name": "%s", "arguments": %s}\n</tool_call>')),
    "llama": ("<|python_tag|>", in_json('{"name": "%s", "parameters": %s}')),
    "list": ("[TOOL_CALLS]", in_json('[{"name": "%s", "arguments": %s, "id": "abcDEF123"}]')),
    "args": ("[TOOL_CALLS]", in_json("%s[ARGS]%s")),
    "ids": ("[TOOL_CALLS]", in_json("%s[CALL_ID]abcDEF123[ARGS]%s")),
    "qwen": ("<tool_call>", in_xml),
    "gemma": ("<|tool_call>", lambda name, arguments: f"call:{name}{in_gemma(arguments)}<tool_call|>"),
    "oss": ("<|channel|>", in_json("commentary to=functions.%s <|constrain|>json<|message|>%s")),
    "python": ("<|calls|>", in_python),
    "pairs": ("<tool_call>", in_tags("%s%s</tool_call>", "<k>{}</k><v>{}</v>")),
    "indexed": ("<|calls|>", in_json("<|one|>functions.%s:0<|is|>%s<|on|><|done|>")),
    "typed": (
        "<:M:calls>",
        in_tags('\n<:M:call name="%s">\n%s</:M:call>\n</:M:calls>', '<:M:p name="{0}" string="{2}">{1}</:M:p>\n'),
    ),
}
ONLY_WITH_FULL = ("pairs", "indexed", "typed")
THINKING = {"gemma": ("<|channel>thought\n", "<channel|>"), "oss": ("<|channel|>analysis<|message|>", NEXT)}


@pytest.fixture(scope="module", params=["ordinary", "special"])
def folder(request, tmp_path_factory):
    special = [*ENDS, "<|im_start|>", *EVERY_MARKER * (request.param == "special")]
    return write_model(tmp_path_factory.mktemp(request.param), dict.fromkeys(special, True))


class Writer(Actor):
    """Knows how its convention writes calls, thinking and answers."""

    def __init__(self, folder, family):
        super().__init__(folder, (JSON_TEMPLATES | OWN | LEARNT)[family].replace("assistant<think>\n", "assistant"))
        self.family, (self.marker, self._spell) = family, FORMS[family]
        self.think, self.thought = THINKING.get(family, ("<think>\n", "\n</think>\n\n"))
        self.answer, self.answered = ("<|channel|>final<|message|>", NEXT) if family == "oss" else ("", "")

    def bare(self, arguments=GOOD, name="cut"):
        return self._spell(name, arguments).lstrip()

    def call(self, arguments=GOOD, name="cut"):
        return self.marker + self._spell(name, arguments)

    def read(self, text, **options):
        """The thinking, the text and the calls, which do not depend on how the reply is split into tokens."""
        replies = [self.say(text, cuts, **{"tools": TOOLS} | options) for cuts in (None, random.Random(text))]
        first, second = ((reply.reasoning, reply.text, parsed(reply)) for reply in replies)
        assert replies[0].finish_reason == ("tool_calls" if first[2] else "stop")
        assert first == second
        return first


@pytest.fixture(scope="module", params=FORMS)
def writer(request, folder):
    if request.param in ONLY_WITH_FULL and not request.config.getoption("full"):
        pytest.skip("needs --full")
    return Writer(folder, request.param)


CUT = [("cut", GOOD)]


def test_a_whole_call_needs_no_opening_marker(writer):
    bare, lead = writer.bare(), writer.answer + "Let me see.\n\n"
    assert writer.read(bare) == ("", "", CUT)
    assert writer.read(f"{lead}{bare}\n")[::2] == ("", CUT)
    assert writer.read(lead + bare) == ("", "Let me see.", CUT)
    assert writer.read(f"{writer.think}Hm.{writer.thought}{bare}") == ("Hm.", "", CUT)
    if writer.family != "oss":
        assert writer.read(f"{lead}{bare}\n{writer.bare({}, 'wait')}") == ("", "Let me see.", [*CUT, ("wait", {})])
        assert writer.read(f"{lead}{bare}\n{writer.call({}, 'wait')}") == ("", "Let me see.", [*CUT, ("wait", {})])


def test_text_that_only_resembles_a_call_stays_text(writer):
    bare = re.sub(r"\n?(</tool_call>|<tool_call\|>|<\|done\|>|</:M:calls>)\Z", "", writer.bare())
    texts = [f"Write `{bare}` to cut.", f"Like so:\n```\n{bare}\n```", f"So:\n{writer.bare(name='rip')}"]
    texts += [f"Like so:\n~~~\n{bare}\n~~~", f"Like so: ```xml\n{bare}\n```"]
    for text in (*texts, f"So:\n{bare[: bare.index('7')]}", 'He is\n{"name": "wait"}', "I recall: a <"):
        assert writer.read(writer.answer + text) == ("", text, [])


def test_a_whole_call_may_end_unclosed_thinking(writer):
    for call in (writer.call(), writer.bare()):
        assert writer.read(f"{writer.think}Hm.\n{call}")[1:] == ("", CUT)
        assert writer.read(f"{writer.think}Hm.\n{call}\n")[0].rstrip() == "Hm."
    if writer.family != "oss":
        two = f"{writer.call()}\n{writer.call({}, 'wait')}"
        assert writer.read(f"{writer.think}Hm.\n{two}") == ("Hm.", "", [*CUT, ("wait", {})])


def test_a_mention_in_thinking_stays_thinking(writer):
    call = writer.bare() if writer.family == "oss" else writer.call()
    half, closing = call[: call.index("xy") + 1], writer.answer if writer.family == "oss" else ""
    for thought in (f"Maybe\n{call}\nor not.", f"Maybe\n{half} or not.", f"Maybe\n{call}"):
        assert writer.read(f"{writer.think}{thought}{writer.thought}{closing}No.") == (thought, "No.", [])
        assert writer.read(f"{writer.think}{thought}{writer.thought}{writer.call()}") == (thought, "", CUT)
    for thought in (f"Maybe\n{call}\nor not.", f"Maybe\n{half}"):
        assert writer.read(writer.think + thought) == (thought, "", [])
    assert writer.read(f"{writer.think}Maybe\n{half} no:\n{writer.call()}")[2] == CUT
    whole = f"{writer.think}Maybe\n{call}"
    cut_off = writer.say(whole + " or", tools=TOOLS, max_tokens=len(writer.say(whole, tools=TOOLS).token_ids) - 1)
    assert (cut_off.reasoning, cut_off.tool_calls) == (f"Maybe\n{call}", [])


BUT_OSS = pytest.mark.parametrize("writer", [family for family in FORMS if family != "oss"], indirect=True)


@BUT_OSS  # its grammar knows only messages with whole headers
def test_such_calls_keep_the_requests_promises(writer):
    if writer.family == "typed":
        pytest.skip("every tag holds a token of the opening marker, so the grammar writes that marker")

    def calls(text, **options):
        return parsed(writer.say(text, **{"tools": STRICT} | options))

    for lead in ("So.\n", writer.think + "So.\n"):
        assert calls(lead + writer.bare()) == CUT
        assert calls(lead + writer.bare(GOOD | {"count": 100})) == []
        assert calls(f"{lead}{writer.bare()}\n{writer.bare({}, 'wait')}", parallel_tool_calls=False) == CUT
    assert calls(f"{writer.think}So.\n{writer.call()}") == CUT
    assert calls(f"{writer.think}So.\n{writer.call({'code': 'a'})}") == []


def test_an_unmarked_call_may_not_repeat_a_strict_sets_items(folder):
    qwen, tags = Writer(folder, "qwen"), {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    tools = [{"name": "cut", "strict": True, "parameters": {"type": "object", "properties": {"tags": tags}}}]
    assert [len(qwen.say(qwen.bare({"tags": [*each]}), tools=tools).tool_calls) for each in ("ab", "aa")] == [1, 0]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"code": 7, "count": "7", "fine": "True"}, {"code": "7", "count": 7, "fine": True}),
        ({"code": True, "count": 7.0, "fine": "FALSE"}, {"code": "true", "count": 7, "fine": False}),
        ({"code": "007", "count": " +07 ", "fine": 1}, {"code": "007", "count": 7, "fine": True}),
        ({"count": '"7"', "note": 1.5}, {"count": 7, "note": "1.5"}),
        ({"size": {"h": "-.5", "w": "2"}}, {"size": {"h": -0.5, "w": 2}}),
        ({"size": '{"w": 2}', "tags": '["a"]'}, {"size": {"w": 2}, "tags": ["a"]}),
        ({"size": "{'w': '2'}", "tags": "['a', 'it\\'s \"b\"']"}, {"size": {"w": 2}, "tags": ["a", 'it\'s "b"']}),
        ({"count": "seven", "fine": "maybe", "size": "{w"}, {"count": "seven", "fine": "maybe", "size": "{w"}),
        ({"count": 7.5, "note": None, "other": [1, "2"]}, {"count": 7.5, "note": None, "other": [1, "2"]}),
    ],
)
def test_values_get_the_schemas_types(writer, written, meant):
    ((_, arguments),) = writer.read(writer.call(written))[2]
    assert json.dumps(arguments) == json.dumps(meant)


def test_nearly_json(folder):
    hermes = Writer(folder, "hermes")
    written = """{'code': 'a\nb', "fine": True, "note": None, "count": 007 }"""
    meant = {"code": "a\nb", "fine": True, "note": None, "count": 7}
    assert hermes.read(hermes.call().replace(json.dumps(GOOD), written)) == ("", "", [("cut", meant)])
    assert hermes.read(hermes.call({"code": {"a": [1]}}))[2] == [("cut", {"code": '{"a": [1]}'})]
    assert hermes.read('<tool_call>{"arguments": {"count": "7"}, "name": "cut"}</tool_call>')[2] == [
        ("cut", {"count": 7})
    ]
    assert hermes.read(hermes.call().replace("}}", "}}}") + "</tool_call>") == ("", "", CUT)


def test_required_calls_take_arguments_in_any_order(writer):
    every, rng = {"fine": True, "note": "n", "size": {"w": 2, "h": 1}, "tags": ["a"]}, random.Random(0)
    for count in (0, 2, 4):
        items = [*GOOD.items(), *rng.sample(list(every.items()), count)]
        arguments = dict(rng.sample(items, len(items)) if count else reversed(items))
        assert parsed(writer.say(writer.call(arguments), tools=TOOLS, tool_choice="required")) == [("cut", arguments)]
    twice = writer.call({"fine": True, **GOOD, "FINE": True}).replace("FINE", "fine")
    for text in (twice, writer.call({"fine": True, "count": 7})):
        assert not writer.can_say(text, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize("writer", LEARNT, indirect=True)
def test_a_random_model_is_held_to_a_learnt_convention(folder, writer):
    options = {"tools": TOOLS, "tool_choice": {"name": "cut"}, "split_reasoning": False, "max_tokens": 600}
    with tokenloom.load(folder, chat_template=LEARNT[writer.family], threads=1) as model:
        replies = model.generate_many([ASK] * 6, temperature=1, seed=0, **options)
    for reply in replies:
        ((_, arguments),) = parsed(reply)
        jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("writer", LEARNT, indirect=True)
def test_a_learnt_convention_takes_sets_patterns_and_other_keys(writer):
    properties = {"x": {"type": "array", "uniqueItems": True}, "y": {"type": "string", "pattern": "^a*$"}}
    tools = [{"name": "cut", "parameters": {"properties": properties, "additionalProperties": {"type": "integer"}}}]

    def allowed(arguments):
        text = writer.call(arguments).replace("'", '"')
        return writer.can_say(text, tools=tools, tool_choice="required")

    good = [{"x": ["a, b", "a,b"], "y": "aa"}, {"y": ""}, {"some-key": 1}, {}]
    assert [*filter(allowed, [*good, {"x": ["a", "a"]}, {"y": "ab"}, {"z": "a"}])] == good


def test_a_tool_with_very_many_arguments(folder):
    qwen, properties = Writer(folder, "qwen"), {f"k{i}": {"type": "integer"} for i in range(70)}
    tools = [{"name": "cut", "parameters": {"type": "object", "properties": properties, "required": ["k66"]}}]
    arguments = {"k69": 1, "k3": 2, "k66": 3, "k1": 4}
    assert parsed(qwen.say(qwen.call(arguments), tools=tools, tool_choice="required")) == [("cut", arguments)]
    assert not qwen.can_say(qwen.call({"k69": 1}), tools=tools, tool_choice="required")


@pytest.mark.parametrize("family", ["hermes", "llama", "list"])
def test_a_json_call_may_have_any_layout(folder, family):
    writer, call = Writer(folder, family), {"name": "cut", "parameters" if family == "llama" else "arguments": GOOD}
    for layout in ({"indent": 2}, {"separators": (",", ":")}):
        text = json.dumps([call] if family == "list" else call, **layout) + "</tool_call>" * (family == "hermes")
        for options in ({"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT}):
            assert parsed(writer.say(writer.marker * (family != "llama") + text, **options)) == CUT


def test_no_marker_leaks_wherever_a_limit_cuts(writer):
    """The reader alone is cut after every token, and a whole generation after every tenth."""
    second = "" if writer.family == "oss" else "\n" + writer.call({}, "wait")
    whole = f"{writer.think}Hm.{writer.thought}{writer.answer}So.{writer.answered}{writer.call()}{second}"
    if writer.family == "list":
        whole = whole.replace("]\n[TOOL_CALLS][", ", ")
    full = writer.say(whole, tools=TOOLS)
    pipeline, prompt = pipeline_of(writer.model), writer.model.encode(ASK, tools=TOOLS)
    options = pipeline.options.resolve({"tools": TOOLS, "seed": 1})
    for limit in range(1, len(full.token_ids)):
        reader = plan_reply(pipeline.codec, options, True, prompt)[0](options.seed)
        text, _ = reader.feed(b"".join(pipeline.codec.bytes[id] for id in full.token_ids[:limit]))
        reply = reader.add_to_completion(replace(full, text=text + reader.flush(cut=True)))
        if limit % 10 == 0:
            said = writer.say(whole, tools=TOOLS, max_tokens=limit)
            assert (said.finish_reason, said.cut_by) == ("length", "max_tokens")
            assert (said.reasoning, said.text, said.tool_calls) == (reply.reasoning, reply.text, reply.tool_calls)
        assert "Hm.".startswith(reply.reasoning), limit
        assert "So.".startswith(reply.text), limit
        assert not any("<" in call.arguments for call in reply.tool_calls), limit


def test_no_marker_leaks_when_the_model_ends_inside_a_call(writer):
    call = writer.call()
    for end in range(call.index("xy"), len(call)):
        reply = writer.say(call[:end], tools=TOOLS, skip_special_tokens=False)
        assert (reply.text, [each.name for each in reply.tool_calls], reply.cut_by) == ("", ["cut"], None), call[:end]
        assert "<" not in reply.tool_calls[0].arguments


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_an_unmarked_call_that_a_limit_cuts_is_a_call(folder, family):
    writer = Writer(folder, family)
    count = len(writer.say(writer.bare(), tools=TOOLS).token_ids)
    for limit in range(5, count):
        reply = writer.say(writer.bare(), tools=TOOLS, max_tokens=limit)
        assert (reply.text, reply.finish_reason) == ("", "length"), limit
    assert parsed(reply) == CUT


@pytest.mark.parametrize("options", [{}, {"skip_special_tokens": False}, {"tools": TOOLS}, {"split_reasoning": True}])
def test_stop_strings_that_hold_special_tokens(folder, options):
    actor = Actor(folder, JSON_TEMPLATES["hermes"])
    for stop, said, text in [
        ("<|im_start|>user", "Done<|im_start|>user and on", "Done"),
        ("\n<|im_start|>", "Done\n<|im_start|>user", "Done"),
        ("e<|im_end|>\n<|im_start|>u", "Done<|im_end|>\n<|im_start|>user", "Don"),
        ("<|im_start|>", "é<|im_start|>", "é"),
    ]:
        reply = actor.say(said, stop=["never", stop], **options)
        assert (reply.text, reply.stopped_by) == (text, stop)
        assert actor.model.decode(reply.token_ids).startswith(text + stop)
        assert stop not in actor.model.decode(reply.token_ids[:-1])
    reply = actor.say("a<|im_start|>us and user", stop="<|im_start|>user", **options)
    assert (reply.text.replace("<|im_start|>", ""), reply.stopped_by) == ("aus and user", 2)


def test_hidden_tokens_and_stop_strings(folder):
    actor = Actor(folder, JSON_TEMPLATES["hermes"])
    assert actor.say("a<|im_start|>b c", stop=["start", "|"]).text == "ab c"
    assert actor.say("xa<|im_start|>b c", stop="ab").text == "x"
    assert actor.say("a<|im_start|>b", stop="<|im_").text == "a"
    reply = actor.say("<think>Hm<|im_start|>user: Hi", stop="<|im_start|>user", split_reasoning=True)
    assert (reply.reasoning, reply.text, reply.stopped_by) == ("Hm", "", "<|im_start|>user")
    oss = Actor(folder, OWN["oss"])
    assert oss.say(f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>final<|message|>Hi", stop="<|end|>").text == "Hi"


def begun(content):
    return {"prompt": [*ASK, {"role": "assistant", "content": content}]}


def test_a_continued_answer(writer):
    for options in ({"split_reasoning": True}, {"tools": TOOLS}, {"tools": STRICT}, {"regex": " Rome\\."}):
        reply = writer.say(" Rome.", **begun("The capital is"), **options)
        assert (reply.reasoning, reply.text, reply.finish_reason) == ("", " Rome.", "stop"), options
    for options in ({"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
        reply = writer.say(writer.answered + writer.call(), **begun("Let me see."), **options)
        assert (reply.text, parsed(reply)) == ("", CUT), options
    if writer.family != "oss":
        assert not writer.can_say(f"{writer.think}a{writer.thought}4", **begun("So"), split_reasoning=True, regex="4")


def test_a_constraint_goes_on_from_a_continued_answer(writer):
    schema = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
    with_tools = [] if writer.family == "llama" else [{"tools": TOOLS}]
    for more in ({}, {"split_reasoning": True}, *with_tools):
        options = {"json_schema": schema, **more}
        assert writer.say(' "Rome"}', **begun('{"city":'), **options).text == ' "Rome"}'
        assert not writer.can_say('{"city": "Rome"}', **begun('{"city":'), **options)
        assert writer.say(' {"city": "Rome"}', **begun("Here it is:"), **options).text == ' {"city": "Rome"}'


@pytest.mark.parametrize("opened_by", ["the message", "the template"])
def test_continued_thinking(folder, opened_by):
    opening = "{{ '<think>\\n' if m.role == 'assistant' }}" * (opened_by == "the template")
    actor = Actor(folder, PLAIN.replace("{{ m.content }}", opening + "{{ m.content }}") + "{# </think> #}")
    start = begun("<think>\nFirst," if opened_by == "the message" else "First,")
    for options in ({}, {"regex": "4"}, {"tools": STRICT}):
        reply = actor.say(" add.\n</think>\n\n4", **start, split_reasoning=True, **options)
        assert (reply.reasoning, reply.text) == (" add.", "4")
    mention = [{"role": "user", "content": "What is <think>?"}, {"role": "assistant", "content": "It is"}]
    plain = Actor(folder, PLAIN.replace("</s>", "\n"))
    assert plain.say(" a tag.", prompt=mention, split_reasoning=True).text == " a tag."


@BUT_OSS  # its messages' content is the final channel
def test_a_message_that_ends_inside_a_call(writer):
    call = writer.call()
    for at in (len(writer.marker), call.index("xy") + 1):
        assert writer.read(call[at:], **begun("So.\n" + call[:at])) == ("", "", CUT)
    with pytest.raises(ArgumentError, match="ends inside a call"):
        writer.say("", **begun(writer.marker), tools=STRICT)


@pytest.mark.parametrize(
    "name",
    [
        *("Qwen3.5-4B", "Qwen-Qwen3-0.6B", "google-gemma-4-31B-it", "openai-gpt-oss-120b"),
        *("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "mistralai-Ministral-3-14B-Reasoning-2512"),
    ],
)
def test_continued_messages_with_real_templates(folder, name):
    actor, options = Actor(folder, source_of(name)), {"split_reasoning": True}
    for more in ({}, {"regex": " Rome"}, {"template_args": {"enable_thinking": True}}):
        reply = actor.say(" Rome", **begun("The capital is"), **options, **more)
        assert (reply.reasoning, reply.text) == ("", " Rome")
    if "Qwen" in name:
        reply = actor.say(" add.\n</think>\n\n4", **begun("<think>\nFirst,"), **options, regex="4")
        assert (reply.reasoning, reply.text) == (" add.", "4")


@pytest.mark.parametrize("name", ["Qwen3-Coder", "Qwen3.5-4B"])
def test_stray_calls_with_real_templates(folder, name):
    actor, call = Actor(folder, source_of(name)), in_xml("cut", {"count": '"7"', "code": "xy"})
    reply = actor.say("Hm.\n" + "<tool_call>" * (name != "Qwen3-Coder") + call, tools=TOOLS)
    assert (reply.reasoning + reply.text, parsed(reply), reply.finish_reason) == ("Hm.", CUT, "tool_calls")


def test_smol_continues_its_own_message(smol):
    def reply(question, start, **options):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": start}]
        return smol.generate(messages, temperature=0, max_tokens=30, **options).text

    assert reply("What is the capital of Italy?", "The capital of Italy is", split_reasoning=True).startswith(" Rome")
    city = {"properties": {"capital": {"type": "string"}}, "required": ["capital"], "additionalProperties": False}
    rest = reply("What is the capital of Italy?", '{"capital": "', json_schema=city)
    assert json.loads('{"capital": "' + rest) == {"capital": "Rome"}
