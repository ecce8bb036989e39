"""Handles one POST, from reading its body until its reply ends or the client hangs up."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokenloom.api.errors import ApiError, as_api_error
from tokenloom.api.fields import Fields
from tokenloom.api.interface import Api, Caller, PooledReply, PostEndpoint, Reply, ServedModel
from tokenloom.inputs import checks
from tokenloom.inputs.strict_json import parse_json
from tokenloom.pipeline.awaiting import PieceReader, finish
from tokenloom.results import Usage
from tokenloom.server.bodies import check_content_type, error_response, json_response, read_body
from tokenloom.server.config import ServerConfig
from tokenloom.server.metrics import Metrics
from tokenloom.server.models import ServedModels

T = TypeVar("T")
HEARTBEAT_SECONDS = 10.0
_HUNG_UP = 499
_QUICK_BYTES = 2**14  # such a body is parsed in less time than it takes to hand it to a thread
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]  # or nginx holds the events back


class Service:
    """The state that all of a server's requests share."""

    def __init__(self, models: ServedModels, config: ServerConfig) -> None:
        self.models = models
        self.config = config
        self.open_requests = 0
        self.metrics = Metrics(models.engines, lambda: self.open_requests)
        self._threads = ThreadPoolExecutor(4, "tokenloom-request")

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Runs `work` off the event loop. If the caller is cancelled first, it never starts."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


class PostResponse(Response):
    """Does a request's work as it is sent, so that one task owns its jobs and its place among the open requests.

    An `endpoint` is handed the model that the body names, and a `lookup` only the body. `route` labels the metrics.
    """

    def __init__(
        self,
        service: Service,
        api: Api,
        route: str,
        endpoint: PostEndpoint | None = None,
        lookup: Callable[[Fields], dict[str, Any]] | None = None,
    ) -> None:
        super().__init__()
        self._service = service
        self._api = api
        self._route = route
        self._endpoint = endpoint
        self._lookup = lookup
        self._streaming: Reply | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, self._send, status = self._service, send, 200
        service.open_requests += 1
        try:
            response = await self._answer(Request(scope, receive))
        except ClientDisconnect:
            response, status = None, _HUNG_UP
        except (Exception, asyncio.CancelledError) as error:
            stopping = isinstance(error, asyncio.CancelledError)
            failure = ApiError(503, "The server is shutting down") if stopping else as_api_error(error)
            response = self._streaming.failure(failure) if self._streaming else error_response(self._api, failure)
            status = failure.status
        finally:
            service.open_requests -= 1
        service.metrics.requests.labels(self._route, status).inc()
        if isinstance(response, str):
            await self._write(response, more=False)
        elif response:
            await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response | str:
        """Runs the request, and returns the whole response or the last events of its stream."""
        config = self._service.config
        if self._service.open_requests > config.max_requests:
            message = f"The server has {config.max_requests} requests open, which is its --max-requests. Try again"
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        check_content_type(self._api, request.headers)
        body = await read_body(request, config.client_timeout, self._service.models.body_limit)
        try:
            async with asyncio.timeout(None) as connected:
                watcher = asyncio.create_task(_expire_on_hang_up(request.receive, connected))
                try:
                    return await self._run(body, request.scope["tenant"])
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise ClientDisconnect from None

    async def _run(self, body: bytes, tenant: str | None) -> Response | str:
        service, endpoint = self._service, self._endpoint
        if len(body) <= _QUICK_BYTES:
            fields = _read_fields(body)
        else:
            fields = await service.in_thread(lambda: _read_fields(body))
        if endpoint is None:
            assert self._lookup is not None
            return json_response(await service.in_thread(partial(self._lookup, fields)))
        shortcut = self._api.shortcuts.get(self._route)
        if shortcut and (answer := shortcut(Caller(service.models, tenant), fields)):
            return json_response(answer)
        async with service.models.serving(fields.get("model", checks.text), tenant) as served:
            reply = await service.in_thread(lambda: _prepare(endpoint, served, fields))
            if isinstance(reply, PooledReply):
                return await self._pool(served, reply)
            return await self._generate(reply) if isinstance(reply, Reply) else reply

    async def _pool(self, served: ServedModel, reply: PooledReply) -> Response:
        results = []
        for jobs in reply.request.rounds():
            for job in jobs:
                job.tenant = served.tenant
            await finish(served.pipeline, jobs)
            results += [job.result for job in jobs]
        self._service.metrics.record(Usage(reply.request.tokens, 0, 0), ())
        return await self._service.in_thread(lambda: json_response(reply.render(results)))

    async def _generate(self, reply: Reply) -> Response | str:
        service, pipeline = self._service, reply.served.pipeline
        if reply.stream:
            headers = [(b"content-type", reply.stream_type.encode()), *_STREAM_HEADERS]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self._streaming = reply
        if reply.scores:
            await finish(pipeline, reply.scores)
        await self._write(await service.in_thread(reply.opening) if reply.scores else reply.opening())
        with pipeline.running(reply.jobs):
            reader = PieceReader(pipeline.engine, reply.jobs)
            beating = asyncio.create_task(self._beat(reply))
            try:
                while reader.unfinished:
                    await self._write("".join([reply.add(index, piece) for index, piece in await reader.read()]))
            finally:
                beating.cancel()
        service.metrics.record(reply.usage(), reply.completions())
        if reply.stream:
            return reply.closing()
        if reply.completions()[0].tokens is None:  # without log-probabilities, it is quick to render
            return json_response(reply.whole())
        return await service.in_thread(lambda: json_response(reply.whole()))

    async def _beat(self, reply: Reply) -> None:
        while reply.stream:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._write(reply.heartbeat())

    async def _write(self, events: str, more: bool = True) -> None:
        if self._streaming and (events or not more):
            await self._send({"type": "http.response.body", "body": events.encode(), "more_body": more})


def _read_fields(body: bytes) -> Fields:
    return Fields(parse_json(body, "The body"))


def _prepare(endpoint: PostEndpoint, served: ServedModel, fields: Fields) -> Reply | PooledReply | Response:
    adapter = fields.get("adapter_name")  # its template and tokenizer serve the whole request
    reply = endpoint(replace(served, adapter_name=adapter) if adapter else served, fields)
    if not isinstance(reply, Reply):
        return reply if isinstance(reply, PooledReply) else json_response(reply)
    for job in (*reply.jobs, *reply.scores):
        job.tenant = served.tenant
    return reply


async def _expire_on_hang_up(receive: Receive, connected: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    connected.reschedule(0)
