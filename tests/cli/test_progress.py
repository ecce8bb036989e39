import os
import pty
import sys

import pyte

from tokenloom.cli import progress
from tokenloom.system.terminal import note


def test_a_log_gets_an_occasional_line(monkeypatch, capsys):
    clock = [0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    with progress.ProgressReporter("rows") as report:
        for clock[0] in range(40):
            report("Task", clock[0], 100)
    assert capsys.readouterr() == ("", "Task: 15/100, 1 rows/s, 1:25 left\nTask: 30/100, 1 rows/s, 1:10 left\n")


def test_a_terminal_gets_a_bar_that_warnings_pass_above_and_that_leaves_nothing(monkeypatch):
    reader, writer = pty.openpty()
    stream = pyte.ByteStream(screen := pyte.Screen(80, 5))

    def shown():
        os.write(writer, b"\0")
        while not (data := os.read(reader, 10_000)).endswith(b"\0"):
            stream.feed(data)
        stream.feed(data)
        return [line.strip() for line in screen.display if line.strip()]

    with open(writer, "w", encoding="utf-8") as terminal, open(reader), monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", terminal)
        with progress.ProgressReporter() as report:
            report("Task", 50, 100)
            note("Warning: [bold] \x1b[2J")
            warning, bar = shown()
            assert (bar[:6], bar[-7:], screen.cursor.hidden) == ("Task ━", " 50/100", False)
        assert shown() == [warning] == ["Warning: [bold] \\x1b[2J"]
