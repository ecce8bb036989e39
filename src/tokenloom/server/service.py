"""The state that all of a server's requests share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenloom.api.interface import ServedModel
from tokenloom.engine.scheduler import SchedulingPolicy
from tokenloom.server.config import ServerConfig
from tokenloom.server.metrics import Metrics

T = TypeVar("T")


class Service:
    def __init__(self, served: ServedModel, config: ServerConfig) -> None:
        served.pipeline.engine.set_policy(SchedulingPolicy(prefill_chunk=config.prompt_chunk))
        self.served = served
        self.config = config
        self.open_requests = 0
        self.metrics = Metrics(served.pipeline.engine, lambda: self.open_requests)
        self._threads = ThreadPoolExecutor(4, "tokenloom-request")

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Runs `work` off the event loop. If the caller is cancelled first, it never starts."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)
