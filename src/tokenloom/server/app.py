"""The ASGI app: an API's routes, the status routes and the page."""

from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tokenloom.api.errors import ApiError
from tokenloom.api.interface import Api, PostEndpoint, ServedModel
from tokenloom.api.openai.routes import OPENAI
from tokenloom.model import Model
from tokenloom.server.access import AccessMiddleware
from tokenloom.server.bodies import error_response, json_response
from tokenloom.server.config import ServerConfig
from tokenloom.server.post import PostResponse, Service

_PAGE_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def create_app(model: Model, name: str, config: ServerConfig, api: Api = OPENAI) -> ASGIApp:
    service = Service(ServedModel(model, name), config)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    _add_api(app, service, api)
    _add_status(app, service)
    _add_page(app)
    return AccessMiddleware(app, api, config)


def _add_api(app: FastAPI, service: Service, api: Api) -> None:
    async def post(endpoint: PostEndpoint, request: Request) -> Response:
        return PostResponse(service, api, endpoint)

    async def get(request: Request) -> Response:
        try:
            return json_response(api.gets[request.scope["route"].path](service.served, **request.path_params))
        except ApiError as error:
            return error_response(api, error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        problem = next((text for start, text in api.unsupported.items() if path.startswith(start)), None)
        message = f"{problem or f'There is no {request.method} {path:.200}'}. You can POST to {', '.join(api.posts)}"
        return error_response(api, ApiError(error.status_code, message, headers=error.headers))

    for path, endpoint in api.posts.items():
        app.add_route(path, partial(post, endpoint), ["POST"])
    for path in api.gets:
        app.add_api_route(path, get)


def _add_status(app: FastAPI, service: Service) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _add_page(app: FastAPI) -> None:
    files = {path.name: path for path in Path(__file__).with_name("page").glob("*") if path.suffix in _PAGE_TYPES}

    async def page(request: Request) -> Response:
        if not (path := files.get(request.path_params.get("name", "index.html"))):
            raise HTTPException(404)
        return Response(path.read_bytes(), headers=_PAGE_HEADERS, media_type=_PAGE_TYPES[path.suffix])

    app.add_route("/", page)
    app.add_route("/page/{name}", page)
