"""A small stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, files = urlsplit(self.path).path, self.server.files
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.server.requests.append(f"{'RANGE' if part else self.command} {path}")
        entries = [
            {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for n, d in files.items()
        ]
        if path.startswith("/api/models/owner/toy/tree"):
            body = json.dumps(entries).encode()
        elif path.startswith("/api/models/owner/toy"):
            body = json.dumps(
                {"id": "owner/toy", "sha": self.server.commit, "siblings": [{"rfilename": n} for n in files]}
            ).encode()
        else:
            body = files.get(unquote(path).split("/", 5)[5]) if path.startswith("/owner/toy/resolve/") else None
        if path.startswith("/store/"):
            body = None if "Authorization" in self.headers else files[path.removeprefix("/store/")]
        elif self.server.has_store and body and path.endswith(".gguf"):
            return self.redirect(path.rpartition("/")[2], body)
        if path.endswith(self.server.withheld):
            body = None
        status = 200 if body is not None else 403 if path.endswith(self.server.withheld) else 404
        if part and body:
            status, body = (206, body[int(part[1]) : int(part[2]) + 1]) if self.server.has_ranges else (500, b"")
            self.server.bytes_in_ranges += len(body)
        self.send_response(status)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def redirect(self, name, body):
        """As the hub does for a large file, to a host that must not see the token."""
        self.send_response(302)
        self.send_header("Location", f"http://localhost:{self.server.server_port}/store/{name}")
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Linked-Etag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Linked-Size", str(len(body)))
        self.send_header("Content-Length", "0")
        self.end_headers()
        return b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@contextmanager
def stand_in(folder, tmp_path):
    """Serves `folder` as owner/toy. Its `run` takes a script, and `command` the arguments of `tokenloom`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = folder
        server.requests, server.commit, server.withheld = [], "c" * 40, ()
        server.has_ranges, server.has_store, server.bytes_in_ranges = True, False, 0
        server.unwanted = {"pytorch_model.bin": b"large"}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}

        def python(arguments, more):
            paths = [path for path in server.folder.rglob("*") if path.is_file()]
            server.files = {str(path.relative_to(server.folder)): path.read_bytes() for path in paths} | server.unwanted
            server.requests.clear()
            command = [sys.executable, *arguments]
            streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
            return subprocess.run(command, env=environment | more, cwd=tmp_path, **streams)

        server.run = lambda script, **more: python(["-c", f"import tokenloom; {script}"], more)
        server.command = lambda *arguments, **more: python(["-m", "tokenloom", *arguments], more)
        server.environment = environment
        server.downloads = lambda: {r.rsplit("/", 1)[1] for r in server.requests if r.startswith("GET /owner")}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
