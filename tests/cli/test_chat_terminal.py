"""`tokenloom chat` and coloured probabilities, in a pseudo-terminal whose screen is emulated."""

import contextlib
import json
import math
import os
import re
import shlex
import signal
import stat
import sys
import termios

import pexpect
import pyte
import pytest

import tokenloom

PASTE = "\x1b[200~{}\x1b[201~"
UP, LEFT, ALT_ENTER = "\x1b[A", "\x1b[D", "\x1b\r"
CTRL_A, CTRL_C, CTRL_D, CTRL_R, CTRL_U = "\x01\x03\x04\x12\x15"


class Terminal:
    def __init__(self, arguments, folder, rows=24, output=None, **variables):
        ignored = ("NO_COLOR", "COLUMNS", "LINES")
        environment = {name: value for name, value in os.environ.items() if name not in ignored}
        environment |= {"TERM": "xterm-256color", "XDG_STATE_HOME": str(folder / "state"), "PYTHONUTF8": "1"}
        environment["PROMPT_TOOLKIT_NO_CPR"] = "1"  # on a busy machine, a late cursor report prints a warning
        self.folder = folder
        command = shlex.join([sys.executable, "-m", "tokenloom", *map(str, arguments)])
        self.child = pexpect.spawn(
            "sh",
            ["-c", f"exec {command} > {output}" if output else f"exec {command}"],
            cwd=folder,
            env=environment | variables,
            dimensions=(rows, 80),
            encoding="utf-8",
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.child.delaybeforesend = None
        self.screen = pyte.HistoryScreen(80, rows, history=10_000)
        self._stream = pyte.Stream(self.screen)
        self.raw = ""

    @property
    def rows(self):
        """The scrollback and the screen, as cells."""
        return [*self.screen.history.top, *(self.screen.buffer[y] for y in range(self.screen.lines))]

    @property
    def text(self):
        return "\n".join("".join(row[x].data for x in range(80)).rstrip() for row in self.rows).rstrip()

    def read(self, timeout=120):
        data = self.child.read_nonblocking(65536, timeout)
        self.raw += data
        self._stream.feed(data)

    def wait(self, pattern):
        try:
            while not (match := re.search(pattern, self.text, re.DOTALL)):
                self.read()
        except (pexpect.EOF, pexpect.TIMEOUT):
            pytest.fail(f"{pattern!r} never appeared in:\n{self.text}")
        return match

    def wait_for_reply(self):
        """Only while a reply is under way does the terminal have whole lines on and its echo off."""
        while termios.tcgetattr(self.child.child_fd)[3] & (termios.ICANON | termios.ECHO) != termios.ICANON:
            with contextlib.suppress(pexpect.TIMEOUT):
                self.read(0.01)

    def enter(self, keys):
        """Types at an empty prompt, and returns what is on the screen from there to the next one."""
        start = len(self.wait(r"\A(.*)>>>\Z")[1])
        self.child.send(keys + "\r")
        return self.wait(rf"\A.{{{start}}}(>>>.*)\n>>>\Z")[1].rstrip()

    def said(self):
        self.enter("/save! said.json")
        return [message["content"] for message in json.loads((self.folder / "said.json").read_text())["messages"]]

    def status(self):
        with pytest.raises(pexpect.EOF):  # noqa: PT012
            while True:
                self.read()
        return self.child.wait()


@pytest.fixture
def terminal(tmp_path):
    opened = []

    def start(*arguments, **options):
        opened.append(Terminal(arguments, tmp_path, **options))
        return opened[-1]

    yield start
    for each in opened:
        each.child.close(force=True)


def test_editing_several_lines_pasting_and_history(terminal, toy, tmp_path):
    chat = terminal("chat", toy("llama"), "--max-tokens", 1)
    assert re.search(r"\d+ prompt tokens \(0 cached\) at \d+/s, 1 new\n", chat.enter(f"ac{LEFT}b{CTRL_A}1 "))
    chat.enter(f"one{ALT_ENTER}\ttwo")
    chat.enter('"""\rthree\r\r/quit\r"""')
    chat.enter(PASTE.format("four\r\n\t/reset\r\n\x1b]0;title\x07[/bold]"))
    chat.child.send("discarded" + CTRL_C)
    chat.wait(r"discarded\n+>>>\Z")
    chat.enter(UP)
    pasted = "four\n\t/reset\n\x1b]0;title\x07[/bold]"
    assert chat.said()[::2] == ["1 abc", "one\n\ttwo", "three\n\n/quit", pasted, pasted]
    assert "\\x1b]0;title\\x07[/bold]" in chat.enter("/load said.json")
    assert chat.screen.title == ""
    chat.child.send(CTRL_D)
    assert chat.status() == 0
    assert stat.S_IMODE((tmp_path / "state/tokenloom/chat_history").stat().st_mode) == 0o600

    again = terminal("chat", toy("llama"), "--max-tokens", 1)
    again.wait(r">>>\Z")
    again.child.send(CTRL_R + "1 a")
    again.wait("1 abc")
    again.child.send("\r\r")
    again.wait(r"1 new.*>>>\Z")
    assert again.said()[0] == "1 abc"
    assert "Error: " in again.enter("/load nowhere")
    again.child.send("/quit\r")
    assert again.status() == 0


def test_ctrl_c_keeps_what_was_said_and_the_cache(terminal, smol_folder):
    chat = terminal("chat", smol_folder, "--temperature", 0, "--ignore-eos")
    chat.wait(r">>>\Z")
    chat.child.send("What is the capital of France?\r")
    chat.wait("The capital of France")
    chat.child.send("xyz" + CTRL_C)
    shown = chat.wait(r"France\?\n(.*)\nStopped after \d+ tokens at [\d.]+/s.\n+>>>\Z")[1]
    assert "xyz" not in shown
    assert chat.said()[1].split() == shown.split()
    chat.enter("/set ignore-eos off")
    chat.enter("/set max-tokens 3")
    assert int(re.search(r"\((\d+) cached\)", chat.enter("And of Spain?"))[1]) >= 37 + 3


def test_ctrl_c_before_the_first_token_leaves_the_message_to_retry(terminal, smol_folder):
    chat = terminal("chat", smol_folder, "--system", "word " * 7000)
    chat.wait(r">>>\Z")
    chat.child.send("Hi\r")
    chat.wait("Hi")
    chat.wait_for_reply()
    chat.child.send(CTRL_C)
    chat.wait(r"Stopped before any reply. /retry asks again.\n+>>>\Z")
    assert chat.said()[1:] == ["Hi"]


def test_holding_ctrl_c_down_never_ends_the_chat(terminal, toy):
    chat = terminal("chat", toy("llama"), "--max-tokens", 1)
    chat.enter("Hi")
    for _ in range(100):  # as keys, and as the signals that they become between two prompts
        chat.child.send(CTRL_C)
        chat.child.kill(signal.SIGINT)
        with contextlib.suppress(pexpect.TIMEOUT):
            chat.read(0.002)
    for _ in range(20):  # an interrupt discards keys that have not been read
        chat.child.send(f"{CTRL_U}/save said.json\r")
        with contextlib.suppress(pexpect.TIMEOUT):
            while "Saved" not in chat.text:
                chat.read(5)
            break
    assert "Saved 1 turn" in chat.text
    assert "To leave, press Ctrl-D" in chat.text


def test_markdown_is_rendered_and_the_terminal_is_left_as_it_was(terminal, toy):
    vocabulary = json.loads((toy("llama") / "tokenizer.json").read_text())["model"]["vocab"]
    chat = terminal("chat", toy("llama"), "--logit-bias", f"{vocabulary['<0x2A>']}=99", "--max-tokens", 3)
    assert chat.enter("Hi").split("\n")[1] == "─" * 79
    chat.child.send("/quit\r")
    assert chat.status() == 0
    assert chat.child.getecho()


def test_replies_go_to_a_file_while_the_editor_stays_on_the_terminal(terminal, toy, tmp_path):
    (letter,) = tokenloom.load_tokenizer(toy("gpt2")).encode("Z")
    chat = terminal("chat", toy("gpt2"), "--logit-bias", f"{letter}=99", "--max-tokens", 2, output="replies.txt")
    assert "2 new" in chat.enter("Hi")
    assert (tmp_path / "replies.txt").read_text() == "ZZ\n"


def test_a_reply_taller_than_the_screen_is_all_in_the_scrollback(terminal, toy):
    options = {"seed": 1, "max_tokens": 300, "temperature": 5, "top_k": 0, "top_p": 1}
    with tokenloom.load(toy("llama")) as model:
        wanted = ["▁the", "▁and", "▁world", "<0x0A>"]
        vocabulary = json.loads((toy("llama") / "tokenizer.json").read_text())["model"]["vocab"]
        options["logit_bias"] = {vocabulary[name]: 500 for name in wanted}
        expected = model.generate([{"role": "user", "content": "Hi"}], **options).text
    flags = [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in options.items()]
    lines = terminal("chat", toy("llama"), *flags, rows=8).enter("Hi").split("\n")[1:-2]
    assert len(lines) > 24
    assert " ".join(lines).split() == expected.split()


@pytest.mark.parametrize("flags", [[], ["--show-probabilities"]])
def test_the_models_escapes_are_spelled_out(terminal, toy, flags):
    (escape,) = tokenloom.load_tokenizer(toy("gpt2")).encode("\x1b")
    chat = terminal("chat", toy("gpt2"), "--logit-bias", f"{escape}=99", "--max-tokens", 2, *flags)
    assert chat.enter("Hi").split("\n")[1] == "\\x1b\\x1b"


def test_a_dumb_terminal_and_a_state_folder_that_cannot_be_written(terminal, toy, tmp_path):
    (tmp_path / "state").write_text("a file")
    chat = terminal("chat", toy("llama"), "--max-tokens", 2, TERM="dumb")
    assert "2 new" in chat.enter("Hi")
    assert "will not be remembered" in chat.text
    assert "\x1b" not in chat.raw


def test_tokens_take_the_colour_of_their_probability(terminal, smol_folder):
    prompt = "The capital of France is"
    arguments = ["generate", smol_folder, prompt, "--raw", "--seed", 2, "--max-tokens", 12, "--show-probabilities"]
    arguments += ["--stop", " the moon", "--logprobs", 8]  # " the" is held back, and the candidates need two lines
    with tokenloom.load(smol_folder) as model:
        reply = model.generate(prompt, seed=2, max_tokens=12, temperature=0.8, top_k=40, top_p=0.95, logprobs=0)
    expected = []
    for token in reply.tokens:
        p = math.exp(token.logprob)
        expected += ["green" if p >= 0.7 else "brown" if p >= 0.3 else "magenta" if p >= 0.1 else "red"] * len(
            token.text
        )
    assert len(set(expected)) > 2

    coloured, plain = terminal(*arguments), terminal(*arguments, NO_COLOR="1")
    assert coloured.status() == plain.status() == 0
    assert [coloured.rows[0][x].fg for x in range(len(reply.text))] == expected
    assert "\x1b" not in plain.raw
    assert max(map(len, plain.raw.splitlines()[:-1])) <= 80
    assert coloured.text.split("\n")[3:30] == plain.text.split("\n")[2:29]
