"""Runs the `tokenloom` command in this process, which saves its imports."""

import io
import sys
import warnings
from unittest import mock

from tokenloom.cli import group


def run_command(arguments, stdin=b""):
    """The exit status."""
    with (
        mock.patch.object(sys, "argv", ["tokenloom", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)))),
        mock.patch.object(warnings, "showwarning"),  # the command sets its own
    ):
        return group.run()
