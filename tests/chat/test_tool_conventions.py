"""The calls and thinking of Qwen3.5, Gemma 4 and gpt-oss. LLAMA_CPP may name llama.cpp's source, for real templates."""

import json
import os
import random
from pathlib import Path

import jsonschema
import pytest
import tokenizers
import transformers
from support import toys
from test_tools import ASK, Actor, calls_of, shown

import tokenloom
from tokenloom import ArgumentError

MARKERS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>"),
    *("<channel|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
]
ENDS = ["<|call|>", "<|return|>", "<|tool_response>", "<|im_end|>", "<turn|>"]
SIZE = {"type": "object", "properties": {"h": {"type": "number"}, "w": {"type": "integer"}}, "required": ["w"]}
PROPERTIES = {
    "code": {"type": "string", "minLength": 1, "maxLength": 12},
    "count": {"type": "integer", "minimum": 1, "maximum": 99},
    "fine": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string", "maxLength": 30}, {"type": "null"}]},
    "size": {"$ref": "#/$defs/Size"},
    "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["code", "count"],
    "$defs": {"Size": SIZE | {"additionalProperties": False}},
}
TOOLS = [{"name": "cut", "description": "Cuts", "parameters": SCHEMA}, {"name": "wait"}]
INLINED = TOOLS[0] | {  # as templates are shown it
    "parameters": {
        "type": "object",
        "properties": PROPERTIES | {"size": SCHEMA["$defs"]["Size"]},
        "required": ["code", "count"],
    }
}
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


def template(assistant, ending="", macros=""):
    return (
        macros + "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.role == 'assistant' %}" + assistant + "{% else %}:{{ m.content }}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant" + ending + "{% endif %}"
    )


EACH = "{% for f in m.tool_calls | default([]) | map(attribute='function') %}"
OWN = {
    "qwen": template(
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}" + EACH + "{{ '\n' if not loop.first }}"
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
        "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
        "<|im_end|>",
        "<think>\n",
    ),
    "gemma": template(
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}{{ m.content }}"
        + EACH
        + "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>{% endfor %}<|tool_response>",
        macros='{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
        "{% for k in v | sort %}{{ ',' if not loop.first }}{{ k }}:{{ show(v[k]) }}{% endfor %}}"
        "{% elif v is sequence %}"
        "[{% for x in v %}{{ ',' if not loop.first }}{{ show(x) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}"
        "{% endmacro %}",
    ),
    "oss": template(
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
        + EACH
        + " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}<|return|>{% endfor %}"
    ),
}
REAL = {"qwen": "Qwen3.5-4B", "gemma": "google-gemma-4-31B-it", "oss": "openai-gpt-oss-120b"}
THINK = {"template_args": {"enable_thinking": True}}


def real_template(name):
    if not (source := os.environ.get("LLAMA_CPP")):
        pytest.skip("LLAMA_CPP does not name llama.cpp's source")
    return (Path(source) / "models/templates" / f"{name}.jinja").read_text()


@pytest.fixture(scope="module", params=["ordinary", "special"])
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=toys.VOCAB_SIZE + 20, max_position_embeddings=4096, **sizes)
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    toys.write_tokenizer(path, sentencepiece_style=False)
    first = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json")).get_vocab_size()
    special = ENDS + MARKERS * (request.param == "special")
    added = {first + i: {"content": marker, "special": True} for i, marker in enumerate(special)}
    toys.edit_json(path / "tokenizer_config.json", added_tokens_decoder=added)
    return path


class Speaker(Actor):
    """Says what its template writes, as transformers renders it."""

    def __init__(self, folder, family, text):
        super().__init__(folder, text)
        self.family, self._text = family, text
        self._theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def render(self, messages, prompt=False):
        tools = [{"type": "function", "function": INLINED}]
        options = {"chat_template": self._text, "tokenize": False, "add_generation_prompt": prompt}
        return self._theirs.apply_chat_template(messages, tools=tools, enable_thinking=True, **options)

    def written(self, *calls, content=""):
        """The reply, without the token that ends it."""
        whole, before = self.render([*ASK, turn(*calls, content=content)]), self.render(ASK, prompt=True)
        assert whole.startswith(before)
        reply = whole.removeprefix(before)
        return reply[: min(reply.index(end) for end in ENDS if end in reply)]


def turn(*calls, content=""):
    listed = [
        {"id": f"id{i}", "type": "function", "function": {"name": n, "arguments": a}} for i, (n, a) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": content, "reasoning_content": "Hm, so.", "thinking": "Hm, so."}
    return message | ({"tool_calls": listed} if calls else {})


def parsed(reply):
    return [(name, json.loads(arguments)) for name, arguments in calls_of(reply)]


@pytest.fixture(params=[*OWN, *(f"real {family}" for family in REAL)])
def speaker(request, folder):
    family = request.param.removeprefix("real ")
    return Speaker(folder, family, OWN[family] if family == request.param else real_template(REAL[family]))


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
    actor, said = Actor(folder, real_template(name)), '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
    reply = actor.say(f"<think>\nHm.\n</think>\n{said}", tools=TOOLS)
    assert (reply.reasoning, calls_of(reply)) == ("Hm.", [("wait", "{}")])
    prompt = shown(actor.model, [*ASK, turn(("wait", {})), {"role": "tool", "content": "3.5"}], tools=TOOLS)
    assert all(part in prompt for part in (json.dumps(INLINED), said, "<tool_response>\n3.5"))
