"""Batch jobs, run in this process or another, and what their results should be."""

import json
import subprocess
import sys
import time

from support.commands import run_command

PROMPTS = ["Hello, world", 'She said "weave"; he wove', "Ünïcode ☃ too", "1, 2, 3", "The quick brown"]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(path, count):
    """Rows of different lengths, so that they end out of order."""
    rows = [{"id": f"r{n}", "prompt": f"{PROMPTS[n % 5]} {n}", "max_tokens": 1 + n * 7 % 23} for n in range(count)]
    return write_rows(path, rows)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def batch(model, source, output, *flags, **options):
    """The exit status."""
    return run_command(["batch", model, source, "-o", output, "--threads", 1, *flags], **options)


def start(model, source, output, *flags, **options):
    command = [sys.executable, "-m", "tokenloom", "batch", model, source, "-o", output, *flags]
    return subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, **options)


def wait_for_lines(process, path, count):
    while count_lines(path) < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def record(id, completion):
    usage = {name: getattr(completion.usage, name) for name in ("prompt_tokens", "completion_tokens")}
    names = ("text", "finish_reason", "seed", "token_ids")
    return {"id": id, "usage": usage, **{name: getattr(completion, name) for name in names}}


def answers(path):
    """The results, without the fields that join them to their rows. A failure keeps its line."""
    return [
        {name: each[name] for name in each.keys() - {"row", "checksum", "error" in each or "line"}}
        for each in read(path)
    ]
