"""/v1/messages, through the official client, which checks every reply against its types."""

import typing

import anthropic
import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_params
from support.rigged_server import FAILING
from support.scripts import call
from support.server import send

ASK = {"model": "any", "max_tokens": 500, "messages": [{"role": "user", "content": "Hi"}]}
TOOL = {"name": "cut", "input_schema": {"type": "object", "properties": {"at": {"type": "integer"}}}}


def client_of(url):
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)


def blocks(message):
    return [each.model_dump(include={"thinking", "text", "name", "input"}) for each in message.content]


def test_a_stream_builds_the_whole_message(actor):
    actor.says(f"<think>Hm é</think>I will cut.{call('cut', at=1)}\n{call('cut', at=2)}")
    whole = client_of(actor).messages.create(**ASK, tools=[TOOL])
    with client_of(actor).messages.stream(**ASK, tools=[TOOL]) as stream:
        kinds, streamed = [event.type for event in stream], stream.get_final_message()
    calls = [{"name": "cut", "input": {"at": at}} for at in (1, 2)]
    assert blocks(whole) == blocks(streamed) == [{"thinking": "Hm é"}, {"text": "I will cut."}, *calls]
    assert whole.stop_reason == streamed.stop_reason == "tool_use"
    assert whole.usage.output_tokens == streamed.usage.output_tokens > 20
    assert (kinds[0], kinds.count("content_block_stop"), kinds[-1]) == ("message_start", 4, "message_stop")


def test_why_a_message_stops(actor):
    actor.says("one two three")
    create = client_of(actor).messages.create
    replies = create(**ASK), create(**ASK, stop_sequences=[" two"]), create(**ASK | {"max_tokens": 1})
    assert [(each.stop_reason, each.stop_sequence) for each in replies] == [
        *[("end_turn", None), ("stop_sequence", " two"), ("max_tokens", None)]
    ]
    assert replies[1].content[0].text == "one"


def test_omitted_thinking_comes_back_in_its_signature(actor):
    actor.says("<think>Hidden</think>Yes")
    first = client_of(actor).messages.create(**ASK, thinking={"type": "adaptive", "display": "omitted"})
    assert blocks(first) == [{"thinking": ""}, {"text": "Yes"}]
    messages = [*ASK["messages"], {"role": "assistant", "content": first.content}, *ASK["messages"]]
    client_of(actor).messages.create(**ASK | {"messages": messages})
    assert "<think>Hidden</think>Yes" in actor.prompts()[-1]


def test_every_block_of_text_reaches_the_prompt(actor):
    actor.says("")
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "Warp"},
    }
    failed = {
        "type": "tool_result",
        "tool_use_id": "c",
        "is_error": True,
        "content": [{"type": "text", "text": "Blunt"}],
    }
    messages = [
        {"role": "user", "content": [document, {"type": "text", "text": "Cut it"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "cut", "input": {}}]},
        {"role": "user", "content": [failed, {"type": "text", "text": "Again"}]},
        {"role": "assistant", "content": "Well,"},
    ]
    system = "x-anthropic-billing-header: cc_version=2.1; cch=123;\nBe brief."
    tools = [TOOL, {"type": "web_search_20250305", "name": "web_search"}]
    client_of(actor).messages.create(**ASK | {"messages": messages}, system=system, tools=tools)
    (prompt,) = actor.prompts()
    assert all(part in prompt for part in ("system\nBe brief.", "Notes\nWarp", "Cut it", "Error: Blunt", "Again"))
    assert (prompt.endswith("assistant\nWell,"), "web_search" in prompt) == (True, False)


def test_a_choice_of_tool_and_a_format_are_enforced(actor):
    create, format = client_of(actor).messages.create, {"type": "json_schema", "schema": {"type": "integer"}}
    for fields, fitting, other in [
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "cut"}}, call("cut", at=7), call("cut", at="x")),
        ({"tools": [TOOL], "tool_choice": {"type": "any"}}, call("cut", at=7), "No."),
        ({"output_config": {"format": format}}, "7", "Seven"),
    ]:
        actor.says(fitting)
        assert blocks(create(**ASK, **fields)) in ([{"name": "cut", "input": {"at": 7}}], [{"text": "7"}])
        actor.says(other)
        with pytest.raises(anthropic.InternalServerError, match="The grammar refuses"):
            create(**ASK, **fields)


def test_errors_are_the_clients_own(toy_server):
    client = client_of(toy_server)
    image = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/a.png"}}
    with pytest.raises(anthropic.BadRequestError, match="fetches no URL"):
        client.messages.create(**ASK | {"messages": [{"role": "user", "content": [image]}]})
    with pytest.raises(anthropic.BadRequestError, match="known only to Claude"):
        client.messages.create(**ASK, tools=[{"type": "bash_20250124", "name": "bash"}])
    with pytest.raises(anthropic.APIStatusError, match="rigged failure"):
        list(client.messages.create(**ASK, stream=True, extra_body={"seed": FAILING, "ignore_eos": True}))
    (listed,) = client.models.list()
    assert client.models.retrieve(listed.id) == listed


def test_every_field_of_the_clients_types_is_known(actor):
    actor.says("")
    kinds = message_create_params.MessageCreateParamsBase, beta_params.MessageCreateParamsBase
    for name in {name for kind in kinds for name in typing.get_type_hints(kind)}:
        assert send(actor, "/v1/messages", ASK | {name: [[1.5]]})[0] in (200, 400), name
        assert f"field {name!r}" not in actor.log()
