"""Ollama's API, through its Python client and its own command."""

import json
import os
import shutil
import subprocess

import ollama
import pytest
from support.rigged_server import FAILING
from support.scripts import call
from support.server import send

CHAT = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "cut", "parameters": {"type": "object", "properties": {}}}}


def test_a_stream_adds_up_to_the_whole_chat(actor):
    actor.says(f"<think>Hm é</think>I will cut.{call('cut', at=1)}")
    client = ollama.Client(actor)
    whole, lines = client.chat("any", CHAT, tools=[TOOL]), list(client.chat("any", CHAT, tools=[TOOL], stream=True))
    assert whole.message.thinking == "".join(line.message.thinking or "" for line in lines) == "Hm é"
    assert whole.message.content == "".join(line.message.content for line in lines) == "I will cut."
    assert whole.message.tool_calls == [each for line in lines for each in line.message.tool_calls or ()]
    assert whole.message.tool_calls[0].function.arguments == {"at": 1}
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    assert (lines[-1].done_reason, lines[-1].eval_count) == ("stop", whole.eval_count)


def test_options_mean_what_the_librarys_do(toy_server, model):
    client = ollama.Client(toy_server)
    options = {"num_predict": 20, "repeat_penalty": 1.5, "top_k": 9, "seed": 2, "num_ctx": 2048, "mirostat": 0}
    expected = model.generate("Hello", max_tokens=20, repetition_penalty=1.5, top_k=9, seed=2)
    reply = client.generate("any", "Hello", raw=True, options=options)
    assert (reply.response, reply.done_reason) == (expected.text, "length")
    assert json.loads(client.chat("any", CHAT, format={"const": [1]}, options={"seed": 1}).message.content) == [1]
    for name in ollama.Options.model_fields:
        send(toy_server, "/api/chat", {"messages": CHAT, "options": {"num_predict": 1, name: 1}})
        assert f"options.{name}" not in toy_server.log()


def test_generate_goes_on_from_its_context(actor):
    actor.says("Yes")
    client = ollama.Client(actor)
    first = client.generate("any", "One", system="Be brief.")
    client.generate("any", "Two", system="Be brief.", context=first.context)
    turns = [("system", "Be brief."), ("user", "One"), ("assistant", "Yes"), ("user", "Two")]
    client.chat("any", [{"role": role, "content": text} for role, text in turns])
    assert actor.prompts()[1] == actor.prompts()[2]
    client.generate("any", "Two", system="One", context=first.context)
    assert actor.prompts()[3].count("One") == 2
    with pytest.raises(ollama.ResponseError, match="goes in messages"):
        client._request_raw("POST", "/api/chat", json={"messages": CHAT, "system": "Be brief."})


def test_models_are_described_and_none_can_be_added_or_deleted(actor, actor_folder):
    client, name = ollama.Client(actor), f"{actor_folder.name}:latest"
    assert [each.model for each in client.list().models] == [each.model for each in client.ps().models] == [name]
    assert client.show(name).capabilities == ["completion", "tools", "insert", "thinking"]
    assert (client.generate(name).done_reason, client.generate(name, keep_alive=0).done_reason) == ("load", "unload")
    for refused in (client.pull, client.delete, client.create):
        with pytest.raises(ollama.ResponseError, match="only the models that were named"):
            refused(name)


def test_a_failure_ends_a_stream_with_an_error(toy_server):
    with pytest.raises(ollama.ResponseError, match="rigged failure"):
        list(ollama.Client(toy_server).chat("any", CHAT, stream=True, options={"seed": FAILING, "ignore_eos": True}))


@pytest.mark.skipif(not shutil.which("ollama"), reason="no ollama")
def test_ollamas_own_command(actor, actor_folder, tmp_path):
    def run(*arguments):
        environment = {"OLLAMA_HOST": actor, "HOME": str(tmp_path), "PATH": os.environ["PATH"], "OLLAMA_NO_CLOUD": "1"}
        return subprocess.check_output(["ollama", *arguments], env=environment, stdin=subprocess.DEVNULL, text=True)

    actor.says("The cloth is wide.")
    assert "The cloth is wide." in run("run", actor_folder.name, "How wide?")
    assert actor_folder.name in run("list")
    assert actor_folder.name in run("ps")
    assert "llama" in run("show", actor_folder.name)
