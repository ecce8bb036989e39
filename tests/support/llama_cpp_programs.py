"""Runs llama.cpp's own programs on a file."""

import json
import re
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from support.server import eventually

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="llama.cpp's programs are not on PATH"
)


def run(program, *arguments):
    done = subprocess.run([f"llama-{program}", *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stderr[-2000:]
    return done.stdout + done.stderr


def token_ids(path, text):
    (file := path.with_suffix(".txt")).write_bytes(text.encode())
    command = ["llama-tokenize", "-m", path, "-f", file, "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def log_likelihoods(path, text, window):
    """The first window's ids, and the log-probabilities after each token of its second half but the last."""
    (file := path.with_suffix(".txt")).write_text(text)
    saved, sizes = path.with_suffix(".logits"), ("-c", window, "-b", window, "--chunks", 1, "-t", 1)
    run("perplexity", "-m", path, "-f", file, "--kl-divergence-base", saved, *sizes, "--no-warmup", "--fit", "off")
    data = saved.read_bytes()
    _, vocabulary, _, *ids = np.frombuffer(data, "<i4", 3 + window, 8).tolist()
    row = np.dtype([("scale", "<f4"), ("least", "<f4"), ("steps", "<u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, row, offset=20 + 4 * window)
    return ids, rows["least"][:, None] + rows["scale"][:, None] * rows["steps"][:, :vocabulary]


def importance(path):
    (file := path.with_suffix(".txt")).write_text("The quick brown fox jumps over the lazy dog. " * 12)
    sizes = "-c", 32, "-b", 32, "--chunks", 2, "-t", 1
    run("imatrix", "-m", path, "-f", file, "-o", saved := path.with_name("importance.gguf"), *sizes, "--fit", "off")
    return saved


def planned_types(path, importance, mix):
    """The type that llama-quantize would give each tensor that has several rows."""
    log = run("quantize", "--dry-run", "--imatrix", importance, path, mix)
    lines = re.findall(r"\] +(\S+) +- \[ *\d+, *(\d+),.*type = +(\w+),(?:.*MiB \((\w+)\))?", log)
    return {name: (new or old).upper() for name, rows, old, new in lines if rows != "1"}


@contextmanager
def server(path):
    """Yields a function that asks llama-server, on loopback, for an endpoint's JSON."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(endpoint, body=None):
        with opener.open(f"http://127.0.0.1:{port}/{endpoint}", body and json.dumps(body).encode()) as reply:
            return json.load(reply)

    def is_up():
        assert process.poll() is None
        with suppress(OSError):
            return ask("health")

    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "--offline"]
    with subprocess.Popen([*command, "-c", "512", "--fit", "off"], stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_up)
            yield ask
        finally:
            process.kill()
