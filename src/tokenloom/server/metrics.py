"""The Prometheus metrics that /metrics reports."""

from collections.abc import Callable, Iterable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tokenloom.engine.engine import Engine
from tokenloom.results import Completion, Usage

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_GAUGES = {
    "running": ("sequences_running", "Sequences that have their place in the cache"),
    "waiting": ("sequences_waiting", "Sequences that wait for a place"),
    "pages": ("cache_pages", "Pages that the cache may grow to"),
    "held_pages": ("cache_pages_held", "Pages that running sequences hold"),
}


class Metrics:
    def __init__(self, engines: Callable[[], list[Engine]], open_requests: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="tokenloom", registry=registry)
        gauge = partial(Gauge, namespace="tokenloom", registry=registry)
        histogram = partial(Histogram, namespace="tokenloom", registry=registry, buckets=_SECONDS)
        self.requests = counter("requests", "Requests that have ended. Status 499 is a hang-up", ["path", "status"])
        self._prompt = counter("prompt_tokens", "Prompt tokens of answered requests")
        self._cached = counter("cached_tokens", "Those of them that were found in the cache")
        self._new = counter("completion_tokens", "New tokens of answered requests")
        self._first = histogram("first_token_seconds", "From a request to a choice's first token")
        self._total = histogram("completion_seconds", "From a request to a choice's last token")
        gauge("requests_open", "Requests that count against --max-requests").set_function(open_requests)
        gauge("models_loaded", "Models that are in memory").set_function(lambda: len(engines()))

        def total(field: str) -> int:
            return sum(getattr(engine.stats(), field) for engine in engines())

        for field, (name, meaning) in _GAUGES.items():
            gauge(name, meaning).set_function(partial(total, field))

    def record(self, usage: Usage, completions: Iterable[Completion]) -> None:
        self._prompt.inc(usage.prompt_tokens)
        self._cached.inc(usage.cached_tokens)
        self._new.inc(usage.completion_tokens)
        for completion in completions:
            if completion.token_ids:
                self._first.observe(completion.timings.first_token_seconds)
                self._total.observe(completion.timings.total_seconds)
