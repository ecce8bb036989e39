"""Really starts `tokenloom serve`, on a free loopback port."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families


class Served(str):
    """The base URL, without /v1. `process` is the server, and `log()` what it has written to stderr."""


@contextmanager
def serving(model, *flags, env=None, launcher=("-m", "tokenloom"), port=0):
    """`launcher` is what Python is asked to run. One thread unless `flags` say otherwise."""
    command = [sys.executable, *launcher, "serve", str(model), "--port", str(port), "--threads", "1", *map(str, flags)]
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


@contextmanager
def app_of(source, keys=(), **options):
    """The ASGI app of a server in this process, and its one Model."""
    from tokenloom.loading.options import LoadOptions
    from tokenloom.server.app import create_app
    from tokenloom.server.config import ServerConfig
    from tokenloom.server.models import ServedModels

    config = ServerConfig(api_key=tuple(keys))
    with closing(ServedModels({"toy": LoadOptions(source, threads=1, **options)}, config)) as models:
        models.start()
        yield create_app(models, config), models._loaded()[0]


def send(url, path, body=None, headers=None, method=None):
    """(status, headers, JSON or text). A body that is not bytes is sent as JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request(method or ("GET" if data is None else "POST"), path, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.headers.get("Content-Type") == "application/json"
    return response.status, response.headers, json.loads(text) if is_json else text


def connect(url):
    """A socket that takes in little, so that the server soon notices when it is not read."""
    connection = socket.socket()
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((urlsplit(url).hostname, urlsplit(url).port))
    return connection


def head(path, framing):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{framing}\r\n\r\n".encode()


def begin(url, body, path="/v1/completions"):
    """Sends a request, and returns its socket unread."""
    data, connection = json.dumps(body).encode(), connect(url)
    connection.sendall(head(path, f"Content-Length: {len(data)}") + data)
    return connection


def metric(url, name, headers=None, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(send(url, "/metrics", headers=headers)[2])
    samples = [each for family in families for each in family.samples]
    names = (name, f"tokenloom_{name}")
    return sum(each.value for each in samples if each.name in names and labels.items() <= each.labels.items())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_idle(url):
    names = ("requests_open", "sequences_running", "sequences_waiting", "cache_pages_held")
    return not any(metric(url, name) for name in names)
