"""The command, where systems differ: encodings, pipes, signals, locks and sockets."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import urllib.request

import pytest

import tokenloom

COMMAND = [sys.executable, "-m", "tokenloom"]
WORDS = "Café 日本 😊\nline two"
# Ctrl-C goes to a whole console, so on Windows the command gets one of its own, and presses the keys there itself
# once the file that is its first argument exists.
INTERRUPTIBLE = """
import ctypes, os, signal, sys, threading, time
from tokenloom.cli import main

def interrupt(flag):
    while not os.path.exists(flag):
        time.sleep(0.02)
    ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0) if os.name == "nt" else os.kill(os.getpid(), signal.SIGINT)

if os.name == "nt":
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt, args=[sys.argv.pop(1)], daemon=True).start()
main()
"""
# Waits to be killed once it has written some results.
STALLING = """
import time
from tokenloom.batch.results_file import ResultsFile
from tokenloom.cli import main

def append(self, data, append=ResultsFile.append):
    append(self, data)
    if data:
        print(flush=True)
        time.sleep(3600)

ResultsFile.append = append
main()
"""


def run(*arguments, status=0, **options):
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, **options)
    assert result.returncode == status, result.stderr.decode()
    return (result.stderr if status else result.stdout).decode()


@contextlib.contextmanager
def started(*arguments, script=None, stdin=subprocess.DEVNULL):
    command = [sys.executable, "-c", script] if script else COMMAND
    flags = subprocess.CREATE_NO_WINDOW if script and os.name == "nt" else 0
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*map(str, [*command, *arguments])], creationflags=flags, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("flags", "digest"),
    [([], "0945b273f6a098e8"), (["--bits", "4"], "a685aab430926cdf")],
    ids=["floats", "integers"],
)
def test_smollm2_gives_the_bits_that_it_gives_on_linux(flags, digest):
    options = ["--seed", "1", "--temperature", "0.8", "--max-tokens", "8", "--logprobs", "3", "--json", *flags]
    reply = json.loads(run("generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "Où est Paris ?", *options))
    assert hashlib.sha256(json.dumps(reply["tokens"]).encode()).hexdigest()[:16] == digest, reply["text"]


def test_arguments_and_pipes_carry_the_exact_text(tiny):
    assert run("generate", tiny, "x", "--regex", WORDS, "--max-tokens", 40) == WORDS + "\n"
    for prompt, piped in ("*", None), (WORDS, None), (WORDS, WORDS.replace("\n", "\r\n").encode("utf-16")):
        given = [*[prompt] * (not piped), "--max-tokens", 5, "--temperature", 0, "--json"]
        reply = json.loads(run("generate", tiny, *given, cwd=tiny, **({"input": piped} if piped else {})))
        with tokenloom.load(tiny) as model:
            assert reply["token_ids"] == list(
                model.generate([{"role": "user", "content": prompt}], max_tokens=5, temperature=0).token_ids
            )


def test_a_pipe_beside_a_prompt_is_read_unless_it_is_silent(tiny):
    arguments = "generate", tiny, "Sum up", "--max-tokens", 1, "--json"
    assert json.loads(run(*arguments, input=b"x" * 100))["usage"]["prompt_tokens"] > 100
    with started(*arguments, stdin=subprocess.PIPE) as process:
        assert json.loads(process.stdout.read())["usage"]["prompt_tokens"] == len("Sum up")
        assert b"gave nothing" in process.stderr.read()


def test_no_input_is_no_terminal(tiny):
    assert "Type the prompt" not in run("generate", tiny, status=2)


def test_a_wrong_path_is_named(tiny, home):
    assert f"{home} is a folder" in run("perplexity", tiny, home, status=2)
    assert f"{home / 'gone'} does not exist" in run("info", home / "gone", status=2)


def test_ctrl_c_stops_a_reply(tiny, home):
    with started(home / "keys", "generate", tiny, "x", "--max-tokens", 30000, script=INTERRUPTIBLE) as process:
        process.stdout.read(1)
        (home / "keys").touch()
        _, errors = process.communicate()
    assert (process.returncode, b"Traceback" in errors) == (130, False)


def test_a_reader_that_leaves_ends_the_command_quietly(tiny):
    with started("generate", tiny, "x", "--max-tokens", 30000) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_a_killed_batch_job_resumes(tiny, home):
    rows, output = home / "rows é.jsonl", home / "out é.jsonl"
    rows.write_bytes(b"".join(b'{"prompt": "Row", "max_tokens": %d}\r\n' % 2**index for index in range(10)))
    job = "batch", tiny, rows, "-o"
    with started(*job, output, script=STALLING) as process:
        assert process.stdout.readline(), process.stderr.read()
        assert "Another job is writing" in run(*job, output, status=2)
        process.kill()
        process.stderr.read()
    assert 0 < output.read_bytes().count(b"\n") < 10
    run(*job, output)
    run(*job, home / "whole.jsonl")
    assert output.read_bytes() == (home / "whole.jsonl").read_bytes()
    assert b"\r\n" not in output.read_bytes()


def test_failed_rows_are_mended_in_a_spreadsheet(tiny, home):
    rows, job = home / "rows.csv", ["--template", "{word}", "--regex", "oui", "-o", home / "answers.csv"]
    rows.write_text(f"word,n\n{'x' * 99},1\ncafé,2\n", "utf-8")
    run("batch", tiny, rows, *job, "--context-length", 64, status=1)
    rows.write_text("word,n\nthé,1\ncafé,2\n", "utf-8")
    run("batch", tiny, rows, *job, "--context-length", 64, "--retry-failed")
    assert (home / "answers.csv").read_text("utf-8-sig").splitlines() == ["word,n,text", "thé,1,oui", "café,2,oui"]
    assert not list(home.glob(".*"))


def test_the_server_answers_and_ctrl_c_stops_it(tiny, home):
    with started(home / "keys", "serve", tiny, "--port", 0, script=INTERRUPTIBLE) as server:
        announced = server.stdout.readline().decode()
        assert announced.startswith("Serving tiny modèle at "), server.stderr.read()
        url, direct = announced.split()[-1], urllib.request.build_opener(urllib.request.ProxyHandler({}))
        asked = {"messages": [{"role": "user", "content": WORDS}], "max_tokens": 9, "seed": 3, "temperature": 1}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(asked).encode())
        request.add_header("Content-Type", "application/json")
        with direct.open(request) as reply, tokenloom.load(tiny) as model:
            expected = model.generate(asked.pop("messages"), **asked).text
            assert json.load(reply)["choices"][0]["message"]["content"] == expected
        with direct.open(f"{url}/page/main.js") as script:  # the registry of Windows may call it plain text
            assert "javascript" in script.headers["Content-Type"]
        assert "is in use" in run("serve", tiny, "--port", url.rpartition(":")[2], status=2)
        (home / "keys").touch()
        assert (server.stderr.read().strip(), server.wait()) == (b"", 130)


def test_a_chat_is_saved_and_opened(tiny, home):
    saved, flags = home / "été.json", ["--max-tokens", 3]
    run("chat", tiny, *flags, input=f"Café\r\n/save {saved}\r\n/save\r\n".encode())
    run("chat", tiny, *flags, input=f"/load {saved}\nThé\n/save\n".encode())
    messages = json.loads(saved.read_bytes())["messages"]
    assert [each["content"] for each in messages if each["role"] == "user"] == ["Café", "Thé"]
