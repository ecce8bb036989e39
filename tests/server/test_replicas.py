"""The replicas and the nginx config of docs/replicas.md, taken from that page. Only the model and the ports differ."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from support import manual, rigged_server
from support.server import eventually, metric, send, serving

NGINX = shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
pytestmark = pytest.mark.skipif(not NGINX, reason="no nginx")

COMMANDS, CONFIG = manual.run_by(__file__, "replicas.md")
KEY = re.search(r"TOKENLOOM_API_KEY=(\S+)", COMMANDS)[1]
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
HOST = re.search(r"server_name (\S+);", CONFIG)[1] + ":8080"
CLIENT = AUTHORISED | {"Host": HOST, "Content-Type": "application/json"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "max_tokens": 8, "ignore_eos": True}
PATH = "/v1/chat/completions"


@contextmanager
def nginx(config, folder):
    """It keeps all its files in `folder`, so it needs no privileges."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    paths = "".join(f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = config.replace("127.0.0.1:8080", f"127.0.0.1:{address[1]}")
    (folder / "nginx.conf").write_text(f"daemon off; pid pid; events {{}} http {{ access_log off; {paths} {config} }}")
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(lambda: (folder / "pid").exists() or process.poll() is not None)
            assert process.poll() is None
            yield f"http://127.0.0.1:{address[1]}"
        finally:
            process.terminate()


@pytest.fixture
def cluster(toy, tmp_path):
    """The balancer's URL, and the replicas'."""
    with ExitStack() as stack:
        config, replicas = CONFIG, []
        for port, flags in re.findall(r"tokenloom serve MODEL --port (\d+) (.*) &", COMMANDS):
            options = {"env": {"TOKENLOOM_API_KEY": KEY}, "launcher": [rigged_server.__file__]}
            replicas.append(stack.enter_context(serving(toy("llama"), *shlex.split(flags), **options)))
            config = config.replace(f"127.0.0.1:{port} ", f"{urlsplit(replicas[-1]).netloc} ")
        yield stack.enter_context(nginx(config, tmp_path)), replicas


def counts(replicas, name, **labels):
    return [metric(replica, name, AUTHORISED, **labels) for replica in replicas]


def ask(url, chat=None, **fields):
    status, _, reply = send(url, PATH, CHAT | fields, CLIENT | ({"X-Chat-Id": chat} if chat else {}))
    assert status == 200, reply
    return reply


@contextmanager
def slow_stream(url, tokens):
    """A response whose first event has been read. Each token takes a tenth of a second."""
    body = CHAT | {"seed": rigged_server.SLOW, "max_tokens": tokens, "stream": True}
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
        connection.request("POST", PATH, json.dumps(body), CLIENT | {"X-Chat-Id": "slow"})
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data: ")
            yield response


def check_access(url):
    assert send(url, "/health", headers={"Host": HOST})[2] == {"status": "ok"}
    assert send(url, PATH, CHAT, {"Host": HOST})[0] == 401
    assert send(url, PATH, CHAT, CLIENT | {"Host": "other.example.com"})[0] == 403
    assert send(url, PATH, CHAT, CLIENT | {"Origin": f"http://{HOST}"})[0] == 200
    ask(url, user="x" * 2_000_000)  # past nginx's own default limit


def check_spread(url, replicas):
    before = counts(replicas, "requests_total", status="200")
    choices = [ask(url, logprobs=True)["choices"] for _ in range(40)]
    assert all(new > old for new, old in zip(counts(replicas, "requests_total", status="200"), before, strict=True))
    assert choices == choices[:1] * 40


def check_chats_stay(url):
    for chat in "abcdefghijklmnop":
        messages = [{"role": "user", "content": chat * 40}]
        first = ask(url, chat, messages=messages)["usage"]
        messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "And?"}]
        second = ask(url, chat, messages=messages)["usage"]
        assert second["prompt_tokens_details"]["cached_tokens"] >= first["prompt_tokens"] - 8


def check_stored_responses_stay(url):
    """With no X-Chat-Id, they all go to one replica."""
    for headers in ({}, *({"X-Chat-Id": chat} for chat in "abcd")):
        body = {"input": "Hi", "max_output_tokens": 1}
        for _ in range(6):
            status, _, reply = send(url, "/v1/responses", body, CLIENT | headers)
            assert status == send(url, f"/v1/responses/{reply['id']}", headers=CLIENT | headers)[0] == 200
            body["previous_response_id"] = reply["id"]


def check_streaming_and_hanging_up(url, replicas):
    with slow_stream(url, 600):
        assert sum(counts(replicas, "requests_open")) == 1
    eventually(lambda: sum(counts(replicas, "requests_total", status="499")) == 1)


def check_draining(url, replicas):
    """The replica that was hung up on is the one that has this chat."""
    (busy,) = (each for each in replicas if metric(each, "requests_total", AUTHORISED, status="499"))
    expected = ask(url, "slow")["choices"]
    with slow_stream(url, 15) as response:
        busy.process.terminate()
        assert ask(url, "slow")["choices"] == expected
        rest = response.read()
    assert b'"finish_reason":"length"' in rest
    assert rest.endswith(b"data: [DONE]\n\n")
    assert busy.process.wait() == 0
    assert ask(url, "slow")["choices"] == expected


def test_two_replicas_behind_nginx(cluster):
    """One test, so that the servers start once."""
    url, replicas = cluster
    check_access(url)
    check_spread(url, replicas)
    check_chats_stay(url)
    check_stored_responses_stay(url)
    check_streaming_and_hanging_up(url, replicas)
    check_draining(url, replicas)


def test_a_request_whose_replica_dies_is_answered_by_the_other(cluster):
    url, replicas = cluster
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(ask, url, seed=rigged_server.SLOW, max_tokens=30)
        eventually(lambda: 1 in counts(replicas, "requests_open"))
        dying, other = replicas if counts(replicas, "requests_open")[0] else replicas[::-1]
        dying.process.kill()
        assert asked.result()["usage"]["completion_tokens"] == 30
    assert counts([other], "completion_tokens_total") == [30]
