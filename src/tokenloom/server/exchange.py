"""One POST, from its body to the end of its reply or to the client's hanging up."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokenloom.api.openai.errors import ApiError, as_api_error
from tokenloom.api.openai.fields import Fields
from tokenloom.inputs import checks
from tokenloom.inputs.strict_json import parse_json
from tokenloom.pipeline.awaiting import PieceReader, finish
from tokenloom.server.reply import Reply
from tokenloom.server.service import Service
from tokenloom.server.wire import error_response, json_response, read_body

Handler = Callable[[Service, Fields], Reply | dict[str, Any]]

_HUNG_UP = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Exchange(Response):
    """A response that does the work as it is sent, so that one task owns the request's jobs and its place."""

    def __init__(self, service: Service, handler: Handler) -> None:
        super().__init__()
        self._service = service
        self._handler = handler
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
            response = self._streaming.failure(failure) if self._streaming else error_response(failure)
            status = failure.status
        finally:
            service.open_requests -= 1
        service.metrics.requests.labels(scope["path"], status).inc()
        if isinstance(response, str):
            await self._write(response, more=False)
        elif response:
            await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response | str | None:
        """The whole response, or the last events of a stream."""
        config = self._service.config
        if self._service.open_requests > config.max_requests:
            message = f"The server has {config.max_requests} requests open, which is its --max-requests. Try again"
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        body = await read_body(request, config.client_timeout)
        try:
            async with asyncio.timeout(None) as connected:
                watcher = asyncio.create_task(_expire_on_hang_up(request.receive, connected))
                try:
                    reply = await self._service.aside(lambda: self._prepare(body))
                    return await self._generate(reply) if isinstance(reply, Reply) else reply
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise ClientDisconnect from None

    def _prepare(self, body: bytes) -> Reply | Response:
        service, fields = self._service, Fields(parse_json(body, "The body"))
        name = fields.get("model", checks.text)
        if service.config.served_name and name not in (None, service.name):
            raise service.no_such_model(str(name))
        reply = self._handler(service, fields)
        return reply if isinstance(reply, Reply) else json_response(reply)

    async def _generate(self, reply: Reply) -> Response | str:
        service = self._service
        if reply.stream:
            await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
            self._streaming = reply
        if reply.scores:
            await finish(service.pipeline, reply.scores)
        await self._write(await service.aside(reply.opening) if reply.scores else reply.opening())
        with service.pipeline.running(reply.jobs):
            reader = PieceReader(service.pipeline.engine, reply.jobs)
            while reader.unfinished:
                await self._write("".join([reply.add(index, piece) for index, piece in await reader.read()]))
        service.metrics.record(reply.usage(), reply.completions())
        if reply.stream:
            return reply.closing()
        if reply.options.get("logprobs") is None:
            return json_response(reply.whole())
        return await service.aside(lambda: json_response(reply.whole()))

    async def _write(self, events: str, more: bool = True) -> None:
        if self._streaming and (events or not more):
            await self._send({"type": "http.response.body", "body": events.encode(), "more_body": more})


async def _expire_on_hang_up(receive: Receive, connected: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    connected.reschedule(0)
