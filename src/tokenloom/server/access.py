"""Who may call the server: the Host and Origin headers, and the API key."""

import hashlib
import re
from collections.abc import Sequence

from fastapi import Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom.api.errors import ApiError
from tokenloom.api.interface import Api
from tokenloom.server.bodies import error_response
from tokenloom.server.config import ServerConfig, is_loopback


class AccessMiddleware:
    """Checks every request before it is routed, so that no route can be left open by mistake.

    It then goes to the app of the first API that claims it.
    """

    def __init__(self, apps: Sequence[tuple[Api, ASGIApp]], config: ServerConfig) -> None:
        self.apps = apps
        self._tenants = set(map(_tenant_of, config.api_key))
        self._origins = {origin.lower() for origin in config.allow_origin}
        self._hosts = {host.lower() for host in config.allow_host}
        self._any_host = "*" in self._hosts or not (self._hosts or is_loopback(config.host))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        api, app = next(pair for pair in self.apps if pair[0].claims(scope["path"], headers))
        try:
            self._check_host(headers.get("host", "").lower())
            if origin := self._foreign_origin(headers):
                send = _with_cors_headers(origin, send)
            if origin and scope["method"] == "OPTIONS":
                app = _preflight(headers)
            elif not _is_public(scope["method"], scope["path"]):
                scope["tenant"] = self._tenant(headers)
        except ApiError as error:
            app = error_response(api, error)
        await app(scope, receive, send)

    def _check_host(self, host: str) -> None:
        """Stops DNS rebinding: a site that points its own name at 127.0.0.1 would count as the same origin."""
        name = re.sub(r":\d+$", "", host)
        if not (self._any_host or name in self._hosts or is_loopback(name.strip("[]"))):
            raise ApiError(403, f"The host {name!r:.100} is not allowed. Start the server with --allow-host for it")

    def _foreign_origin(self, headers: Headers) -> str | None:
        origin, host = headers.get("origin"), headers.get("host", "").lower()
        if origin is None or origin.lower() in (f"http://{host}", f"https://{host}"):
            return None
        if self._origins.isdisjoint(("*", origin.lower())):
            raise ApiError(403, f"Pages from {origin!r:.100} are not allowed. Start the server with --allow-origin")
        return origin

    def _tenant(self, headers: Headers) -> str | None:
        """Checks the key, and returns the caller's `Job.tenant`. With no key, even on loopback, it may be anyone."""
        if not self._tenants:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if (tenant := _tenant_of(key.strip())) in self._tenants:
                return tenant
        message = "The API key is missing or wrong. Send the header Authorization: Bearer KEY, or x-api-key: KEY"
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _is_public(method: str, path: str) -> bool:
    """Whether a request needs no key: the health check, and the page's files, since it is they that ask for one."""
    return path in ("/", "/health") or (method in ("GET", "HEAD") and path.startswith("/page/"))


def _tenant_of(key: str) -> str:
    """A digest, so that the time to compare it says nothing of the key."""
    return hashlib.sha256(key.encode()).hexdigest()


def _preflight(asked: Headers) -> Response:
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked.get("access-control-request-headers", ""),
        "Access-Control-Max-Age": "600",
    }
    return Response(status_code=204, headers=allowed)


def _with_cors_headers(origin: str, send: Send) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})
        await send(message)

    return send_with_headers
