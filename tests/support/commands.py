"""Runs the `tokenloom` command, in a process of its own or in this one."""

import io
import json
import subprocess
import sys
import warnings
from unittest import mock

from tokenloom.cli import group

COMMAND = [sys.executable, "-m", "tokenloom"]


def run(*arguments, stdin=b"", **options):
    result = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, **options)
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def run_json(*arguments, **options):
    status, out, err = run(*arguments, "--json", **options)
    assert status == 0, err
    return json.loads(out)


def run_command(arguments, stdin=b""):
    """The exit status. It runs in this process, which saves the imports."""
    with (
        mock.patch.object(sys, "argv", ["tokenloom", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)))),
        mock.patch.object(warnings, "showwarning"),  # the command sets its own
    ):
        return group.run()
