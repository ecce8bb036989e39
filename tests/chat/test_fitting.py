"""What a conversation becomes for a template that would refuse it, or drop part of it."""

import json

import pydantic
import pytest
from support.chat_templates import OWN, PUBLISHED, source_of, tokenizer_with

from tokenloom import ArgumentError

GO = "<|turn|>assistant\n"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*arguments, content=""):
    listed = [{"id": f"id{i}", "function": {"name": "weigh", "arguments": each}} for i, each in enumerate(arguments)]
    return said("assistant", content, tool_calls=listed)


def result(index, content):
    return said("tool", content, tool_call_id=f"id{index}")


def turn(role, content):
    return f"<|turn|>{role}\n{content}<|done|>"


def written(arguments):
    return f'<tool_call>\n{{"name": "weigh", "arguments": {arguments}}}\n</tool_call>'


def answered(content):
    return turn("user", f'<tool_response>"{content}"</tool_response>')


@pytest.fixture
def prompt(toy):
    def shown(name, messages, **options):
        tokenizer = tokenizer_with(toy("gpt2"), name if "{" in name else source_of(name))
        return tokenizer.decode(tokenizer.encode(messages, **options))

    return shown


S, D, U, A = (said(role, role[0].upper()) for role in ("system", "developer", "user", "assistant"))


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("takes-anything", [S, D, U, U], turn("system", "S") + turn("system", "D") + turn("user", "U") * 2),
        ("first-system-only", [S, D, U, U], turn("system", "S\n\nD") + turn("user", "U") * 2),
        ("first-system-only", [U, A, S], turn("user", "U") + turn("assistant", "A") + turn("user", "S")),
        ("last-system-only", [S, D, U], "S\n\nD" + turn("user", "U")),
        ("alternates", [S, U, U], turn("user", "S\n\nU\n\nU")),
        ("alternates", [A, U], turn("user", " ") + turn("assistant", "A") + turn("user", "U")),
        ("lists-arguments", [S], turn("system", "S") + turn("user", "")),
        ("parts-only", [S, U], turn("system", "S") + turn("user", "U")),
        ("last-message-only", [S, U, A, U], "<|turn|>System: S\n\nUser: U\n\nAssistant: A\n\nUser: U<|done|>"),
        (
            "one-call-a-turn",
            [U, calls('{"a": 0}', '{"a": 1}'), result(1, "one"), result(0, "nought")],
            turn("user", "U")
            + "".join(
                f"<|call|>{written(json.dumps({'a': i}))}<|done|>{answered(text)}"
                for i, text in enumerate(["nought", "one"])
            ),
        ),
        (
            "alternates-around-calls",
            [U, calls("{}", content="One moment."), result(0, "3")],
            turn("user", "U") + turn("assistant", f"One moment.\n{written('{}')}") + answered("3"),
        ),
        (
            "lists-arguments",
            [U, calls('{"what": "wo'), U],
            turn("user", "U")
            + turn("assistant", '<tool_call>weigh unparsed={"what": "wo</tool_call>')
            + turn("user", "U"),
        ),
    ],
)
def test_only_the_repairs_that_are_needed_are_made(prompt, template, messages, expected):
    assert prompt(template, messages) == expected + GO


@pytest.mark.parametrize("name", [*OWN, *PUBLISHED])
@pytest.mark.parametrize(
    "arguments", ['{"what": "wool', "[wool]", '{"a": "\\ud83dwool"}', '{"wool": ' + "[" * 99 + "]" * 99 + "}"]
)
def test_a_call_that_is_no_json_object_renders_as_history(prompt, name, arguments):
    assert "wool" in prompt(name, [U, calls(arguments), result(0, "3"), U], tools=[{"name": "weigh"}])


def test_a_role_that_a_template_drops_is_refused(prompt):
    with pytest.raises(ArgumentError, match=r"leave out a message whose role is 'usr'\. The usual roles are system"):
        prompt("last-system-only", [U, A, said("usr", "U")])
    assert prompt("takes-anything", [said("narrator", "N")]) == turn("narrator", "N") + GO


def test_a_template_gets_the_parts_whose_fields_it_reads(prompt):
    translates = "{% for m in messages %}{{ m.content[0].language }}: {{ m.content[0].text }}{% endfor %}"
    message = said("user", [{"type": "text", "text": "Hei", "language": "no", "cache_control": {}}])
    assert prompt(translates, [message]) == "no: Hei"
    assert prompt("takes-anything", [message]) == turn("user", "Hei") + GO


def test_translategemma(prompt):
    part = {"type": "text", "text": "Hei verden", "source_lang_code": "no", "target_lang_code": "en"}
    text = prompt("google-translategemma-4b-it", [said("user", [part])])
    assert "Norwegian text into English:\n\n\nHei verden<end_of_turn>" in text


class Address(pydantic.BaseModel):
    street_name: str
    post_code: int | None = None


class Folder(pydantic.BaseModel):
    folder_name: str
    children: list["Folder"] = []


LISTS_PROPERTIES = (
    "{% for f in tools | map(attribute='function') %}{{ f.name }}: {{ f.description }}"
    "{% for name, schema in f.parameters.properties | items %} {{ name + ':' + schema.get('type', 'any') }}"
    "{{ schema.get('properties', ()) | list }}{% endfor %}{% endfor %}{{ messages[0].content }}"
)


def tool_taking(kind):
    return {"name": "post", "parameters": pydantic.create_model("Post", to=(kind, ...)).model_json_schema()}


@pytest.mark.parametrize("name", [LISTS_PROPERTIES, *PUBLISHED], ids=lambda name: name[:40])
def test_every_field_of_a_tool_reaches_the_prompt(prompt, name):
    by_reference = tool_taking(Address)
    inline = {key: value for key, value in by_reference["parameters"].items() if key != "$defs"}
    inline["properties"] = {"to": by_reference["parameters"]["$defs"]["Address"]}
    assert prompt(name, [U], tools=[by_reference]) == prompt(name, [U], tools=[by_reference | {"parameters": inline}])
    nullable = {"type": ["object", "null"], "properties": Address.model_json_schema()["properties"]}
    tools = [
        tool_taking(kind) for kind in (Address, Address | None, list[Address], dict[str, Address], Address | Folder)
    ]
    for tool in (*tools, {"name": "post", "parameters": {"type": "object", "properties": {"to": nullable}}}):
        text = prompt(name, [U], tools=[tool])
        assert "street_name" in text
        assert "post_code" in text
    assert "folder_name" in prompt(name, [U], tools=[tool_taking(Folder)])


def test_a_schema_goes_into_the_description_only_where_the_template_drops_a_field(prompt):
    assert (
        prompt(LISTS_PROPERTIES, [U], tools=[tool_taking(Address)]) == "post:  to:object['street_name', 'post_code']U"
    )
    assert prompt(LISTS_PROPERTIES, [U], tools=[tool_taking(list[Address])]).startswith(
        'post: The JSON schema of to: {"'
    )


THINKS = OWN["last-system-only"] + "{{ '<think>\n' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("template", "last", "variables", "ending"),
    [
        ("takes-anything", "It is", {}, GO + "It is"),
        ("takes-anything", "It is", {"add_generation_prompt": True}, turn("assistant", "It is") + GO),
        ("takes-anything", "It is", {"continue_final_message": False}, turn("assistant", "It is") + GO),
        ("takes-anything", "It is", {"add_generation_prompt": False}, turn("assistant", "It is")),
        (THINKS, "It is", {}, GO + "It is"),
        (THINKS, "", {}, GO + "<think>\n"),
        (THINKS, "<think>\nWell,", {}, GO + "<think>\nWell,"),
        (THINKS, "<think>\nSo.</think>It is", {}, GO + "<think>\nSo.</think>It is"),
    ],
)
def test_a_last_message_of_the_assistants_is_continued(prompt, template, last, variables, ending):
    assert prompt(template, [U, said("assistant", last)], template_args=variables) == turn("user", "U") + ending


def test_smol_goes_on_with_its_message(smol):
    chat = [said("user", "What is the capital of Italy?"), said("assistant", "The capital of Italy is")]
    assert smol.generate(chat, temperature=0, max_tokens=2).text == " Rome."


LOOKS_AHEAD = (
    "{% for m in messages %}{% set ns = namespace(n=0) %}{% for later in messages[loop.index:] %}"
    "{% if later.role == 'user' and 'name' not in later %}{% set ns.n = 1 %}{% endif %}{% endfor %}"
    "{{ m.content }},{% endfor %}"
)


@pytest.mark.parametrize("name", [LOOKS_AHEAD, "google-gemma-4-31B-it"], ids=lambda name: name[:21])
def test_many_turns_render(prompt, name):
    messages = [said(role, f"{role}{index}.") for index in range(700) for role in ("assistant", "user")]
    text = prompt(name, [U, *messages])
    assert all(message["content"] in text for message in messages)


def test_many_rounds_of_calls_render(prompt):
    messages = [U, *(each for index in range(1000) for each in (calls({"a": index}), result(0, f"r{index}")))]
    assert prompt("openai-gpt-oss-120b", messages, tools=[{"name": "weigh"}]).count("<|call|>") == 1000


@pytest.mark.parametrize("name", ["takes-anything", "first-system-only", *PUBLISHED])
def test_results_that_come_out_of_order_keep_to_their_calls(prompt, name):
    asking = calls({"city": "Paris"}, {"city": "Rome"})
    ids = ["callparis", "callrome0"]
    for call, id in zip(asking["tool_calls"], ids, strict=True):
        call["id"] = id
    results = [said("tool", text, tool_call_id=id) for text, id in zip(["rainy", "sunny"], ids, strict=True)]
    text = prompt(name, [U, asking, *results[::-1]], tools=[{"name": "weigh"}])
    assert text.index("rainy") < text.index("sunny") or all(text.count(id) == 2 for id in ids)


SKIPS_KEYWORDS = LISTS_PROPERTIES.replace("| items %}", "| items if name not in ['type', 'description'] %}")


@pytest.mark.parametrize("name", [SKIPS_KEYWORDS, *PUBLISHED], ids=lambda name: name[:40])
def test_properties_with_a_keywords_name_and_allowed_values_reach_the_prompt(prompt, name):
    properties = {
        "description": {"type": "string", "description": "Tellmore"},
        "type": {"type": "string", "enum": ["buggy", "tasky"]},
        "size": {"type": "integer", "enum": [1717, 2727]},
        "colour": {"anyOf": [{"type": "string", "enum": ["reddish"]}, {"type": "null"}]},
        "kind": {"type": "string", "const": "onlyone"},
    }
    text = prompt(name, [U], tools=[{"name": "file", "parameters": {"type": "object", "properties": properties}}])
    assert [word for word in ("Tellmore", "buggy", "2727", "reddish", "onlyone") if word not in text] == []


TRIMS = OWN["first-system-only"].replace("m.content", "m.content | trim")


@pytest.mark.parametrize(
    ("template", "last", "ending"),
    [
        (THINKS, said("assistant", "", reasoning_content="Half"), "<think>\nHalf"),
        (THINKS.replace("<think>\n", "<think>\n\n</think>\n"), said("assistant", "<think>Half"), "<think>Half"),
        (TRIMS, said("assistant", "", reasoning_content="Half"), ""),
        (TRIMS, said("assistant", "def f():\n    "), "def f():\n    "),
        (TRIMS, said("assistant", "It is "), "It is"),
        (TRIMS, said("assistant", None, refusal="I cannot"), "I cannot"),
    ],
)
def test_a_reply_that_was_cut_off_goes_on_where_it_stopped(prompt, template, last, ending):
    assert prompt(template, [U, last]) == turn("user", "U") + GO + ending


def test_a_template_takes_no_text_for_a_switch_or_for_thinking(prompt):
    switches = "{{ messages[0].content.replace('/think', '') }}"
    assert prompt(switches, [said("system", "See a.org/thinking </think> /think")]) == "See a.org/thinking </think> "
    answer = said("assistant", "The tag </think> ends it", reasoning_content="Hm")
    assert answer["content"] in prompt("last-system-only", [U, answer, U])
    assert prompt("last-system-only", [U, said("assistant", "Hm</think>A"), U]) == prompt("last-system-only", [U, A, U])


def test_a_call_in_the_old_field_is_refused(prompt):
    with pytest.raises(ArgumentError, match="Give it in tool_calls"):
        prompt("takes-anything", [U, said("assistant", None, function_call={"name": "weigh"}), U])
