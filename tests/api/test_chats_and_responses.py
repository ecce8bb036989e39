"""/v1/chat/completions and /v1/responses, through the official client."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from support.chat_templates import OWN
from support.rigged_server import FAILING, STARVED
from support.server import send, serving

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello world"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": CITY | {"additionalProperties": False}}
TOOLS, FLAT_TOOLS = [{"type": "function", "function": FUNCTION}], [{"type": "function", **FUNCTION}]
ARGUMENTS = ['{"city": "Oslo"}', '{"city": "Rome"}']
CALLS = "".join(f'<tool_call>\n{{"name": "weather", "arguments": {each}}}\n</tool_call>' for each in ARGUMENTS)
SCRIPT = {"template_args": {"say": f"<think>Two cities.</think>I will look.{CALLS}"}, "speculate": False}


class Answer(pydantic.BaseModel):
    sure: bool
    city: Literal["Oslo", "Rome"]


def test_chats_equal_the_librarys(client, model):
    expected = model.sample(CHAT, 2, max_tokens=30, seed=4, logprobs=2)
    parts = [{"type": "text", "text": text} for text in ("Hello", " world")]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    request = {"model": "any", "messages": messages, "max_tokens": 30, "seed": 4, "n": 2}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request).choices
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    for index, completion in enumerate(expected):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert own[0].delta.role == "assistant"
        assert whole[index].message.content == "".join(chunk.delta.content or "" for chunk in own) == completion.text
        listed = whole[index].logprobs.content
        assert listed == [entry for chunk in own if chunk.logprobs for entry in chunk.logprobs.content]
        assert [(bytes(each.bytes), each.logprob, [top.logprob for top in each.top_logprobs]) for each in listed] == [
            (token.bytes, token.logprob, [top.logprob for top in token.top]) for token in completion.tokens
        ]


def test_a_stream_ends_with_one_finish_reason_then_usage_then_done(toy_server):
    request = {"messages": CHAT, "max_tokens": 5, "seed": 1, "stream": True, "stream_options": {"include_usage": True}}
    _, headers, text = send(toy_server, "/v1/chat/completions", request)
    assert headers["Content-Type"].startswith("text/event-stream")
    *events, done, rest = text.split("\n\n")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (done, rest, last["choices"], last["usage"]["completion_tokens"]) == ("data: [DONE]", "", [], 5)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {chunk["usage"] for chunk in chunks} == {None}


def test_structured_replies(client):
    chat = {"model": "any", "messages": CHAT, "seed": 1}
    parsed = client.chat.completions.parse(**chat, response_format=Answer).choices[0].message.parsed
    response = client.responses.parse(model="any", input=CHAT, text_format=Answer, extra_body={"seed": 1})
    assert isinstance(parsed, Answer)
    assert parsed == response.output_parsed
    free = client.chat.completions.create(**chat, response_format={"type": "json_object"}, max_tokens=5)
    assert free.choices[0].message.content.lstrip().startswith("{")


def test_thinking_and_calls_in_a_chat(client, model):
    request = {"model": "any", "messages": CHAT, "tools": TOOLS, "seed": 1, "extra_body": SCRIPT}
    whole = client.chat.completions.create(**request).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    for choice in (whole, state.get_final_completion().choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Two cities.", "I will look.")
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
            ("weather", each) for each in ARGUMENTS
        ]
        assert choice.finish_reason == "tool_calls"

        results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in message.tool_calls]
        options = {"tools": TOOLS, "max_tokens": 5, "seed": 1}
        turn = client.chat.completions.create(model="any", messages=[*CHAT, message, *results], **options)
        expected = model.generate([*CHAT, whole.message.to_dict(), *results], **options)
        assert (turn.choices[0].message.content, turn.usage.prompt_tokens) == (
            expected.text,
            expected.usage.prompt_tokens,
        )


def test_a_named_call_follows_its_schema(client):
    named = {"type": "function", "function": {"name": "weather"}}
    asked = {"model": "any", "extra_body": {"seed": 1}}  # a toy may otherwise write white space until it is cut off
    message = client.chat.completions.create(**asked, messages=CHAT, tools=TOOLS, tool_choice=named).choices[0].message
    assert message.content is None
    calls = [call.function for call in message.tool_calls]
    flat = {"type": "function", "name": "weather"}
    for choice in (flat, "required"):
        request = asked | {"input": CHAT, "tools": FLAT_TOOLS, "parallel_tool_calls": False}
        calls += client.responses.create(**request, tool_choice=choice).output
    assert [(call.name, json.loads(call.arguments)["city"] in ("Oslo", "Rome")) for call in calls] == [
        ("weather", True)
    ] * 3


def test_responses_equal_the_librarys(client, model):
    expected = model.generate(CHAT, max_tokens=12, temperature=0, logprobs=0)
    request = {"model": "any", "instructions": "Be brief.", "input": "Hello world", "max_output_tokens": 12}
    request |= {"temperature": 0, "include": ["message.output_text.logprobs"]}
    events = list(client.responses.create(**request, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    assert "".join(event.delta for event in events if event.type.endswith("delta")) == expected.text
    for response in (client.responses.create(**request), events[-1].response):
        assert (response.output_text, response.incomplete_details.reason) == (expected.text, "max_output_tokens")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.usage.prompt_tokens, 12)
        listed = [entry.logprob for entry in response.output[0].content[0].logprobs]
        assert listed == [token.logprob for token in expected.tokens]
    stop = next(each.text for each in expected.tokens[3:] if each.text.isascii() and each.text)
    cut = client.responses.create(**request, extra_body={"stop": stop})
    assert len(cut.output[0].content[0].logprobs) == cut.usage.output_tokens < 12


def test_thinking_and_calls_in_a_response(client):
    request = {"model": "any", "input": CHAT, "tools": FLAT_TOOLS, "extra_body": SCRIPT}
    with client.responses.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        streamed = stream.get_final_response()
    assert "".join(deltas) == "".join(ARGUMENTS)
    for response in (client.responses.create(**request), streamed):
        thinking, said, *calls = response.output
        assert (thinking.content[0].text, said.content[0].text) == ("Two cities.", "I will look.")
        assert [(call.name, call.arguments, call.status) for call in calls] == [
            ("weather", each, "completed") for each in ARGUMENTS
        ]
        assert 0 < response.usage.output_tokens_details.reasoning_tokens <= len("<think>Two cities.</think>")

        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in calls]
        turn = client.responses.create(
            model="any", input=[*CHAT, *response.output, *results], temperature=0, max_output_tokens=5
        )
        made = [{"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
        messages = [*CHAT, {"role": "assistant", "content": "I will look.", "tool_calls": made}]
        messages += [{"role": "tool", "tool_call_id": call.call_id, "content": "Rain"} for call in calls]
        chat = client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=5)
        assert turn.usage.input_tokens == chat.usage.prompt_tokens
        assert turn.output_text == chat.choices[0].message.content


def test_a_response_that_fails_in_mid_stream(client):
    request = {"model": "any", "input": "Hi", "extra_body": {"seed": FAILING, "ignore_eos": True}}
    *_, last = client.responses.create(**request, stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "The rigged failure")
    with pytest.raises(openai.InternalServerError):
        client.responses.create(**request)


def test_the_async_client(toy_server, model):
    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{toy_server}/v1", api_key="none") as client:
            chat = {"model": "any", "messages": CHAT, "max_tokens": 9, "temperature": 0}
            response = {"model": "any", "input": CHAT, "max_output_tokens": 9, "temperature": 0}
            chunks = await client.chat.completions.create(**chat, stream=True)
            events = await client.responses.create(**response, stream=True)
            return {
                (await client.chat.completions.create(**chat)).choices[0].message.content,
                (await client.responses.create(**response)).output_text,
                "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]),
                "".join([event.delta async for event in events if event.type.endswith("delta")]),
            }

    assert asyncio.run(ask()) == {model.generate(CHAT, max_tokens=9, temperature=0).text}


def test_template_arguments_and_turning_thinking_off(start_rigged, model):
    template = "{{ messages[0].content }}{{ mood }}{% if enable_thinking is false %} quickly{% endif %}"
    with start_rigged("--chat-template", template) as url:
        for fields, prompt in [
            ({"chat_template_kwargs": {"mood": " and kind"}}, "Be brief. and kind"),
            ({"reasoning_effort": "none"}, "Be brief. quickly"),
        ]:
            usage = send(url, "/v1/chat/completions", {"messages": CHAT[:1], "max_tokens": 0} | fields)[2]["usage"]
            assert usage["prompt_tokens"] == len(model.encode(prompt, add_special_tokens=False))


def test_a_seed_of_minus_one_is_random(toy_server):
    request = {"messages": CHAT, "max_tokens": 1, "seed": -1}
    assert len({send(toy_server, "/v1/chat/completions", request)[2]["choices"][0]["seed"] for _ in range(3)}) == 3


def test_a_last_message_of_the_assistants_is_continued_unless_a_field_says_not(toy_server, model):
    chat = [*CHAT, {"role": "assistant", "content": "Hello"}]
    for fields in ({}, {"add_generation_prompt": True}):
        tokens = send(toy_server, "/tokenize", {"messages": chat, **fields})[2]["tokens"]
        assert tokens == model.encode(chat, template_args=fields)
        assert model.decode(tokens).endswith("Hello") != bool(fields)


def test_a_shortage_of_memory_is_a_503(toy_server):
    status, _, body = send(toy_server, "/v1/chat/completions", {"messages": CHAT, "seed": STARVED})
    assert (status, body["error"]["message"]) == (503, "The rigged shortage")


def test_a_reply_names_the_cache_that_cut_it(toy):
    with serving(toy("llama"), "--cache-bytes", "40000") as url:
        window = send(url, "/v1/models")[2]["data"][0]["context_length"]
        chat = send(url, "/v1/chat/completions", {"messages": CHAT[1:], "ignore_eos": True})[2]
        response = send(url, "/v1/responses", {"input": "Hi", "ignore_eos": True})[2]
    assert (chat["choices"][0]["cut_by"], chat["usage"]["total_tokens"]) == ("cache_bytes", window)
    assert (response["status"], response["cut_by"]) == ("incomplete", "cache_bytes")


def test_instructions_and_a_developers_item_both_reach_a_template_that_takes_one(toy, tmp_path):
    (template := tmp_path / "template.jinja").write_text(OWN["first-system-only"])
    items = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": "Hi</s>"}]
    with serving(toy("llama"), "--chat-template", template) as url:
        request = {"instructions": "Be brief.", "input": items, "max_output_tokens": 1}
        count = send(url, "/v1/responses", request)[2]["usage"]["input_tokens"]
        tokens = send(url, "/tokenize", {"messages": [CHAT[0], *items]})[2]["tokens"]
        text = send(url, "/detokenize", {"tokens": tokens, "skip_special_tokens": True})[2]["prompt"]
    assert count == len(tokens)
    assert "Be brief.\n\nBe kind.<|done|><|turn|>user\nHi</s>" in text
