"""OpenAI's batch files get its output format, which its own types read."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from support import toys
from support.jobs import batch, read, write_rows
from support.scripts import TEMPLATE
from support.server import send, serving

CHAT = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"on": {"const": 1}}, "required": ["on"], "additionalProperties": False}
CALL = {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "required"}
BODIES = [
    ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 5, "logprobs": True, "top_logprobs": 2}),
    ("/v1/completions", {"prompt": "Hi", "max_tokens": 5, "logprobs": 1}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 50, "ignore_eos": True, "metadata": {"a": "b"}}),
    ("/v1/chat/completions", {"messages": CHAT, "parallel_tool_calls": False, **CALL}),
]
TYPES = [ChatCompletion, Completion, Response, ChatCompletion]
REQUESTS = [
    {"custom_id": f"r{index}", "method": "POST", "url": url, "body": body | {"model": "gpt", "seed": 1}}
    for index, (url, body) in enumerate(BODIES)
]


def lasting(value):
    """Leaves out what differs from one request to the next."""
    if isinstance(value, dict):
        passing = ("id", "created", "created_at", "timings", "cached_tokens", "store")
        return {name: lasting(item) for name, item in value.items() if name not in passing}
    return [*map(lasting, value)] if isinstance(value, list) else value


@pytest.fixture
def folder(copy_of):
    toys.edit_json((path := copy_of("llama")) / "tokenizer_config.json", chat_template=TEMPLATE)
    (path / "chat_template.jinja").unlink(missing_ok=True)
    return path


def test_the_bodies_are_the_servers_and_the_same_on_resuming(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tokenloom.api.fields.log_once", (ignored := []).append)
    source, output = write_rows(tmp_path / "in.jsonl", REQUESTS), tmp_path / "out.jsonl"
    assert batch(folder, source, output, "--json") == 0
    assert json.loads(capsys.readouterr().out)["cut_short"] == 3
    assert ignored == []
    with serving(folder) as url:
        for request, result, kind in zip(REQUESTS, read(output), TYPES, strict=True):
            assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (
                request["custom_id"],
                None,
                200,
            )
            body = result["response"]["body"]
            assert kind.model_validate(body).usage.total_tokens
            assert lasting(body) == lasting(send(url, request["url"], request["body"])[2])
    whole = output.read_bytes()
    output.write_bytes(whole.splitlines(True)[0])
    assert batch(folder, source, output) == 0
    assert output.read_bytes() == whole


def test_failures_have_its_shape_and_can_be_retried(folder, tmp_path, capsys):
    bad = REQUESTS[1] | {"body": {"prompt": "Hi", "temperature": -1}}
    source, output = write_rows(tmp_path / "in.jsonl", [bad, REQUESTS[0]]), tmp_path / "out.jsonl"
    source.write_text(source.read_text() + '{"custom_id": \n')
    assert batch(folder, source, output) == 1
    assert "line 1: temperature must be" in capsys.readouterr().err
    first, second, third = read(output)
    assert (first["custom_id"], first["response"]["status_code"], third["line"]) == ("r1", 400, 3)
    assert first["error"]["message"] == first["response"]["body"]["error"]["message"]
    write_rows(source, [REQUESTS[1], REQUESTS[0], {"prompt": "Hi"}])
    assert batch(folder, source, output, "--retry-failed") == 1
    assert [each["response"]["status_code"] for each in read(output)] == [200, 200, 400]
    assert read(output)[1] == second


def test_a_job_finishes_in_the_format_that_it_began_in(folder, tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", [REQUESTS[0], {"max_tokens": 1}]), tmp_path / "out.jsonl"
    assert batch(folder, source, output) == 1
    write_rows(source, REQUESTS[:2])
    assert batch(folder, source, output, "--retry-failed") == 0
    assert [(each["id"], "text" in each) for each in read(output)] == [("r0", True), ("r1", True)]
