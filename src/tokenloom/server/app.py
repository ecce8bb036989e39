"""The routes."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tokenloom.api.openai.errors import ApiError
from tokenloom.model import Model
from tokenloom.server.access import Guard
from tokenloom.server.chat import ChatReply
from tokenloom.server.completions import CompletionReply
from tokenloom.server.config import ServerConfig
from tokenloom.server.exchange import Exchange, Handler
from tokenloom.server.responses import ResponseReply
from tokenloom.server.service import Service
from tokenloom.server.tokens import detokenize, tokenize
from tokenloom.server.wire import error_response, json_response

HANDLERS: dict[str, Handler] = {
    "/v1/chat/completions": ChatReply,
    "/v1/completions": CompletionReply,
    "/v1/responses": ResponseReply,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
}
_NOT_SERVED = {
    "/v1/embeddings": "Embeddings are not supported",
    "/v1/images": "Images are not supported",
    "/v1/audio": "Audio is not supported",
    "/v1/responses/": "Responses are not stored, and can only be created",
}
_PAGE_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def create_app(model: Model, name: str, config: ServerConfig) -> ASGIApp:
    service = Service(model, name, config)
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    for path, handler in HANDLERS.items():
        app.add_route(path, _posting(service, handler), ["POST"])
    _add_status(app, service)
    _add_page(app)
    return Guard(app, config)


def _posting(service: Service, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    async def post(request: Request) -> Response:
        return Exchange(service, handler)

    return post


def _add_status(app: FastAPI, service: Service) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [service.description()]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != service.name:
            return error_response(service.no_such_model(name))
        return json_response(service.description())


def _add_page(app: FastAPI) -> None:
    files = {path.name: path for path in Path(__file__).with_name("page").glob("*") if path.suffix in _PAGE_TYPES}

    async def page(request: Request) -> Response:
        if not (path := files.get(request.path_params.get("name", "index.html"))):
            raise HTTPException(404)
        return Response(path.read_bytes(), headers=_PAGE_HEADERS, media_type=_PAGE_TYPES[path.suffix])

    app.add_route("/", page)
    app.add_route("/page/{name}", page)


async def _no_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    problem = next((text for start, text in _NOT_SERVED.items() if path.startswith(start)), None)
    message = f"{problem or f'There is no {request.method} {path:.200}'}. You can POST to {', '.join(HANDLERS)}"
    return error_response(ApiError(error.status_code, message, headers=error.headers))
