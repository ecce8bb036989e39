"""What every request shares."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tokenloom.api.openai.errors import ApiError
from tokenloom.engine.scheduler import SchedulingPolicy
from tokenloom.model import Model, pipeline_of
from tokenloom.server.config import ServerConfig
from tokenloom.server.metrics import Metrics

T = TypeVar("T")


class Service:
    def __init__(self, model: Model, name: str, config: ServerConfig) -> None:
        self.model = model
        self.name = name
        self.config = config
        self.pipeline = pipeline_of(model)
        self.pipeline.engine.set_policy(SchedulingPolicy(prefill_chunk=config.prompt_chunk))
        self.open_requests = 0
        self.metrics = Metrics(self.pipeline.engine, lambda: self.open_requests)
        self._started = int(time.time())
        self._threads = ThreadPoolExecutor(4, "tokenloom-request")

    async def aside(self, work: Callable[[], T]) -> T:
        """Runs off the event loop. If the caller is cancelled first, it never starts."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def no_such_model(self, name: str) -> ApiError:
        message = f"There is no model {name!r:.200} here. This server has {self.name!r}"
        return ApiError(404, message, code="model_not_found", param="model")

    def description(self) -> dict[str, Any]:
        return {
            "id": self.name,
            "object": "model",
            "created": self._started,
            "owned_by": "tokenloom",
            "context_length": self.model.info.usable_context_length,
            "has_chat_template": self.model.info.has_chat_template,
            "defaults": self.pipeline.options.interactive_defaults,
        }
