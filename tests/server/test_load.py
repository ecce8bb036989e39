"""Many clients, and those that hang up, stall or are cut off."""

import asyncio
import signal
import time
from contextlib import ExitStack, suppress

import openai
import pytest
from support import toys
from support.rigged_server import CRAWLING, SLOW
from support.server import begin, connect, eventually, head, is_idle, metric, send, serving
from support.steps import engine_of

from tokenloom.backends.cpu.backend import STEP_TOKENS
from tokenloom.engine.scheduler import SchedulingPolicy
from tokenloom.server.config import MAX_BODY_BYTES

PATH = "/v1/completions"
SHORT = {"prompt": "Hello", "max_tokens": 2}
ENDLESS = {"prompt": "Hello", "seed": SLOW, "ignore_eos": True, "speculate": False}  # over a minute
LONG_PROMPT = {"prompt": [CRAWLING] * 690}  # over five minutes


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(2**16), b""))


def stream_ends(connection):
    read = b""
    while b"data: [DONE]" not in read and (more := connection.recv(2**16)):
        read = read[-20:] + more
    return b"data: [DONE]" in read


def test_a_hundred_at_once_equal_their_solo_answers(toy_server, model):
    def request(index):
        prompt = [1, *toys.random_ids(20 + index % 3 * 30, index % 4), *toys.random_ids(index % 7, index)]
        return {"prompt": prompt, "seed": index, "max_tokens": 10 + index % 40, "logprobs": 0}

    async def ask(client, index):
        if index % 10 == 9:
            endless = request(index) | {"max_tokens": 500, "n": 8, "extra_body": {"ignore_eos": True}}
            async with await client.completions.create(model="any", stream=True, **endless) as stream:
                return await anext(stream)
        reply = await client.completions.create(model="any", stream=index % 2 == 0, **request(index))
        parts = reply.choices if index % 2 else [chunk.choices[0] async for chunk in reply]
        return "".join(part.text for part in parts), [each for part in parts for each in part.logprobs.token_logprobs]

    async def ask_all():
        async with openai.AsyncOpenAI(base_url=f"{toy_server}/v1", api_key="none", max_retries=0) as client:
            return await asyncio.gather(*(ask(client, index) for index in range(100)))

    dropped = metric(toy_server, "requests_total", status="499")
    for index, answer in enumerate(asyncio.run(ask_all())):
        if index % 10 != 9:
            solo = model.generate(**request(index))
            assert answer == (solo.text, [token.logprob for token in solo.tokens])
    eventually(lambda: is_idle(toy_server))
    assert metric(toy_server, "requests_total", status="499") > dropped


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body", [ENDLESS, LONG_PROMPT, LONG_PROMPT | {"echo": True, "logprobs": 1}], ids=["decoding", "prompt", "scoring"]
)
def test_hanging_up_stops_the_work(toy_server, body, stream):
    dropped = metric(toy_server, "requests_total", status="499")
    with begin(toy_server, body | {"stream": stream}):
        eventually(lambda: metric(toy_server, "cache_pages_held"))
    eventually(lambda: is_idle(toy_server), 30)
    assert metric(toy_server, "requests_total", status="499") == dropped + 1
    assert send(toy_server, PATH, SHORT)[0] == 200


def test_two_hundred_abandoned_prompts_leave_the_queue(toy_server):
    """Their work would take eighteen hours."""
    with begin(toy_server, LONG_PROMPT):
        eventually(lambda: metric(toy_server, "sequences_running"))
        with ExitStack() as queued:
            for index in range(199):
                queued.enter_context(begin(toy_server, {"prompt": [CRAWLING, index] * 340, "stream": index % 2 == 0}))
            eventually(lambda: metric(toy_server, "sequences_waiting") == 199)
        eventually(lambda: metric(toy_server, "sequences_waiting") == 0)
        assert metric(toy_server, "sequences_running") == 1
    assert send(toy_server, PATH, SHORT)[0] == 200
    eventually(lambda: is_idle(toy_server))


def test_a_long_prompt_is_read_in_small_chunks_only_while_others_decode(model, monkeypatch):
    engine, sizes = engine_of(model), []
    step = engine.backend.step
    monkeypatch.setattr(engine.backend, "step", lambda batch: sizes.append([w.count for w in batch]) or step(batch))
    engine.set_policy(SchedulingPolicy(prefill_chunk=100))
    with model.stream([1], ignore_eos=True, speculate=False) as running:
        next(running)
        model.generate(toys.random_ids(250), max_tokens=1)
    model.generate(toys.random_ids(600, seed=1), max_tokens=1)
    assert sizes == [[1], [1, 100], [1, 100], [1, 50], [STEP_TOKENS], [600 - STEP_TOKENS]]


def test_large_bodies(toy_server):
    status, _, body = send(toy_server, PATH, b" " * (MAX_BODY_BYTES + 1))
    assert (status, set(body["error"])) == (413, {"message", "type", "param", "code"})
    with connect(toy_server) as announced:
        announced.sendall(head(PATH, f"Content-Length: {10**12}"))
        assert announced.recv(12) == b"HTTP/1.1 413"
    with connect(toy_server) as endless:
        endless.sendall(head(PATH, "Transfer-Encoding: chunked"))
        with suppress(ConnectionError):
            endless.sendall((b"100000\r\n" + b" " * 0x100000 + b"\r\n") * 5)
        assert endless.recv(12) == b"HTTP/1.1 413"
    assert is_idle(toy_server)


@pytest.fixture(scope="module")
def strict(start_rigged):
    with start_rigged("--max-requests", 2, "--client-timeout", 1) as url:
        yield url


def test_a_full_queue_gets_a_429(strict):
    with begin(strict, ENDLESS), begin(strict, ENDLESS):
        eventually(lambda: metric(strict, "sequences_running") == 2)
        status, headers, body = send(strict, PATH, SHORT)
        assert (status, headers["Retry-After"], body["error"]["code"]) == (429, "1", "rate_limit_exceeded")
        assert send(strict, "/health")[0] == 200
    eventually(lambda: is_idle(strict))
    assert send(strict, PATH, SHORT)[0] == 200


def test_a_client_that_stops_reading_holds_up_no_one_and_loses_its_place(strict):
    flood = {"prompt": "Hello", "n": 32, "logprobs": 20, "return_tokens": True, "ignore_eos": True, "stream": True}
    dropped = metric(strict, "requests_total", status="499")
    with begin(strict, flood):
        eventually(lambda: metric(strict, "sequences_running"))
        while metric(strict, "requests_total", status="499") == dropped:
            assert metric(strict, "requests_open") or metric(strict, "requests_total", status="499") > dropped
            assert send(strict, PATH, SHORT)[0] == 200
        eventually(lambda: is_idle(strict))


def test_clients_that_stop_sending_are_dropped(strict):
    with connect(strict) as silent, connect(strict) as in_head, connect(strict) as in_body:
        in_head.sendall(b"POST /v1/compl")
        in_body.sendall(head(PATH, "Content-Length: 100") + b"{")
        assert read_all(silent) == read_all(in_head) == b""
        assert read_all(in_body).startswith(b"HTTP/1.1 408")
    assert is_idle(strict)
    assert strict.log() == ""


def test_a_client_that_reads_slowly_but_steadily_is_kept(strict):
    """It reads 30 KB in each --client-timeout, as 1 KB a second does by default. The reply has megabytes."""
    flood = {"prompt": "Hello", "n": 32, "logprobs": 20, "return_tokens": True, "ignore_eos": True, "stream": True}
    with begin(strict, flood | {"max_tokens": 100}) as slow:
        for _ in range(60):
            assert slow.recv(2048)
            time.sleep(0.06)
        assert stream_ends(slow)


def test_idle_connections_make_way_when_files_run_short(toy):
    limited = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); import tokenloom.__main__"
    with serving(toy("llama"), launcher=["-c", limited]) as url, ExitStack() as idle:
        running = idle.enter_context(begin(url, SHORT | {"n": 64, "max_tokens": 200, "stream": True}))
        assert running.recv(12) == b"HTTP/1.1 200"
        for index in range(600):
            connection = idle.enter_context(connect(url))
            if index % 3 == 0:  # idle after a request, as a client's pool leaves it
                connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert send(url, PATH, SHORT)[0] == 200
        assert stream_ends(running)
        assert url.log() == ""


def test_a_slow_reply_is_not_the_clients_fault(strict):
    assert send(strict, PATH, ENDLESS | {"max_tokens": 15})[2]["usage"]["completion_tokens"] == 15


def test_sigterm_drains(start_rigged):
    with start_rigged() as url, begin(url, ENDLESS | {"max_tokens": 10, "stream": True}) as running:
        eventually(lambda: metric(url, "sequences_running"))
        url.process.send_signal(signal.SIGTERM)
        assert b"data: [DONE]" in read_all(running)
        assert (url.process.wait(60), url.log()) == (0, "")


def test_requests_that_outlast_the_drain_are_told(start_rigged):
    with (
        start_rigged("--drain-timeout", 0.2) as url,
        begin(url, ENDLESS) as whole,
        begin(url, ENDLESS | {"stream": True}) as streamed,
    ):
        eventually(lambda: metric(url, "sequences_running") == 2)
        url.process.send_signal(signal.SIGTERM)
        assert read_all(whole).startswith(b"HTTP/1.1 503")
        assert b"shutting down" in read_all(streamed)
        assert url.process.wait(60) == 0
        assert "Traceback" not in url.log()


def test_ctrl_c_stops_it(start_rigged):
    with start_rigged() as url:
        send(url, "/health")
        url.process.send_signal(signal.SIGINT)
        assert url.process.wait(60) == 130
        assert "Traceback" not in url.log()


def test_memory_is_flat_over_five_thousand_requests(request, start_rigged):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")

    def resident_after(indices):
        """Prompts differ but their words do not, since the tokenizer keeps thousands of words."""
        for index in indices:
            chat = {
                "messages": [{"role": "user", "content": " ".join(str(index) * 5)}],
                "max_tokens": 4,
                "logprobs": True,
            }
            if index % 10:
                bad = {"top_p": -1} if index % 10 == 1 else {}
                assert send(url, "/v1/chat/completions", chat | bad | {"stream": index % 2 == 0})[
                    0
                ] == 200 + 200 * bool(bad)
            else:
                with begin(url, {"prompt": " ".join(str(index)), "stream": True}) as dropped, suppress(ConnectionError):
                    dropped.recv(1)
        eventually(lambda: is_idle(url))
        return metric(url, "process_resident_memory_bytes")

    with start_rigged("--cache-bytes", "1MB") as url:
        warm = resident_after(range(1000))
        growth = resident_after(range(1000, 6000)) - warm
    print(f"grew by {growth:,.0f} bytes from {warm:,.0f}")
    assert growth < 2**20
