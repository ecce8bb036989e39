"""Really starts `tokenloom serve`, on a free loopback port."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager


class Served(str):
    """The base URL, without /v1. `process` is the server, and `log()` what it has written to stderr."""


@contextmanager
def serving(model, *flags, env=None, launcher=("-m", "tokenloom")):
    """`launcher` is what Python is asked to run. One thread unless `flags` say otherwise."""
    command = [sys.executable, *launcher, "serve", str(model), "--port", "0", "--threads", "1", *map(str, flags)]
    environment = {name: value for name, value in os.environ.items() if name != "TOKENLOOM_API_KEY"} | (env or {})
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment) as process,
    ):

        def log():
            return os.pread(errors.fileno(), 2**20, 0).decode()

        try:
            line = process.stdout.readline()
            assert line.startswith("Serving "), log()
            served = Served(line.split()[-1])
            served.process, served.log = process, log
            yield served
        finally:
            process.kill()
