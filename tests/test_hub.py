"""Hub ids, against a small stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from support import toys

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, files = urlsplit(self.path).path, self.server.files
        self.server.requests.append(f"{self.command} {path}")
        entries = [
            {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for n, d in files.items()
        ]
        if path.startswith("/api/models/owner/toy/tree"):
            body = json.dumps(entries).encode()
        elif path.startswith("/api/models/owner/toy"):
            body = json.dumps(
                {"id": "owner/toy", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            ).encode()
        else:
            body = files.get(path.rsplit("/", 1)[1]) if path.startswith("/owner/toy/resolve/") else None
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(copy_of, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = copy_of("llama3")
        server.requests = []
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}

        def run(script, **more):
            server.files = {path.name: path.read_bytes() for path in server.folder.iterdir()} | {
                "pytorch_model.bin": b"large"
            }
            server.requests.clear()
            command = [sys.executable, "-c", f"import tokenloom; {script}"]
            return subprocess.run(command, env=environment | more, capture_output=True, text=True, cwd=tmp_path)

        server.run = run
        server.downloads = lambda: {r.rsplit("/", 1)[1] for r in server.requests if r.startswith("GET /owner")}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_files_needed_are_fetched_and_only_once(hub):
    assert hub.run("tokenloom.load_tokenizer('owner/toy')").returncode == 0
    small = hub.downloads()
    assert not any(name.endswith(".safetensors") for name in small)

    first = hub.run("print(tokenloom.load('owner/toy').info.family)")
    assert (first.stdout, "100%" in first.stderr) == ("llama\n", True)
    assert small | hub.downloads() == {path.name for path in hub.folder.iterdir()}

    again = hub.run("import sys; tokenloom.load('owner/toy'); print('huggingface_hub' in sys.modules)")
    assert (again.stdout, again.stderr, hub.requests) == ("False\n", "", [])

    assert hub.run("tokenloom.load('owner/toy', revision='main')").returncode == 0
    assert (bool(hub.requests), hub.downloads()) == (True, set())
    assert hub.run("tokenloom.load('owner/toy', revision='main')", HF_HUB_OFFLINE="1").returncode == 0


def test_an_unknown_family_is_refused_before_its_weights_are_fetched(hub):
    toys.edit_json(hub.folder / "config.json", model_type="mamba")
    assert "'mamba'" in hub.run("tokenloom.load('owner/toy')").stderr
    assert not any(name.endswith(".safetensors") for name in hub.downloads())


@pytest.mark.parametrize("environment", [{}, {"HF_HUB_OFFLINE": "1"}])
def test_a_model_that_cannot_be_had(hub, environment):
    last_line = hub.run("tokenloom.load('owner/other')", **environment).stderr.splitlines()[-1]
    assert "CheckpointError: 'owner/other' is not a file or folder, and could not be fetched" in last_line
