"""What the commands say: help, mistakes, and thinking. They run in this process."""

import contextlib
import json
import re
import sys

import pytest
from support import rigged_server
from support.commands import run_command

from tokenloom.cli.views import ReasoningView
from tokenloom.results import Piece


@pytest.fixture
def run(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("TOY", "my model"):
        (tmp_path / name).symlink_to(toy("llama"))
    (tmp_path / "runs/max_tokens").mkdir(parents=True)

    def run(*arguments, stdin=b""):
        capsys.readouterr()
        return run_command(arguments, stdin), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate TOY Hi --temp 0", "No such option --temp. Did you mean --temperature or --template-args?"),
        ("generate TOY Hi --top_k=2", "No such option --top_k. Did you mean --top-k?"),
        ("generate TOY Hi --max-new-tokens 2", "Did you mean --max-tokens?"),
        ("generate --model TOY", "Give MODEL with no flag before it."),
        ("generate TOY --prompt Hi", "Give PROMPT with no flag before it."),
        ("generate TOY Why is it", "Too many arguments: is it. It takes MODEL and PROMPT. Put quotes around"),
        ("cache clear", "Did you mean --clear?"),
        ("info https://example.com/owner/name", "does not exist. Give a model's folder or file, or a hub id"),
        ("info TOY --cache-bytes 1", "Error: --cache-bytes is 1, but"),
        ("info TOY --group-size 32", "Error: --group-size needs --bits: it is the number of weights"),
        ("info TOY --draft-model ./nowhere", "Error: --draft-model: ./nowhere does not exist"),
        ("info TOY --context-length 9999", "Warning: --context-length 9999 is past"),
        ("info TOY --precision top_k", "Error: --precision must be 'fast' or 'exact', not 'top_k'"),
        ("generate runs/max_tokens Hi", "runs/max_tokens has no config.json"),
        ("generate TOY Hi --min-tokens 2 --max-tokens 1", "--min-tokens (2) is more than --max-tokens (1)"),
        ('chat TOY --tools [{"name":"f"}]', "A chat cannot run tools"),
        ("quantize TOY -o out --method nearest --samples 2", "--samples is for --method gptq: nearest rounding"),
    ],
)
@pytest.mark.filterwarnings("always")
def test_messages_say_what_to_type(run, line, message):
    status, _, err = run(*line.split())
    assert message in err
    assert status == (0 if "Warning" in message else 2)


def test_a_prompt_in_the_models_place_is_not_waited_on(run):
    assert "Name the model first" in run("generate", "Why is it?", stdin=b"Hi")[2]
    assert run("generate", "my model", "--max-tokens", 1, stdin=b"Hi")[0] == 0


def test_an_output_in_the_way_names_the_flag(run):
    command = ["quantize", "TOY", "-o", "out", "--method", "nearest"]
    assert run(*command)[0] == 0
    assert "or set --force to replace it" in run(*command)[2]


def test_a_files_field_is_not_taken_for_a_flag(run, copy_of):
    folder = copy_of("llama")
    (folder / "generation_config.json").write_text('{"top_k": -5}')
    assert "generation_config.json: top_k must be" in run("generate", folder, "Hi")[2]


def test_help_has_sections_and_leaves_out_what_is_refused(run):
    _, out, _ = run("chat", "--help")
    assert re.findall(r"^(\w.*):$", out, re.MULTILINE) == ["Options", "Generation options", "Load options"]
    assert re.search(r"--system TEXT.*--help.*--top-k N.*--speculate / --no-speculate.*--bits 2", out, re.DOTALL)
    assert "--tools" not in out
    assert "--tools" in run("generate", "--help")[1]


@pytest.fixture
def say(run, monkeypatch):
    """Runs a command on a model that replies with the given text."""
    rigged_server.rig(monkeypatch.setattr)
    return lambda command, text, *flags: run(
        command, "TOY", "--split-reasoning", "--template-args", json.dumps({"say": text}), *flags, stdin=b"Hi"
    )


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_thinking_goes_to_stderr_before_the_answer(say, command):
    reply = "<think>Hm, so.</think>Yes."
    status, out, err = say(command, reply)
    assert (status, out, err.splitlines()[0]) == (0, "Yes.\n", "Hm, so.")
    with contextlib.redirect_stderr(sys.stdout):
        assert say(command, reply)[1].startswith("Hm, so.\nYes.\n")
    _, out, err = say(command, reply, "--json")
    assert (json.loads(out)["reasoning"], "Hm" in err) == ("Hm, so.", False)


def test_thinking_streams_and_never_breaks_into_the_answer(capsys):
    thinking, shown = ReasoningView(), []
    for reasoning, text in [("a", ""), ("b", ""), ("", "Yes"), ("c", ""), ("", ".")]:
        thinking.add(Piece(text, [], None, None, reasoning))
        shown.append(capsys.readouterr().err)
    thinking.close()
    assert [*shown, capsys.readouterr().err] == ["a", "b", "\n", "", "", "c\n"]


def test_a_call_is_the_only_line(run):
    _, out, _ = run(
        "generate", "TOY", "Hi", "--tools", '[{"name": "f"}]', "--tool-choice", "f", "--context-length", 999
    )
    assert [json.loads(line)["name"] for line in out.splitlines()] == ["f"]
