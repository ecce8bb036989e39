"""Starting the server, and who may call it."""

import asyncio
import subprocess
import sys
from urllib.parse import urlsplit

import openai
import pytest
from support.server import send, serving

from tokenloom.api.openai.routes import openai_api
from tokenloom.server.access import AccessMiddleware
from tokenloom.server.config import ServerConfig

OPENAI = openai_api()
KEY = {"Authorization": "Bearer sesame"}
FRIEND = "https://friend.example"
ASK = {"prompt": "Hello", "max_tokens": 1}


@pytest.fixture(scope="module")
def guarded(toy):
    flags = ["--served-name", "org/toy", "--allow-origin", FRIEND, "--allow-host", "proxy.example"]
    with serving(toy("gpt2"), *flags, env={"TOKENLOOM_API_KEY": "sesame"}) as url:
        yield url


@pytest.mark.parametrize("given", ["", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "Bearer s\xe9same"])
def test_the_key_guards_all_but_health_and_the_page(guarded, given):
    for path in [*OPENAI.posts, "/v1/models", "/v1/models/org/toy", "/metrics", "/nowhere"]:
        status, _, body = send(guarded, path, ASK if path in OPENAI.posts else None, {"Authorization": given})
        assert (status, body["error"]["code"]) == (401, "invalid_api_key")
    assert [send(guarded, path)[0] for path in ("/health", "/")] == [200, 200]


def test_the_page_has_a_strict_policy_and_no_way_out_of_its_folder(guarded):
    _, headers, _ = send(guarded, "/")
    assert headers["Content-Type"].startswith("text/html")
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    for path in ("/page/../app.py", "/page/..%2Fapp.py", "/page/../metrics", "/page/missing.js"):
        assert send(guarded, path)[0] == 404


def test_a_served_name_must_be_matched(guarded):
    with openai.OpenAI(base_url=f"{guarded}/v1", api_key="sesame") as client:
        assert client.completions.create(model="org/toy", **ASK).model == client.models.retrieve("org/toy").id
        with pytest.raises(openai.NotFoundError, match="org/toy"):
            client.completions.create(model="gpt-4", **ASK)
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat.completions.create(model="org/toy", messages=[{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1", f"{FRIEND}.example"])
def test_other_sites_are_refused(toy_server, guarded, origin):
    for url in (toy_server, guarded):
        for method in ("POST", "OPTIONS"):
            status, headers, _ = send(url, "/v1/completions", ASK, {"Origin": origin} | KEY, method)
            assert (status, headers["Access-Control-Allow-Origin"]) == (403, None)
    assert send(toy_server, "/v1/completions", ASK, {"Origin": toy_server})[0] == 200


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"])
def test_forms_are_refused(toy_server, kind):
    assert send(toy_server, "/v1/completions", ASK, {"Content-Type": kind})[0] == 415


def test_an_allowed_site_can_read_replies_and_errors(guarded):
    asking = {"Origin": FRIEND, "Access-Control-Request-Headers": "authorization,content-type"}
    status, headers, _ = send(guarded, "/v1/completions", None, asking, "OPTIONS")
    assert (status, headers["Access-Control-Allow-Headers"]) == (204, "authorization,content-type")
    for body, key, expected in [(ASK, KEY, 200), (ASK | {"stream": True}, KEY, 200), ({}, KEY, 400), (ASK, {}, 401)]:
        status, headers, _ = send(guarded, "/v1/completions", body, {"Origin": FRIEND} | key)
        assert (status, headers["Access-Control-Allow-Origin"]) == (expected, FRIEND)


def test_the_host_header_is_checked(toy_server, guarded):
    hosts = {"localhost:1": 200, "[::1]:80": 200, "127.0.0.1": 200, "localhost.example": 403, "proxy.example": 403}
    assert {host: send(toy_server, "/health", None, {"Host": host})[0] for host in hosts} == hosts
    assert send(guarded, "/health", None, {"Host": "Proxy.example:443"})[0] == 200


@pytest.mark.parametrize(("allowed", "passes"), [((), True), (("box",), True), (("other",), False)])
def test_beyond_loopback_any_host_passes_unless_some_are_named(allowed, passes):
    reached = []

    async def note(*arguments):
        reached.append(len(arguments) == 3)

    scope = {"type": "http", "method": "GET", "path": "/health", "headers": [(b"host", b"box:8000")]}
    asyncio.run(AccessMiddleware([(OPENAI, note)], ServerConfig(host="0.0.0.0", allow_host=allowed))(scope, None, note))
    assert reached[0] == passes


def test_a_wider_host_without_a_key_is_refused_unless_that_is_meant(monkeypatch):
    from tokenloom.cli.serve import serve
    from tokenloom.errors import ArgumentError

    def stop(config):
        raise InterruptedError

    monkeypatch.setattr("tokenloom.server.listener.listen", stop)
    monkeypatch.delenv("TOKENLOOM_API_KEY", raising=False)
    for flags in ("--host=:: --api-key=k", "--host=0.0.0.0 --no-api-key", "--host=::1", "--no-api-key", ""):
        with pytest.raises(InterruptedError):
            serve.main(["model", *flags.split()], standalone_mode=False)
    monkeypatch.setenv("TOKENLOOM_API_KEY", "")  # as a variable that a script forgot to set leaves it
    for host in ("0.0.0.0", "", "::", "0", "llm.example.com"):
        with pytest.raises(ArgumentError, match=r"Set --api-key.*--no-api-key"):
            serve.main(["model", f"--host={host}"], standalone_mode=False)
    with pytest.raises(ArgumentError, match="contradicts the key"):
        serve.main(["model", "--api-key=k", "--no-api-key"], standalone_mode=False)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--port={port}", "is in use"), ("--api-key=", "--api-key must"), ("--allow-origin=example.com", "no path")],
)
def test_mistakes_at_the_start_are_one_line(toy, toy_server, flag, message):
    flag = flag.format(port=urlsplit(toy_server).port)
    result = subprocess.run([sys.executable, "-m", "tokenloom", "serve", toy("llama"), flag], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (2, b"", 1)
    assert message in result.stderr.decode()
