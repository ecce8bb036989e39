"""A field that could change the answer is honoured or refused, and bad input gets OpenAI's error shape."""

import typing

import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from support.server import send

from tokenloom.options import Options

TEXT, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
GOOD = {
    TEXT: {"prompt": "Hello", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [1]},
}
SPECS = {
    TEXT: completion_create_params.CompletionCreateParamsStreaming,
    CHAT: chat_params.CompletionCreateParamsStreaming,
    RESPONSES: response_create_params.ResponseCreateParamsStreaming,
}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
TOOL = {"type": "function", "function": {"name": "f"}}
IMPOSSIBLE = {"type": "integer", "minimum": 2, "maximum": 1}


def refusal(url, path, body, status=400):
    got, _, reply = send(url, path, body)
    assert got == status, reply
    assert set(reply["error"]) == {"message", "type", "param", "code"}
    return reply["error"]


@pytest.mark.parametrize("path", SPECS)
def test_every_field_of_the_clients_types_is_known(toy_server, path):
    """It is checked, unless it is a hint."""
    for name in typing.get_type_hints(SPECS[path]):
        assert send(toy_server, path, {name: None} | GOOD[path])[0] == 200
        if (reply := send(toy_server, path, GOOD[path] | {name: [[1.5]]}))[0] != 200:
            assert (reply[0], reply[2]["error"]["code"] != "unknown_parameter") == (400, True), name
        assert f"field {name!r}" not in toy_server.log() or name == "seed"


def test_every_option_of_the_library_is_a_field_of_chats(toy_server):
    for name in Options.__annotations__.keys() - {"split_reasoning", "logits_processor"}:
        assert refusal(toy_server, CHAT, GOOD[CHAT] | {name: [[1.5]]})["code"] != "unknown_parameter", name


@pytest.mark.parametrize(
    ("path", "neutral"),
    [
        (TEXT, {"best_of": 1, "suffix": "", "echo": False, "user": "me", "response_format": {"type": "text"}}),
        (CHAT, {"store": False, "modalities": ["text"], "service_tier": "auto", "metadata": {"a": "b"}, "tools": []}),
        (CHAT, {"logprobs": False, "top_logprobs": 0, "tool_choice": "none", "parallel_tool_calls": True}),
        (RESPONSES, {"store": False, "background": False, "truncation": "disabled", "include": [], "reasoning": {}}),
    ],
)
def test_neutral_values_pass(toy_server, path, neutral):
    assert send(toy_server, path, GOOD[path] | neutral)[0] == 200


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"maxTokens": 1}, "Did you mean max_tokens?"),
        (RESPONSES, {"previous_response": "resp_1"}, "Did you mean previous_response_id?"),
        ("/tokenize", {"add_special_token": True}, "Did you mean add_special_tokens?"),
        (TEXT, {"mirostat": 2}, "mirostat is not supported"),
        (TEXT, {"repeat_penalty": 1.1, "repeat_last_n": 8}, "penalties look at the whole text"),
        (TEXT, {"thinking_budget": 5}, "needs a chat"),
        (CHAT, {"suffix": "x"}, "needs a string as the prompt"),
        (TEXT, {"temprature": 1}, "Did you mean temperature?"),
        (TEXT, {"stream_options": {"include_usages": True}}, "stream_options.include_usages"),
        (TEXT, {"prompt": None}, "prompt is required"),
        *[(TEXT, {"prompt": empty}, "empty") for empty in ("", [], [[]])],
        (TEXT, {"prompt": ["Hello", ""]}, "(prompt 1)"),
        (TEXT, {"prompt": [1, 397]}, "from 0 to 396"),
        (TEXT, {"prompt": [-1]}, "from 0 to 396"),
        (TEXT, {"prompt": [1, True]}, "list of token ids"),
        (TEXT, {"prompt": GOOD[CHAT]["messages"]}, "list of token ids"),
        (TEXT, {"prompt": "\ud800"}, "surrogate"),
        (TEXT, {"prompt": [5] * 700}, "no room"),
        (TEXT, {"prompt": "word " * 100_000}, "context window"),
        (TEXT, {"temperature": "hot"}, "temperature"),
        (TEXT, {"seed": "x", "n": 2}, "seed"),
        (TEXT, {"logit_bias": {"999": 1}}, "logit_bias"),
        (TEXT, {"stop": ["x"] * 257}, "at most 256"),
        (TEXT, {"stop": "x" * 1025}, "1024"),
        (TEXT, {"n": 0}, "n must"),
        (TEXT, {"n": 129}, "1 to 128"),
        (TEXT, {"n": 65, "prompt": ["a", "b"]}, "limit is 128"),
        (TEXT, {"logprobs": 21}, "0 to 20"),
        (TEXT, {"logprobs": 20, "n": 128, "max_tokens": None}, "log-probabilities"),
        (TEXT, {"return_tokens": True}, "needs logprobs"),
        (TEXT, {"best_of": 2}, "best_of is not supported"),
        (TEXT, {"suffix": "x"}, "fill-in-the-middle tokens"),
        (TEXT, {"json_schema": IMPOSSIBLE, "stream": True}, "json_schema"),
        (TEXT, {"json_schema": {"const": "x" * 2_000_000}}, "json_schema"),
        (TEXT, {"regex": "("}, "regex"),
        (TEXT, {"regex": "a ?", "stop_ids": [*range(397)], "min_tokens": 1}, "rule out every token"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": [TOOL]}, "not among"),
        (CHAT, {"messages": []}, "messages is empty"),
        (CHAT, {"messages": IMAGE}, "must be a data URL"),
        (CHAT, {"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content is required"),
        (CHAT, {"messages": [{"role": "user", "content": "Hi", "contents": 1}]}, "messages[0].contents"),
        (CHAT, {"max_completion_tokens": 2}, "disagree"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"reasoning_effort": "hard"}, "reasoning_effort must be"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tools": [TOOL | {"type": "funtion"}]}, "'funtion' is not supported"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "schema is required"),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "Send one"),
        (RESPONSES, {"input": []}, "input is empty"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "image_url is required"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "only hosted ones"),
        ("/tokenize", GOOD[CHAT] | {"max_tokens": None}, "not both"),
        ("/detokenize", {"tokens": [397]}, "from 0 to 396"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_fields(toy_server, path, fields, message):
    assert message in refusal(toy_server, path, GOOD[path] | fields)["message"]


def test_an_error_names_its_field(toy_server):
    for name in ("temperature", "seed", "n"):
        assert refusal(toy_server, TEXT, GOOD[TEXT] | {name: "x"})["param"] == name


@pytest.mark.parametrize(
    ("body", "message"),
    [
        *[(body, "not valid JSON") for body in (b"", b"{", b'{"a": "\xff"}', b'{"seed": NaN}', b"9" * 5000)],
        *[(body, "JSON object") for body in (b"[]", b"null", b"1")],
        *[(b"[" * depth + b"]" * depth, "nested more than 64") for depth in (65, 500_000)],
        (b'{"prompt": "a", "temperature": 1e999}', "1e999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bodies(toy_server, body, message):
    assert message in refusal(toy_server, TEXT, body)["message"]


@pytest.mark.parametrize("prompt", [[5] * 701, [[5], [5] * 701], "word " * 100_000], ids=["alone", "second", "vast"])
def test_an_over_long_prompt_has_openais_code(toy_server, prompt):
    assert refusal(toy_server, TEXT, {"prompt": prompt})["code"] == "context_length_exceeded"


def test_what_is_not_served_is_named(client, toy_server):
    with pytest.raises(openai.BadRequestError, match="cannot embed"):
        client.embeddings.create(model="any", input="Hi")
    with pytest.raises(openai.NotFoundError, match="Pictures are read, but not made"):
        client.images.generate(prompt="a loom")
    with pytest.raises(openai.NotFoundError, match="not stored"):
        client.responses.retrieve("resp_1")
    refusal(toy_server, CHAT, None, 405)


def test_no_value_is_logged(toy_server):
    for path, body in GOOD.items():
        send(toy_server, path, body)
        send(toy_server, path, body | {"seed": "a secret"})
    assert all(line.startswith("Ignoring the ") and "secret" not in line for line in toy_server.log().splitlines())
