"""The page's files, and the routes that its script calls."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tokenloom.api.errors import as_api_error
from tokenloom.api.fields import Fields
from tokenloom.api.interface import Api, Caller
from tokenloom.api.openai.errors import error_body
from tokenloom.chat import saved
from tokenloom.inputs import checks
from tokenloom.inputs.pictures import from_data_url
from tokenloom.inputs.strict_json import parse_json
from tokenloom.server.bodies import check_content_type, error_response, json_response, read_body
from tokenloom.server.config import ServerConfig
from tokenloom.server.page_api.markdown import to_elements
from tokenloom.server.page_api.reply import PageReply

MAX_MARKDOWN_BYTES = 2**17  # the page shows a longer reply as plain text
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    # Data URLs are for the pictures that the user attaches.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a browser may look up the hosts of a reply's links
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def page_api() -> Api:
    return Api(
        claims=lambda path, headers: path == "/" or path.startswith("/page/"),
        posts={"/page/reply": PageReply},
        lookups={"POST /page/open": _open_chat},
        unsupported={},
        error_body=error_body,
    )


def _open_chat(caller: Caller, fields: Fields) -> dict[str, Any]:
    """Reads a saved chat as `tokenloom chat` would. The file comes as a data URL, so that it keeps its encoding."""
    name = fields.need("name", checks.text)
    history = saved.loads(from_data_url("file", fields.need("file", checks.text)), Path(name))
    turns = [turn._asdict() for turn in history.turns]
    return {"system": history.system, "turns": turns, "unanswered": history.unanswered, "pictures": history.pictures}


def _render(body: bytes) -> Response:
    return json_response({"elements": to_elements(Fields(parse_json(body, "The body")).need("text", checks.text))})


def add_page(api: Api, app: FastAPI, config: ServerConfig) -> None:
    """Adds the routes that do not count against --max-requests: the files, and Markdown for a reply that streams."""
    files = {path.name: path for path in (Path(__file__).parents[1] / "page").glob("*") if path.suffix in _TYPES}
    renderer = ThreadPoolExecutor(1, "tokenloom-markdown")  # its own, so that no other request waits behind it

    async def file(request: Request) -> Response:
        if not (path := files.get(request.path_params.get("name", "index.html"))):
            raise HTTPException(404)
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])

    async def markdown(request: Request) -> Response:
        try:
            check_content_type(api, request.headers)
            body = await read_body(request, config.client_timeout, MAX_MARKDOWN_BYTES)
            return await asyncio.get_running_loop().run_in_executor(renderer, _render, body)
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return error_response(api, as_api_error(error))

    app.add_route("/", file)
    app.add_route("/page/{name}", file)
    app.add_route("/page/markdown", markdown, ["POST"])
