"""`tokenloom chat` with piped input. Each reply is compared with the library's, for the prompt that it should have."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import run_command

import tokenloom
from tokenloom.cli.chat import entries

GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": 0}
GREEDY_FLAGS = ["--json", "--temperature", 0, "--max-tokens", 6, "--logprobs", 0]


@pytest.fixture
def chat(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(typed, *flags, model="llama"):
        data = typed if isinstance(typed, bytes) else typed.encode()
        source = toy(model) if isinstance(model, str) else model
        capsys.readouterr()
        status = run_command(["chat", source, *flags], data)
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()] if "--json" in flags else out, err

    return run


def messages(*said, system=None):
    turns = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(said)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def assert_answers(reply, model, prompt, **options):
    """Equal log-probabilities show that the prompt was the same, token for token."""
    expected = model.generate(prompt, **GREEDY | options)
    assert [(t["id"], t["logprob"]) for t in reply["tokens"]] == [(t.id, t.logprob) for t in expected.tokens]


def saved(name="chat.json"):
    return json.loads(Path(name).read_text())["messages"]


def test_a_real_conversation_reuses_the_cache(chat, smol_folder):
    status, out, err = chat("What is the capital of France?\nAnd of Spain?\n", "--temperature", 0, model=smol_folder)
    assert (status, out) == (0, "The capital of France is Paris.\nThe capital of Spain is Madrid.\n")
    first, second = err.splitlines()
    assert re.fullmatch(r"37 prompt tokens \(0 cached\) at \d+/s, 8 new at [\d.]+/s", first)
    assert "(44 cached)" in second  # all but the end token, which was never fed back


def test_turns_and_the_system_message(chat, model):
    typed = 'one\n/system """\nBe\nkind\n"""\ntwo\n/reset\nthree\n/unset system\nfour\n'
    status, (one, two, three, four), _ = chat(typed, "--system", "Be brief", *GREEDY_FLAGS)
    assert status == 0
    assert_answers(one, model, messages("one", system="Be brief"))
    assert_answers(two, model, messages("one", one["text"], "two", system="Be\nkind"))
    assert_answers(three, model, messages("three", system="Be\nkind"))
    assert_answers(four, model, messages("three", three["text"], "four"))


def test_retry_replaces_the_last_reply(chat, model):
    _, (one, two, again, same), err = chat(
        "one\ntwo\n/set temperature=3\n/set seed 5\n/retry\n/retry\n/save chat.json\n", *GREEDY_FLAGS
    )
    assert_answers(again, model, messages("one", one["text"], "two"), temperature=3, seed=5, top_k=40, top_p=0.95)
    assert two["text"] != again["text"] == same["text"]
    assert err.count("The same reply again") == 1
    assert saved() == messages("one", one["text"], "two", again["text"])


def test_options_are_set_and_unset(chat, model):
    typed = '/set logit_bias 5=3 6=-1\n/set --stop ["\\n", "z"]\n/set ignore-eos\n/set min-p 0.1\n/unset min-p\n'
    _, (reply,), err = chat(typed + "/options\nHi\n", *GREEDY_FLAGS)
    assert_answers(reply, model, messages("Hi"), logit_bias={5: 3, 6: -1}, stop=["\n", "z"], ignore_eos=True)
    listed = dict(line.split(None, 1) for line in err.splitlines()[5:])
    wanted = {"logit-bias": '{"5": 3.0, "6": -1.0}', "stop": '["\\n", "z"]', "ignore-eos": "true", "min-p": "unset"}
    assert listed.items() >= (wanted | {"top-k": "40"}).items()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (b"/retri", "Did you mean /retry?"),
        (b"/retry", "no message to retry"),
        (b"/reset all", "takes nothing"),
        (b"/set", "Give an option and a value"),
        (b"/set seed", "Give a value"),
        (b"/set temp 1", "Did you mean temperature or template-args?"),
        (b"/set temperature hot", "not a valid float"),
        (b"/set temperature nan", "temperature must be"),
        (b"/set min-tokens 7", "more than --max-tokens"),
        (b"/set logit-bias 9999=1", "from 0 to 396"),
        (b'/set stop "open', "stop must be"),
        (b"/set ignore-eos perhaps", "not a valid boolean"),
        (b"/unset colour", "/options lists them"),
        (b"/save", "Name a file"),
        (b"/save nowhere/chat.json", "Cannot write nowhere/chat.json"),
        (b"/save! .", "not a regular file"),
        (b"/load chat.json", "Cannot read chat.json"),
        (b"/load " + b"x" * 5000, "too long"),
        (b"/system " + b"#" * 800, "context window is 700"),
        (b"#" * 800, "context window is 700"),
        (b"#" * 10**6, "far more than the context window"),
    ],
    ids=lambda value: value[:24].decode(errors="replace") if isinstance(value, bytes) else "",
)
def test_a_mistake_changes_nothing_and_the_chat_goes_on(chat, model, entry, message):
    status, (reply,), err = chat(entry + b"\nHi\n", *GREEDY_FLAGS)
    assert status == 2
    assert message in err.splitlines()[0]
    assert_answers(reply, model, messages("Hi"))


def test_a_bad_flag_is_refused_before_the_chat_starts(chat):
    assert chat("Hi\n", "--top-p", 2) == (2, "", "Error: --top-p must be a number from 0 to 1, not 2.0\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_piped_entries(chat, encoding, newline):
    typed = 'é\n\n  \n"""\na\n\n/quit\n"""\n/etc/hosts\n /reset\n/save "my chat.json"\n/quit\nunread'
    status, replies, _ = chat(typed.replace("\n", newline).encode(encoding), *GREEDY_FLAGS)
    assert (status, len(replies)) == (0, 4)
    assert [message["content"] for message in saved("my chat.json")[::2]] == [
        "é",
        "a\n\n/quit",
        "/etc/hosts",
        " /reset",
    ]


def test_piped_input_that_is_unfinished_or_too_long(chat, monkeypatch):
    status, out, err = chat('"""\nHi\n')
    assert (status, out, "ended inside a message" in err) == (2, "", True)
    monkeypatch.setattr(entries, "MAX_STDIN_BYTES", 10)
    status, out, err = chat('"""\nabc\nabc\n"""\n')
    assert (status, out, "over the limit of 10" in err) == (2, "", True)


def test_a_program_can_wait_for_each_reply(toy):
    command = [sys.executable, "-m", "tokenloom", "chat", toy("llama"), *map(str, GREEDY_FLAGS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for _ in range(2):
            process.stdin.write(b"Hi\n")
            usage = json.loads(process.stdout.readline())["usage"]
    assert process.returncode == 0
    assert usage["cached_tokens"] > 0


@pytest.mark.parametrize(("flags", "limiter"), [(["--context-length", 192], "context window"), ([], "cache")])
def test_old_turns_are_dropped_aloud_and_the_system_message_stays(chat, model, flags, limiter):
    flags = flags or ["--cache-bytes", 192 * 2 * 2 * 2 * 16 * 2]  # tokens, layers, key and value, heads, width, bytes
    questions = [f"question {number}" for number in range(12)]
    typed = "".join(f"{question}\n" for question in questions) + "/save chat.json\n"
    status, replies, err = chat(typed, "--system", "Be brief", *flags, *GREEDY_FLAGS)
    assert status == 0
    notice = rf"The {limiter} is full: dropped the oldest (?:(\d+) turns|turn), and kept the system message"
    said, dropped = [], 0
    for question, reply, notes in zip(questions, replies, re.split(r"\d+ prompt tokens.*\n", err), strict=False):
        dropped += sum(int(count or 1) for count in re.findall(notice, notes))
        assert_answers(reply, model, messages(*said[2 * dropped :], question, system="Be brief"))
        said += [question, reply["text"]]
    assert 0 < len(re.findall(notice, err)) < dropped < 11
    assert saved() == messages(*said, system="Be brief")


def test_a_reply_that_is_cut_short_says_why(chat):
    assert "cut short: it reached max-tokens" in chat("Hi\n", "--max-tokens", 2, "--ignore-eos")[2]
    assert "context window (48 tokens) is full" in chat("Hi\n", "--context-length", 48, "--ignore-eos")[2]


def test_a_model_with_no_template(chat, toy):
    status, (one, two), err = chat("one\ntwo\n", "--system", "Be brief", *GREEDY_FLAGS, model="gpt2")
    assert status == 0
    assert err.startswith("This model has no chat template, so a plain Human/Assistant one is used.\n")
    with tokenloom.load(toy("gpt2")) as model:
        assert_answers(two, model, f"Be brief\n\nHuman: one\nAssistant: {one['text'].strip()}\nHuman: two\nAssistant:")
    assert "needs a chat template" in chat("", "--template-args", '{"a": 1}', model="gpt2")[2]


def test_it_is_stopped_before_it_writes_the_humans_turn(chat, gpt2_folder):
    _, (reply,), _ = chat("Hi\n", "--json", "--temperature", 0, "--max-tokens", 40, model=gpt2_folder)
    assert reply["stopped_by"] in ("\nHuman:", "\nAssistant:")


def test_a_saved_chat_goes_on_where_it_stopped(chat, model):
    _, (one,), _ = chat("one\n/save chat.json\n", "--system", "Be brief", *GREEDY_FLAGS)
    status, (two,), err = chat("/load chat.json\ntwo\n/save\n", *GREEDY_FLAGS)
    assert status == 0
    assert "Loaded 1 turn and a system message from chat.json" in err
    assert_answers(two, model, messages("one", one["text"], "two", system="Be brief"))
    status, _, err = chat("/load chat.json\n/reset\n/save chat.json\n")
    assert (status, "replace it with /save!" in err) == (2, True)
    assert saved() == messages("one", one["text"], "two", two["text"], system="Be brief")
    assert chat("/save! chat.json\n")[0] == 0
    assert saved() == []


def test_probabilities_can_be_turned_on_and_off(chat):
    _, out, _ = chat("a\n/set show-probabilities\nb\n/set show-probabilities off\nc\n", "--max-tokens", 2, "--seed", 1)
    assert out.count("Likeliest before and after the sampler") == 1
    assert len(re.findall(r"%  before  .*\n +after   ", out)) == 2


def test_the_manual_has_every_command(chat):
    shown = chat("/help\n")[2]
    assert "Ctrl-C stops a reply." in " ".join(shown.split())
    listed = re.findall(r"^/\S+", shown, re.MULTILINE)
    manual = (Path(__file__).parents[2] / "docs/chat.md").read_text()
    assert sorted(listed) == sorted(re.findall(r"^\| `(/[a-z!]+)", manual, re.MULTILINE))
