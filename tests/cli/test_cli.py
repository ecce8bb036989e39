"""The command, run as a user runs it."""

import fcntl
import json
import math
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from support import toys
from support.adapters import write_adapter
from support.commands import COMMAND, run, run_command, run_json

import tokenloom

HI = [{"role": "user", "content": "Hi"}]


def test_a_real_answer_goes_to_stdout_and_statistics_to_stderr(smol_folder):
    status, out, err = run("generate", smol_folder, "What is the capital of France?", "--temperature", 0)
    assert (status, out) == (0, "The capital of France is Paris.\n")
    assert err.startswith("37 prompt tokens at ")


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [([], HI), (["--raw"], "Hi"), (["--system", "Be brief"], [{"role": "system", "content": "Be brief"}, *HI])],
)
def test_the_template_and_the_interactive_defaults(toy, model, flags, prompt):
    result = run_json("generate", toy("llama"), "Hi", "--seed", 3, "--max-tokens", 30, *flags)
    expected = model.generate(prompt, seed=3, max_tokens=30, temperature=0.8, top_k=40, top_p=0.95)
    assert (result["token_ids"], result["text"]) == (expected.token_ids, expected.text)


def test_flags_reach_the_library(toy):
    flags = "--bits 4 --group-size 16 --precision exact --cache-bytes 1MiB --threads 1"
    flags += " --seed 0 --max-tokens 9 --min-tokens 9"
    flags += " --top-k 0 --top-p 1 --min-p 0.01 --temperature 2 --repetition-penalty 1.3 --presence-penalty 0.2"
    flags += ' --logit-bias 5=4 --logit-bias {"6":3} --stop-ids 7,8 --stop zzz --logprobs 2 --no-skip-special-tokens'
    result = run_json("generate", toy("gpt2"), "Hi", *flags.split())
    model = tokenloom.load(toy("gpt2"), bits=4, group_size=16, precision="exact")
    options = {"min_p": 0.01, "temperature": 2, "repetition_penalty": 1.3, "presence_penalty": 0.2, "logprobs": 2}
    expected = model.generate(
        "Hi", seed=0, max_tokens=9, min_tokens=9, logit_bias={5: 4, 6: 3}, stop_ids=[7, 8], **options
    )
    assert [(t["id"], bytes(t["bytes"]), t["sampled_from"][1]["logprob"]) for t in result["tokens"]] == [
        (t.id, t.bytes, t.sampled_from[1].logprob) for t in expected.tokens
    ]


@pytest.mark.parametrize("stdin", [b"a\n\nb\n", b"\xef\xbb\xbfa\r\n\r\nb\r\n", "a\n\nb".encode("utf-16")])
def test_the_prompt_from_stdin(toy, model, stdin):
    result = run_json(
        "generate", toy("llama"), "--raw", "--temperature", 0, "--max-tokens", 1, "--logprobs", 0, stdin=stdin
    )
    assert (
        result["tokens"][0]["logprob"]
        == model.generate("a\n\nb", temperature=0, max_tokens=1, logprobs=0).tokens[0].logprob
    )


def test_a_template_file_and_probabilities_as_text(toy, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ word }}")
    flags = [
        "--chat-template",
        tmp_path / "t.jinja",
        "--template-args",
        '{"word": "###"}',
        "--max-tokens",
        1,
        "--logprobs",
        1,
    ]
    _, out, err = run("generate", toy("gpt2"), "Hi", "--logit-bias", "35=99", *flags)
    assert out.startswith("A\n\n'A' 0.")
    assert err.startswith("3 prompt tokens")


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["./nowhere", "Hi"], b"", "nowhere does not exist"),
        (["TOY"], b"\n", "prompt is empty"),
        (["TOY"], b"caf\xe9", "not UTF-8"),
        (["TOY"], b"#" * 400, "400 tokens and the context window is 320"),
        (["TOY", "Hi", "--top-p", "2"], b"", "--top-p must be"),
        (["TOY", "Hi", "--bits", "5"], b"", "--bits must be"),
        (["TOY", "Hi", "--bits", "many"], b"", "--bits"),
        (["TOY", "Hi", "--colour"], b"", "--colour"),
        (["TOY", "Hi", "--cache-bytes", "lots"], b"", "not a size"),
        (["TOY", "Hi", "--logit-bias", "x"], b"", "--logit-bias"),
        (["TOY", "Hi", "--system", "x"], b"", "this model has none"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(toy, arguments, stdin, message):
    status, out, err = run("generate", *(toy("gpt2") if a == "TOY" else a for a in arguments), stdin=stdin)
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert "Traceback" not in err


@pytest.mark.parametrize(("how", "status"), [("interrupt", 130), ("hang up", 1)])
def test_stopping_early_leaves_no_traceback(smol_folder, how, status):
    command = [*COMMAND, "generate", smol_folder, "Hi", "--ignore-eos"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(1)  # it streams
        process.send_signal(signal.SIGINT) if how == "interrupt" else process.stdout.close()
        assert process.stderr.read().strip() == b""
    assert process.returncode == status


@pytest.mark.parametrize("arguments", [["chat", "TOY"], ["info", "TOY", "--json"], ["cache"], ["--help"]])
def test_output_that_no_one_reads_leaves_no_traceback(toy, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, *(toy("llama") if a == "TOY" else a for a in arguments)]
    result = subprocess.run(command, input=b"Hi\n", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.parametrize(
    ("redirection", "status", "message"),
    [(">&-", 1, "standard output is closed"), (">/dev/full", 1, "No space left"), ("2>&- <&-", 0, "")],
)
def test_closed_and_full_streams(toy, redirection, status, message):
    if "full" in redirection and not os.path.exists("/dev/full"):
        pytest.skip("no /dev/full")
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, "generate", toy("gpt2"), "Hi", "--max-tokens", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == bool(message)


INTERRUPT_AT_IMPORT = """
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
name = sys.argv.pop(1)
sys.addaudithook(lambda event, args: event == "import" and args[0] == name and os.kill(os.getpid(), signal.SIGINT))
runpy.run_module("tokenloom", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["click", "tokenizers", "jinja2"])
def test_ctrl_c_during_an_import_leaves_no_traceback(toy, module):
    command = [sys.executable, "-c", INTERRUPT_AT_IMPORT, module, "generate", toy("llama"), "Hi"]
    result = subprocess.run(command, capture_output=True)
    assert result.returncode in (130, -signal.SIGINT)  # a shell shows both as 130
    assert result.stdout + result.stderr.strip() == b""


def test_generate_imports_no_more_than_it_needs(toy):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    _, _, err = run("generate", toy("llama"), "Hi", "--max-tokens", 1, env=environment)
    imported = set(re.findall(r"\| +(\w+)", err))
    assert "click" in imported
    assert not imported & {"rich", "prompt_toolkit", "markdown_it", "pygments", "numpy", "huggingface_hub", "torch"}


def test_probabilities_before_and_after_the_sampler(smol_folder):
    flags = "--raw --precision exact --max-tokens 1 --temperature 0.5 --top-k 2 --seed 2 --show-probabilities"
    _, out, _ = run("generate", smol_folder, "The capital of France is", *flags.split())
    paris = 1 / (1 + math.pow(0.2658 / 0.4693, 1 / 0.5))  # transformers gives 0.4693, 0.2658 and 0.0832
    assert out.splitlines() == [
        " Paris",
        "",
        "Token           Model  Likeliest before and after the sampler",
        "' Paris'        46.9%  before  ' Paris' 46.9%  ' the' 26.6%  ' located' 8.3%",
        f"                       after   ' Paris' {paris:.1%}  ' the' {1 - paris:.1%}",
    ]


def test_cache_lists_and_clears_only_packed_weights(toy, tmp_path):
    folder = tmp_path / "cache"
    env = os.environ | {"TOKENLOOM_CACHE": str(folder), "TOKENLOOM_WEIGHTS": "file"}
    assert run("cache", env=env) == (0, f"No packed weights in {folder}\n", "")
    run_json("info", toy("llama"), env=env)
    (packed,) = folder.iterdir()
    source = str(toy("llama") / "model.safetensors")
    listed = [{"path": str(packed), "bytes": packed.stat().st_size, "source": source}]
    assert run_json("cache", env=env) == {"folder": str(folder), "files": listed, "cleared": False}

    for name in ("notes.txt", "abandoned.packing", "busy.packing"):
        (folder / name).write_text("12345")
    with (folder / "busy.packing").open() as busy:
        fcntl.flock(busy, fcntl.LOCK_EX)
        status, out, err = run("cache", "--clear", env=env)
    assert (status, "Kept busy.packing" in err) == (0, True)
    assert f"kB  {source}\n" in out
    assert "5 bytes  unfinished\n" in out
    assert out.endswith(f" kB deleted from {folder}\n")
    assert sorted(path.name for path in folder.iterdir()) == ["busy.packing", "notes.txt"]


def test_control_characters_reach_a_pipe_but_not_a_terminal(toy):
    (escape,) = tokenloom.load_tokenizer(toy("gpt2")).encode("\x1b")
    arguments = ["generate", str(toy("gpt2")), "Hi", "--logit-bias", f"{escape}=99", "--max-tokens", "1"]
    assert run(*arguments)[1] == "\x1b\n"
    ours, theirs = pty.openpty()
    subprocess.run([*COMMAND, *arguments], stdout=theirs, stderr=subprocess.DEVNULL, check=True)
    assert os.read(ours, 4) == b"\\x1b"
    os.close(ours)
    os.close(theirs)


def test_an_adapter(toy, model, tmp_path):
    write_adapter(toys.oracle(toy("llama")), tmp_path)
    flags = ["--raw", "--temperature", 0, "--max-tokens", 1, "--logprobs", 0]
    (token,) = run_json("generate", toy("llama"), "Hi", "--adapter", tmp_path, *flags)["tokens"]
    with tokenloom.load(toy("llama"), adapter=tmp_path) as adapted:
        assert token["logprob"] == adapted.score("Hi", [token["id"]])[0].logprob
    assert token["logprob"] != model.score("Hi", [token["id"]])[0].logprob


def test_info(toy):
    facts = run_json("info", toy("bloom"), "--bits", 3, env=os.environ | {"TOKENLOOM_ISA": "portable"})
    assert (
        facts.items()
        >= {"family": "bloom", "bits": 3, "vocab_size": 397, "context_length": 2048, "kernels": "portable"}.items()
    )
    assert "Context window  2048 tokens\n" in run("info", toy("bloom"))[1]


def test_bench(toy):
    result = run_json("bench", toy("gpt2"), "--repeats", 1)
    assert (result["prompt_tokens"], result["new_tokens"]) == (319, 128)
    used = result["decode_rate"] * result["info"]["decode_bytes"]
    assert result["bandwidth_share"] == pytest.approx(used / result["memory_bandwidth"])
    assert "room for 319 new tokens" in run("bench", toy("gpt2"), "--new-tokens", 400)[2]


def test_bench_compares_numbers_of_threads(toy, monkeypatch, capsys):
    def bench(threads, *flags):
        status = run_command(["bench", toy("gpt2"), "--repeats", 1, "--new-tokens", 2, "--threads", threads, *flags])
        return status, *capsys.readouterr()

    monkeypatch.setattr("tokenloom.evaluate.speed.memory_bandwidth", lambda device, threads: threads * 1e9)
    monkeypatch.setattr(
        "tokenloom.evaluate.speed.Stopwatch.prefill_rate", lambda self, _: 10 + self._model.info.threads
    )
    assert json.loads(bench(3, "--json")[1])["info"]["threads"] == 3
    results = json.loads(bench("2,1", "--json")[1])
    assert [(each["info"]["threads"], each["memory_bandwidth"]) for each in results] == [(2, 2e9), (1, 1e9)]
    rows = [line.split() for line in bench("1,3")[1].splitlines()[-2:]]
    assert [[*row[:3], row[-1]] for row in rows] == [["1", "11.0", "1.00", "1.0"], ["3", "13.0", "1.18", "3.0"]]
    for wrong, message in [("1,,2", "numbers such as 1,2,4"), ("1,0", "--threads must be")]:
        status, _, error = bench(wrong)
        assert (status, message in error, "Measuring" in error) == (2, True, False)
