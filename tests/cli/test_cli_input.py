"""What the commands make of pipes, encodings and repeated flags, and how they report a reply that was cut."""

import json
import os
import re
import subprocess
import sys
import threading
from unittest import mock

import pytest
from support.commands import run_command

import tokenloom
from tokenloom.cli import piped
from tokenloom.inputs.text_files import decode_user_text
from tokenloom.tokenizer import codec_of

PROBE = ["--json", "--temperature", 0, "--max-tokens", 1, "--logprobs", 0]
PRICES = "Café crème: £5 or €6\n"


@pytest.fixture
def run(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, family in (("CHAT", "llama"), ("BASE", "gpt2")):
        (tmp_path / name).symlink_to(toy(family))

    def run(*arguments, stdin=b""):
        capsys.readouterr()
        return run_command(arguments, stdin), *capsys.readouterr()

    return run


def seen(out):
    """What tells one prompt from another: its length, and the first token's probability."""
    reply = json.loads(out)
    return reply["usage"]["prompt_tokens"], reply["tokens"][0]["logprob"]


def expected(model, prompt, **options):
    reply = model.generate(prompt, temperature=0, max_tokens=1, logprobs=0, **options)
    return reply.usage.prompt_tokens, reply.tokens[0].logprob


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("stdin", "prompt"), [(b"Two\r\nyears\r\n", "Two\nyears\n\nHow long?"), (b"", "How long?"), (b"\n", "How long?")]
)
def test_piped_text_comes_before_the_question(run, model, stdin, prompt):
    assert seen(run("generate", "CHAT", "How long?", *PROBE, stdin=stdin)[1]) == expected(model, user(prompt))


def test_only_a_raw_prompt_that_is_one_string_spells_control_tokens(run, model):
    joined = seen(run("generate", "CHAT", "Why?", "--raw", *PROBE, stdin=b"a</s>")[1])
    assert joined == expected(model, "a</s>\n\nWhy?", parse_special_tokens=False) != expected(model, "a</s>\n\nWhy?")
    for arguments, stdin in ((["a</s>"], b""), ([], b"a</s>")):
        assert seen(run("generate", "CHAT", *arguments, "--raw", *PROBE, stdin=stdin)[1]) == expected(model, "a</s>")


def test_a_message_is_text_in_a_chat_with_no_template(run, toy):
    base = tokenloom.load(toy("gpt2"))
    (end,) = codec_of(base).end_ids
    message = f"a{base.decode([end])}b"
    prompt = f"Human: {message}\nAssistant:"
    reply = seen(run("chat", "BASE", *PROBE, stdin=message.encode())[1])
    assert reply == expected(base, prompt, parse_special_tokens=False) != expected(base, prompt)


def test_a_silent_pipe_is_left_and_one_that_has_begun_is_read_to_its_end(monkeypatch, capsys):
    monkeypatch.setattr(piped, "FIRST_BYTE_SECONDS", 0)
    reader, writer = os.pipe()
    with open(reader) as stream, mock.patch.object(sys, "stdin", stream):
        assert piped.read_document(None) == ""
        assert "Standard input was not read" in capsys.readouterr().err
        os.write(writer, b"Two ")
        rest = threading.Timer(0.05, lambda: (os.write(writer, b"years"), os.close(writer)))
        rest.start()
        assert piped.read_document(None) == "Two years"
        rest.join()


def test_a_file_that_a_loop_is_reading_is_left_to_it(tmp_path, capsys):
    (tmp_path / "questions").write_text("One\nTwo\n")
    with (tmp_path / "questions").open() as stream, mock.patch.object(sys, "stdin", stream):
        os.read(stream.fileno(), 4)
        assert piped.read_document(None) == ""
        assert "Standard input was not read" in capsys.readouterr().err
        assert os.read(stream.fileno(), 9) == b"Two\n"


def test_standard_input_that_a_flag_has_read_is_not_also_the_prompt(toy, model, tmp_path):
    (tmp_path / "schema").write_text('{"type": "boolean"}')
    command = [sys.executable, "-m", "tokenloom", "generate", toy("llama"), "Hi", "--json-schema", "/dev/stdin", *PROBE]
    with (tmp_path / "schema").open() as stdin:
        out = subprocess.check_output(list(map(str, command)), stdin=stdin)
    assert seen(out) == expected(model, user("Hi"), json_schema={"type": "boolean"})


@pytest.mark.parametrize("mode", [os.O_RDONLY, os.O_WRONLY], ids=["redirected", "nohup"])
def test_the_null_device_is_no_input(capsys, mode):
    with open(os.open(os.devnull, mode)) as stream, mock.patch.object(sys, "stdin", stream):
        assert (piped.read_document(None), capsys.readouterr().err) == ("", "")


@pytest.mark.parametrize("command", [["generate", "CHAT"], ["generate", "CHAT", "Why?"], ["chat", "CHAT"]])
def test_piped_text_in_a_code_page(run, command):
    status, out, err = run(*command, *PROBE, stdin=PRICES.encode("cp1252"))
    assert (status, out) == (2, "")
    assert "not UTF-8 at line 1. Name its encoding, such as --encoding windows-1252" in err
    named = run(*command, *PROBE, "--encoding", "windows-1252", stdin=PRICES.encode("cp1252"))
    assert seen(named[1]) == seen(run(*command, *PROBE, stdin=PRICES.encode())[1])


def test_a_chat_does_not_answer_the_lines_that_pass_for_utf8(run):
    assert run("chat", "CHAT", *PROBE, stdin="学习\n你好\n".encode("gbk"))[:2] == (2, "")


@pytest.mark.filterwarnings("ignore:.*read this folder")
@pytest.mark.parametrize(
    "command", ["perplexity CHAT text --json", "quantize CHAT -o out --force --calibration text --sample-length 32"]
)
def test_a_file_in_a_code_page(run, tmp_path, command):
    def result(encoding, *flags):
        (tmp_path / "text").write_bytes(("Prices\n" + PRICES * 9).encode(encoding))
        status, out, err = run(*command.split(), *["--samples", 2] * ("quantize" in command), "--threads", 1, *flags)
        return err if status else [path.read_bytes() for path in tmp_path.glob("out/*.safetensors")] or out

    assert re.search("not UTF-8 at line 2.*--encoding windows-1252", result("cp1252"))
    assert result("cp1252", "--encoding", "windows-1252") == result("utf-8")


@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("named", [None, "utf-8", "windows-1252", "utf-16-le"])
def test_a_byte_order_mark_overrules_the_name(saved, named):
    assert decode_user_text(PRICES.encode(saved), "It", named) == PRICES


@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xe9 "), ("gbk", b"\x81 "), ("utf-16-be", b"\xdc\0")])
def test_the_line_that_cannot_be_read_is_named_however_far_in(encoding, bad):
    with pytest.raises(tokenloom.ArgumentError, match="at line 9001"):
        decode_user_text(("上 a\r\n" * 9000).encode(encoding) + bad, "It", encoding)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate CHAT Hi --encoding klingon", "must be the name of a text encoding"),
        ("generate CHAT Hi --encoding base64", "must be the name of a text encoding"),
        ("generate CHAT Hi --adapter A --adapter B", "--adapter is given more than once"),
        ("serve CHAT --adapter A --adapter=B", "--adapter is given more than once"),
        ("batch CHAT in -o out --column a --column b", "--column is given more than once"),
        ("batch CHAT in -o a --output b", "--output is given more than once"),
        ("batch CHAT in -o out --raw --chat", "--chat and --raw contradict"),
        ('generate CHAT Hi --logit-bias 5=1 --logit-bias {"5":2}', "the token 5 has two biases"),
    ],
)
def test_flags_that_cannot_all_be_honoured(run, line, message):
    status, _, err = run(*line.split())
    assert (status, message in err) == (2, True), err


def test_a_repeat_that_loses_nothing_is_accepted(run):
    assert run("generate", "CHAT", "Hi", *PROBE, *PROBE, "--stop", "a", "--stop", "b")[0] == 0


@pytest.mark.parametrize(
    "line",
    ["info draft_model", "info CHAT --adapter cache_bytes", "perplexity CHAT max_tokens", "batch CHAT top_k -o out"],
)
def test_a_path_with_an_options_name_is_printed_as_typed(run, tmp_path, line):
    (name,) = re.findall(r"\w+_\w+", line)
    (tmp_path / name).mkdir()
    status, _, err = run(*line.split())
    assert (status, name in err, f"--{name.replace('_', '-')}" in err) == (2, True, False), err


def test_a_chats_file_with_an_options_name_is_printed_as_typed(run):
    assert "Cannot read top_k: " in run("chat", "CHAT", stdin=b"/load top_k")[2]


def test_a_cache_smaller_than_the_window_is_shown_and_named(run, toy):
    usable = tokenloom.load(toy("llama"), cache_bytes=8000).info.usable_context_length
    assert f"{usable} tokens usable, of 700" in run("info", "CHAT", "--cache-bytes", "8KB")[1]
    for command in ("generate", "chat"):
        err = run(command, "CHAT", "--cache-bytes", "8KB", "--ignore-eos", stdin=b"Hi")[2]
        assert f"cut short: the cache ({usable} tokens) is full. Raise --cache-bytes" in err


def test_a_constrained_reply_that_is_cut_is_a_failure(run):
    status, out, err = run("generate", "CHAT", "Hi", "--regex", "[0-9]{40}", "--max-tokens", 2)
    assert (status, out.strip().isdecimal(), "cut before it was complete" in err) == (1, True, True)


def test_a_checkpoints_own_limit_and_bans_stand_unless_a_flag_lifts_them(run, copy_of):
    folder, flags = copy_of("llama"), ["--json", "--ignore-eos", "--logit-bias", "5=99"]
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "bad_words_ids": [[5]]}')
    for command in ("generate", "chat"):
        ids = json.loads(run(command, folder, *flags, stdin=b"Hi")[1])["token_ids"]
        assert (len(ids), 5 in ids) == (3, False)
        out = run(command, folder, *flags, "--max-tokens", 4, "--bad-words-ids", "[]", stdin=b"Hi")[1]
        assert json.loads(out)["token_ids"] == [5] * 4
