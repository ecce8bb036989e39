"""Serves one GGUF with `tokenloom serve` and with llama-server, and times both as their clients see them."""

import argparse
import itertools
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import tokenloom
from benchmarks.models import DEFAULT_STORE, NAMES, gguf_of
from tokenloom.server.config import ServerConfig

CLIENTS, PROMPT_TOKENS, LONG_PROMPT_TOKENS = 8, 128, 2000
_firsts = itertools.count(100)


def new_prompt(count: int) -> list[int]:
    """Returns a prompt that starts like no earlier one, so that nothing is found in a cache."""
    return [next(_firsts), *random.sample(range(100, 30000), count - 1)]


class Server:
    def __init__(self, port: int, own_fields: dict[str, object]) -> None:
        self._port = port
        self._own_fields = own_fields

    def is_up(self) -> bool:
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def arrivals(self, prompt_tokens: int, new_tokens: int) -> Iterator[float]:
        """When each event of a streamed completion came. Only the last is parsed, to leave the cores to the server."""
        body = {"prompt": new_prompt(prompt_tokens), "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}, **self._own_fields}
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            last = b"{}"
            for line in connection.getresponse():
                if b"{" in line:
                    last = line.removeprefix(b"data:")
                    yield time.perf_counter()
        usage = json.loads(last).get("usage") or {}
        if usage.get("completion_tokens") != new_tokens or usage["prompt_tokens_details"]["cached_tokens"]:
            sys.exit(f"The server did other work than was asked: {last.decode()}")

    def throughput(self, new_tokens: int) -> float:
        began = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(lambda _: list(self.arrivals(PROMPT_TOKENS, new_tokens)), range(CLIENTS)))
        return CLIENTS * new_tokens / (time.perf_counter() - began)

    def decode_rate(self, new_tokens: int) -> float:
        return _rate(list(self.arrivals(PROMPT_TOKENS, new_tokens)), new_tokens)

    def longest_pause(self) -> float:
        running = self.arrivals(PROMPT_TOKENS, 1000)
        times = list(itertools.islice(running, 8))[-1:]
        with ThreadPoolExecutor(1) as other:
            long = other.submit(lambda: list(self.arrivals(LONG_PROMPT_TOKENS, 1))[-1])
            for moment in running:
                times.append(moment)
                if long.done():
                    break
            if long.result() > times[-1]:
                sys.exit("The running stream ended before the long prompt had been read")
        return max(later - earlier for earlier, later in itertools.pairwise(times))


def _rate(times: list[float], new_tokens: int) -> float:
    return (new_tokens - 1) / (times[-1] - times[0])


@contextmanager
def started(command: list[object], own_fields: dict[str, object]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(port, own_fields)
            while not server.is_up():
                if process.poll() is not None:
                    sys.exit(f"{' '.join(words)} failed")
                time.sleep(0.1)
            server.decode_rate(4)
            yield server
        finally:
            process.kill()


def llama_commands(program: Path, file: Path, threads: int) -> Iterator[list[object]]:
    common = [program, "-m", file, "-t", threads, "-ngl", 0, "-np", CLIENTS, "-c", CLIENTS * 2304]
    for flash, unified in itertools.product(("on", "off"), ("-no-kvu", "-kvu")):
        yield [*common, "--cache-ram", 0, "-fa", flash, unified]


def library_rate(model: tokenloom.Model, new_tokens: int) -> float:
    stream = model.stream(
        new_prompt(PROMPT_TOKENS), max_tokens=new_tokens, temperature=0, ignore_eos=True, speculate=False
    )
    return _rate([time.perf_counter() for _ in stream], new_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--model", choices=NAMES, default="135M")
    parser.add_argument("--kind", default="Q4_0")
    parser.add_argument("--store", type=Path, default=DEFAULT_STORE)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=128)
    arguments = parser.parse_args()
    new, quantizer = arguments.new_tokens, arguments.llama_server.with_name("llama-quantize")
    file = gguf_of(arguments.model, arguments.kind, arguments.store, quantizer if quantizer.exists() else None)
    model = tokenloom.load(file, threads=arguments.threads)
    threads = model.info.threads

    trials = []
    for command in llama_commands(arguments.llama_server, file, threads):
        with started(command, {"cache_prompt": False}) as server:
            trials.append((server.throughput(new), server.decode_rate(new), command))
        print(*command[-3:], f"{trials[-1][0]:.0f}/s with {CLIENTS}, {trials[-1][1]:.0f}/s alone", file=sys.stderr)
    best_crowded, best_alone = (max(trials, key=lambda trial: trial[:2][column])[2] for column in (0, 1))

    ours: list[object] = [sys.executable, "-m", "tokenloom", "serve", file, "--threads", threads]
    with (
        started(ours, {"speculate": False}) as own,
        started(best_crowded, {"cache_prompt": False}) as crowded,
        started(best_alone, {"cache_prompt": False}) as alone,
    ):
        library_rate(model, 4)
        many = [(own.throughput(new), crowded.throughput(new)) for _ in range(arguments.rounds)]
        one = [
            (own.decode_rate(new), library_rate(model, new), alone.decode_rate(new))
            for _ in range(3 * arguments.rounds)
        ]
        with started([*best_alone, "-b", ServerConfig.prompt_chunk], {"cache_prompt": False}) as chunked:
            pause = [(1000 * own.longest_pause(), 1000 * chunked.longest_pause())]

    print("| Measure | Tokenloom | llama-server | Ratio |\n| --- | ---: | ---: | ---: |")
    _print_row(f"{CLIENTS} clients, new tokens a second", many)
    _print_row("1 client, decoded tokens a second", [(served, other) for served, _, other in one])
    _print_row(f"Longest pause in a stream while a prompt of {LONG_PROMPT_TOKENS:,} tokens is read, ms", pause)
    share = statistics.median(served / library for served, library, _ in one)
    print(f"\nOne client gets {share:.0%} of the library's decode rate.")


def _print_row(name: str, rounds: list[tuple[float, float]]) -> None:
    ours, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"| {name} | {ours:.0f} | {theirs:.0f} | {statistics.median(a / b for a, b in rounds):.2f} |")


if __name__ == "__main__":
    main()
