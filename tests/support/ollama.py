"""Ollama's folders of models: written here, or by a real Ollama on loopback, which never pulls."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.server import eventually

MEDIA_TYPE = "application/vnd.ollama.image."


def write_blob(store, content):
    data = content.read_bytes() if isinstance(content, Path) else content
    data = data if isinstance(data, bytes) else (data if isinstance(data, str) else json.dumps(data)).encode()
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(data)
    return {"digest": f"sha256:{digest}", "size": len(data)}


def write_model(store, place="registry.ollama.ai/library/toy/latest", config=(), **layers):
    """Each layer is a file, bytes, text or JSON, under the last word of its media type. Returns the manifest."""
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": write_blob(store, {"model_format": "gguf", **dict(config)}),
        "layers": [{"mediaType": MEDIA_TYPE + kind, **write_blob(store, content)} for kind, content in layers.items()],
    }
    (path := store / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.home, self.store = home, home / "models"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_MODELS": str(self.store)}
        self.environment |= {"OLLAMA_HOST": self.address, "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "2048"}

    def run(self, *arguments):
        return subprocess.run(["ollama", *map(str, arguments)], env=self.environment, capture_output=True, text=True)

    def create(self, name, source, lines=""):
        assert source.exists()  # or Ollama would take it for a name to pull
        (modelfile := self.home / "Modelfile").write_text(f"FROM {source}\n{lines}")
        result = self.run("create", name, "-f", modelfile)
        assert not result.returncode, result.stderr

    def post(self, path, body):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.address}/api/{path}", json.dumps(body | {"stream": False}).encode()) as reply:
            return json.load(reply)

    def prompt(self, name, messages, **fields):
        body = {"model": name, "messages": messages, "truncate": False, "options": {"num_thread": 1}, **fields}
        return self.post("chat", body | {"_debug_render_only": True})["_debug_info"]["rendered_template"]


@contextmanager
def real_ollama(config, home):
    if not config.getoption("full"):
        pytest.skip("needs --full")
    if not shutil.which("ollama"):
        pytest.skip("ollama is not installed")
    ollama = Ollama(home)
    with (
        (home / "log").open("wb") as log,
        subprocess.Popen(["ollama", "serve"], env=ollama.environment, stdout=log, stderr=log) as process,
    ):
        try:
            eventually(lambda: not ollama.run("list").returncode)
            yield ollama
        finally:
            process.terminate()
