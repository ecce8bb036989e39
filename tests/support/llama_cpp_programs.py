"""Runs llama.cpp's own programs on a file."""

import json
import shutil
import subprocess

import numpy as np
import pytest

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
