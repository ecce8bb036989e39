"""The paths of Ollama's API, and its requests that only load or unload a model."""

import re
from functools import partial
from typing import Any

from tokenloom.api.fields import Fields
from tokenloom.api.interface import Api, Caller, ServedModel
from tokenloom.api.ollama.chat import ChatReply
from tokenloom.api.ollama.embed import embed, embed_one
from tokenloom.api.ollama.generate import GenerateReply
from tokenloom.api.ollama.models import list_loaded, list_models, show
from tokenloom.api.ollama.reply import LinesReply, envelope, error_body, read_options
from tokenloom.inputs import checks

VERSION = "0.24.0"  # of the Ollama whose API this is. Clients compare it before they use a feature

_REPLIES: dict[str, type[LinesReply]] = {"/api/chat": ChatReply, "/api/generate": GenerateReply}
_INPUTS = {"/api/chat": ("messages",), "/api/generate": ("prompt", "suffix")}
_NO_TIME = re.compile(r"0+(\.0*)?([num]?s|m|h)?")
_FIXED = "The server has only the models that were named when it started, and no request can {}"


def _is_empty(path: str, fields: Fields) -> bool:
    return all(fields.get(name) in (None, "", []) for name in (*_INPUTS[path], "images"))


def _reply(path: str, served: ServedModel, fields: Fields) -> LinesReply | dict[str, Any]:
    """A request with nothing to answer has done its work once the model is loaded."""
    if not _is_empty(path, fields):
        return _REPLIES[path](served, fields)
    read_options(fields, served.pipeline.codec)
    for name in {"messages", "prompt"}.difference(_INPUTS[path]):
        fields.unsupported(name, "", [], why=f"{path} takes {_INPUTS[path][0]}")
    fields.labels("stream", "system", "template", "context", "raw", "tools")
    fields.finish()  # or a misspelt prompt would get an empty reply
    return envelope(fields.get("model", checks.text) or served.name, _REPLIES[path].content(), "load")


def _unload(path: str, caller: Caller, fields: Fields) -> dict[str, Any] | None:
    """Answers a request to unload a model, without loading it first. It is a hint: models go when memory is short."""
    if not (_is_empty(path, fields) and _NO_TIME.fullmatch(str(fields.get("keep_alive")))):
        return None
    name = fields.get("model", checks.text) or ""
    card = caller.models.card(name)
    return envelope(name or card.name, _REPLIES[path].content(), "unload")


def ollama_api() -> Api:
    return Api(
        claims=lambda path, headers: path.startswith("/api/"),
        posts={path: partial(_reply, path) for path in _REPLIES} | {"/api/embed": embed, "/api/embeddings": embed_one},
        lookups={
            "GET /api/tags": list_models,
            "GET /api/ps": list_loaded,
            "POST /api/show": show,
            "GET /api/version": lambda caller: {"version": VERSION},
        },
        unsupported={
            "/api/pull": _FIXED.format("download one. Name it to tokenloom serve"),
            "/api/push": _FIXED.format("upload one"),
            **dict.fromkeys(("/api/create", "/api/blobs/", "/api/copy"), _FIXED.format("add one")),
            "/api/delete": _FIXED.format("delete one"),
        },
        error_body=error_body,
        any_content_type=True,
        shortcuts={path: partial(_unload, path) for path in _REPLIES},
    )
