"""What OpenAI's two APIs, Anthropic's and Ollama's have in common: the tokens, the checks and the limits."""

import json

import pytest
from support import manual
from support.scripts import call
from support.server import send, serving

CHAT, RESPONSES, MESSAGES, OLLAMA = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks outside", "parameters": SCHEMA}
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it warm in Tromsø?"}
ARGUMENTS = {"city": "Tromsø"}
SPELT = json.dumps(ARGUMENTS, ensure_ascii=False)
CONVERSATIONS = {
    CHAT: {
        "tools": [{"type": "function", "function": FUNCTION}],
        "messages": [
            *(SYSTEM, USER),
            {
                **{"role": "assistant", "content": "I will look.", "reasoning_content": "Hm."},
                "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "weather", "arguments": SPELT}}],
            },
            {"role": "tool", "tool_call_id": "c1", "content": "Snow"},
        ],
    },
    RESPONSES: {
        "tools": [{"type": "function", **FUNCTION}],
        "instructions": SYSTEM["content"],
        "input": [
            USER,
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": "I will look."},
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": SPELT},
            {"type": "function_call_output", "call_id": "c1", "output": "Snow"},
        ],
    },
    MESSAGES: {
        "tools": [{"name": "weather", "description": "Looks outside", "input_schema": SCHEMA}],
        "system": [{"type": "text", "text": SYSTEM["content"], "cache_control": {"type": "ephemeral"}}],
        "messages": [
            USER,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": ""},
                    {"type": "text", "text": "I will look."},
                    {"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Snow"}]},
        ],
    },
    OLLAMA: {
        "tools": [{"type": "function", "function": FUNCTION}],
        "messages": [
            *(SYSTEM, USER),
            {
                **{"role": "assistant", "content": "I will look.", "thinking": "Hm."},
                "tool_calls": [{"function": {"name": "weather", "arguments": ARGUMENTS}}],
            },
            {"role": "tool", "tool_name": "weather", "content": "Snow"},
        ],
    },
}
TEXTS = {
    CHAT: lambda reply: reply["choices"][0]["message"]["content"],
    RESPONSES: lambda reply: reply["output"][-1]["content"][0]["text"],
    MESSAGES: lambda reply: reply["content"][-1]["text"],
    OLLAMA: lambda reply: reply["message"]["content"],
}
every_api = pytest.mark.parametrize("path", PATHS)


def body(path, **options):
    return (
        CONVERSATIONS[path] | {"model": "any", "stream": False} | ({"options": options} if path == OLLAMA else options)
    )


def message_of(path, reply):
    """Checks that an error has its API's shape."""
    if path == OLLAMA:
        assert (list(reply), type(reply["error"])) == (["error"], str)
        return reply["error"]
    assert reply.get("type") == ("error" if path == MESSAGES else None)
    assert set(reply["error"]) == ({"type", "message"} if path == MESSAGES else {"type", "message", "param", "code"})
    return reply["error"]["message"]


def test_one_conversation_is_one_prompt(actor):
    actor.says("No.")
    assert [TEXTS[path](send(actor, path, body(path))[2]) for path in PATHS] == ["No."] * 4
    (prompt,) = set(actor.prompts())
    said = "<think>Hm.</think>I will look." + call("weather", **ARGUMENTS).replace("\\u00f8", "ø")
    assert all(part in prompt for part in ("Looks outside", "Be brief.", USER["content"], said, "Snow"))


def test_one_conversation_gives_the_same_tokens_from_a_real_model_and_the_manuals_example_runs(smol_folder, capsys):
    options = {"max_tokens": 24, "min_tokens": 24, "seed": 3, "temperature": 0.9}
    with serving(smol_folder) as url:
        replies = {path: send(url, path, body(path, **options))[2] for path in PATHS}
        counted = send(url, f"{MESSAGES}/count_tokens", body(MESSAGES))[2]["input_tokens"]
        (example,) = manual.run_by(__file__, "other-apis.md")
        exec(example.replace("http://127.0.0.1:8000", url), {})
    (text,) = {TEXTS[path](reply) for path, reply in replies.items()}
    assert len(text) > 24
    usage = replies[MESSAGES]["usage"]
    assert counted == replies[CHAT]["usage"]["prompt_tokens"] == replies[OLLAMA]["prompt_eval_count"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, counted - 1)
    assert len(capsys.readouterr().out.splitlines()) >= 2


@every_api
def test_a_thinking_budget_closes_the_thinking(actor, path):
    own = {"thinking": {"type": "enabled", "budget_tokens": 3}} if path == MESSAGES else {"thinking_budget": 3}
    actor.says("<think>" + "~" * 3 + "~" * len("</think>") + "Done")
    assert TEXTS[path](send(actor, path, body(path, **own))[2]) == "Done"


@pytest.fixture(scope="module")
def locked(toy):
    with serving(toy("llama"), "--api-key", "secret", "--served-name", "toy") as url:
        yield url


@every_api
def test_each_api_has_the_same_checks_and_its_own_errors(locked, toy, path):
    key, good = {"x-api-key": "secret"}, {"model": "toy", "stream": False}
    good |= {"input": "Hi"} if path == RESPONSES else {"messages": [USER]}
    good |= {"options": {"num_predict": 1}} if path == OLLAMA else {"max_tokens": 1}
    too_long = {"input": "word " * 900} if path == RESPONSES else {"messages": [USER | {"content": "word " * 900}]}
    assert send(locked, path, good, key)[0] == send(locked, path, good, {"Authorization": "Bearer secret"})[0] == 200
    for status, sent, headers, words in [
        (401, good, {}, "API key"),
        (403, good, key | {"Host": "example.com"}, "--allow-host"),
        (403, good, key | {"Origin": "https://example.com"}, "--allow-origin"),
        (400, b"{", key, "not valid JSON"),
        (400, b"[" * 65 + b"]" * 65, key, "nested"),
        (400, good | too_long, key, "context window"),
        (413, b"", key | {"Content-Length": str(2**23)}, "over the limit"),
        (404, good | {"model": str(toy("gpt2"))}, key, "There is no model"),
        (404, good | {"model": "openai-community/gpt2"}, key, "There is no model"),
        (405, None, key, "There is no GET"),
    ]:
        got, _, reply = send(locked, path, sent, headers)
        assert (got, words in message_of(path, reply)) == (status, True), reply


@every_api
def test_only_ollamas_clients_may_leave_out_the_content_type_and_no_page_may(actor, path):
    actor.says("No.")
    plain = {"Content-Type": "text/plain"}
    assert send(actor, path, body(path), plain)[0] == (200 if path == OLLAMA else 415)
    for page in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}):
        assert send(actor, path, body(path), plain | page)[0] in (403, 415)
    assert len(actor.prompts()) == (path == OLLAMA)


@every_api
def test_an_unknown_field_passes_and_is_logged_once_but_a_near_miss_is_refused(actor, path):
    actor.says("No.")
    name = f"colour{PATHS.index(path)}\x1b"
    for _ in range(2):
        assert TEXTS[path](send(actor, path, body(path) | {name: "a secret"})[2]) == "No."
    assert (actor.log().count(ascii(name)), "secret" in actor.log()) == (1, False)
    status, _, reply = send(actor, path, body(path, temprature=0))
    assert (status, "Did you mean temperature?" in message_of(path, reply)) == (400, True)
