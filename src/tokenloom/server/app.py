"""The ASGI app: the APIs' routes, the status routes and the page."""

from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from tokenloom.api.anthropic.routes import anthropic_api
from tokenloom.api.errors import ApiError, as_api_error
from tokenloom.api.interface import Api, Caller, Lookup, PostEndpoint
from tokenloom.api.ollama.routes import ollama_api
from tokenloom.api.openai.routes import openai_api
from tokenloom.server.access import AccessMiddleware
from tokenloom.server.bodies import error_response, json_response
from tokenloom.server.config import ServerConfig
from tokenloom.server.models import ServedModels
from tokenloom.server.page_api.routes import add_page, page_api
from tokenloom.server.post import PostResponse, Service


def create_app(models: ServedModels, config: ServerConfig) -> AccessMiddleware:
    service = Service(models, config)
    apis = page_api(), anthropic_api(), ollama_api(), openai_api()  # the last claims all that is left
    apps = [(api, _app_of(api, service)) for api in apis]
    _add_status(apps[-1][1], service)
    add_page(*apps[0], config)
    return AccessMiddleware(apps, config)


def _app_of(api: Api, service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    async def post(path: str, endpoint: PostEndpoint, request: Request) -> Response:
        return PostResponse(service, api, path, endpoint=endpoint)

    async def look_up(path: str, lookup: Lookup, request: Request) -> Response:
        caller = Caller(service.models, request.scope["tenant"], request.query_params)
        answer = partial(lookup, caller, **request.path_params)
        if request.method == "POST":
            return PostResponse(service, api, path, lookup=answer)
        try:
            return json_response(await service.in_thread(answer))
        except Exception as error:
            return error_response(api, as_api_error(error))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        problem = next((text for start, text in api.unsupported.items() if path.startswith(start)), None)
        message = f"{problem or f'There is no {request.method} {path:.200}'}. You can POST to {', '.join(api.posts)}"
        return error_response(api, ApiError(error.status_code, message, headers=error.headers))

    for path, endpoint in api.posts.items():
        app.add_route(path, partial(post, path, endpoint), ["POST"])
    for route, lookup in api.lookups.items():
        method, path = route.split()
        app.add_route(path, partial(look_up, path, lookup), [method])
    return app


def _add_status(app: FastAPI, service: Service) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
